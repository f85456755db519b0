"""Write the C source of the cffi module. Usage: generate_module.py OUTPUT"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

import cffi

SOURCE_ROOT = Path(__file__).parent.parent
HEADERS = "include/fastexp.h", "attention/params.h", "include/testing.h", "python/glue.h"


def read_declarations(header: str) -> str:
    """`header` without comments, and without preprocessor lines other than integer constants."""
    text = re.sub(r"//.*", "", (SOURCE_ROOT / header).read_text())
    return re.sub(r"(?m)^#(?!define \w+ \d\w*\s*$).*", "", text)


def generate_argument_rows(declarations: str) -> Iterator[str]:
    """An fx_py_argument for each member of fx_attention_params whose type is fx_<kind>_arg."""
    for kind, members in re.findall(r"(?m)^ +fx_(\w+)_arg ([^;]+);", declarations):
        for member in re.findall(r"\w+", members):
            name = member.removesuffix("_array")
            offset = f"offsetof(fx_attention_params, {member})"
            presence_offset = "0"
            if re.search(rf"\bhas_{name}\b", declarations):
                presence_offset = f"offsetof(fx_attention_params, has_{name})"
            yield f'{{"{name}", fx_py_read_{kind}, {offset}, {presence_offset}}},\n'


ffi = cffi.FFI()
for header in HEADERS:
    ffi.cdef(read_declarations(header))
rows = "".join(generate_argument_rows(read_declarations("attention/params.h")))
ffi.set_source(
    "fastexp._fastexp",
    f"""
#include "python/attention_arguments.h"
#include "python/glue.h"

const fx_py_argument fx_py_member_arguments[] = {{
{rows}{{0}}}};
""",
)
ffi.emit_c_code(sys.argv[1])
