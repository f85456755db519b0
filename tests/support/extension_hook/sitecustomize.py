"""Makes fastexp load the extension at FASTEXP_TEST_EXTENSION, however the package is installed.

Python imports this at startup when its directory is on PYTHONPATH, so child processes inherit it.
"""

import os
import sys
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location


class ExtensionFinder:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "fastexp._fastexp":
            return None
        return spec_from_file_location(name, os.environ["FASTEXP_TEST_EXTENSION"])


sys.meta_path.insert(0, ExtensionFinder)
