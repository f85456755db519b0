"""Every Python example in the README and the manual runs.

A `python` block must import what it uses. A `pycon` block is a doctest that has `np` and `fastexp`.
"""

import ast
import re
import sys
import textwrap

import pytest

from project.doctests import run_doctest
from support.extension_builds import CHECKOUT
from support.requirements import require_module

PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").rglob("*.md"))]
CODE_BLOCK = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
REQUIRED_PACKAGES = {"fastexp", "numpy", "ml_dtypes", *sys.stdlib_module_names}


def find_examples(*languages):
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        for block in CODE_BLOCK.finditer(text):
            if block[2] in languages:
                line_count = text.count("\n", 0, block.start(3))
                # The padding makes a traceback's line numbers those of the page.
                source = "\n" * line_count + textwrap.dedent(block[3])
                yield pytest.param(page, source, id=f"{page.name}:{line_count}")


def find_imported_packages(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


EXAMPLES = list(find_examples("python", "py"))
SESSIONS = list(find_examples("pycon"))


def test_every_python_block_is_found():
    fence = re.compile(r"(```|~~~) *py", re.IGNORECASE)
    fence_count = sum(len(fence.findall(page.read_text(encoding="utf-8"))) for page in PAGES)
    assert len(EXAMPLES) + len(SESSIONS) == fence_count > 0


@pytest.mark.parametrize(("page", "source"), SESSIONS)
def test_session_prints_the_documented_output(page, source):
    assert run_doctest(source, page.name) > 0


@pytest.mark.parametrize(("page", "source"), EXAMPLES)
def test_example_runs(monkeypatch, tmp_path, page, source):
    tree = ast.parse(source, page)
    packages = set(find_imported_packages(tree))
    modules = {name: require_module(name) for name in sorted(packages - REQUIRED_PACKAGES)}
    if "torch" in modules:
        # An example replaces this function; monkeypatch restores it for the other tests.
        functional, name = modules["torch"].nn.functional, "scaled_dot_product_attention"
        monkeypatch.setattr(functional, name, getattr(functional, name))
    monkeypatch.chdir(tmp_path)
    exec(compile(tree, page, "exec"), {"__name__": "__main__"})
