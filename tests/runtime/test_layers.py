"""Includes in csrc/ run one way: operators -> gemm, math -> simd -> base."""

import re
from collections.abc import Iterator
from graphlib import TopologicalSorter
from pathlib import Path

from support.extension_builds import CHECKOUT

SOURCE_ROOT = CHECKOUT / "csrc"
OPERATORS = {"attention", "elementwise", "reductions"}

# The layers that each layer may include, besides itself and whatever those may include.
DEPENDENCIES: dict[str, set[str]] = {
    "api": set(),
    "base": {"api"},
    "runtime": {"base"},
    "simd": {"base"},
    "math": {"simd"},
    "gemm": {"simd"},
    **{operator: {"gemm", "math", "runtime", "hooks"} for operator in OPERATORS},
    "hooks": {"parameters"},
    "parameters": {"api"},
    "python": OPERATORS,
}

# The paths whose layer is not their top directory.
LAYER_OVERRIDES = {
    "include/fastexp.h": "api",
    "include/testing.h": "hooks",
    "attention/params.h": "parameters",
}


def get_layer(path: Path) -> str:
    relative = path.relative_to(SOURCE_ROOT)
    return LAYER_OVERRIDES.get(relative.as_posix(), relative.parts[0])


def list_allowed_layers(layer: str) -> set[str]:
    return {layer}.union(*map(list_allowed_layers, DEPENDENCIES[layer]))


def list_sources() -> list[Path]:
    return sorted(path for path in SOURCE_ROOT.rglob("*") if path.suffix in (".c", ".h", ".def"))


def list_includes(source: Path) -> Iterator[Path]:
    """The project's files that `source` includes by name, under any preprocessor condition."""
    for quote, name in re.findall(r'(?m)^\s*#\s*include\s*(["<])(.+?)[">]', source.read_text()):
        directories = source.parent, SOURCE_ROOT, SOURCE_ROOT / "include"
        if paths := [path / name for path in directories if (path / name).is_file()]:
            yield paths[0].resolve()
        else:
            is_generated = name.endswith(".inc")
            assert quote == "<" or is_generated, f"{source} includes the missing file {name}"


def test_includes_follow_the_layers() -> None:
    includes = [(source, header) for source in list_sources() for header in list_includes(source)]
    assert includes
    violations = [
        f"{source.relative_to(SOURCE_ROOT)} includes {header.relative_to(SOURCE_ROOT)}"
        for source, header in includes
        if get_layer(header) not in list_allowed_layers(get_layer(source))
    ]
    assert violations == []


def test_includes_have_no_cycle() -> None:
    TopologicalSorter({source: set(list_includes(source)) for source in list_sources()}).prepare()
