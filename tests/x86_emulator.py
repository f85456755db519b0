"""Run Python on a build of fastexp whose AVX-512 back ends need only AVX2.

    python tests/x86_emulator.py -m pytest tests/attention/test_dense.py -k bfloat16
    python tests/x86_emulator.py tests/run_fuzzer.py --cases 2000

All arguments go to Python. The build needs GCC, CMake, Ninja and SIMDe (Debian's libsimde-dev).
"""

import os
import sys

from support.extension_builds import add_extension
from support.x86_emulation import build_emulated_extension


def main() -> None:
    if sys.argv[1:] in ([], ["-h"], ["--help"]):
        print(__doc__)
        return
    environment = add_extension(os.environ, build_emulated_extension())
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment)


if __name__ == "__main__":
    main()
