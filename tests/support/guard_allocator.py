"""A numpy memory handler (NEP 49) that allocates each array's data beside a guard page."""

import contextlib
import ctypes
from ctypes import CFUNCTYPE, PYFUNCTYPE, c_char_p, c_size_t, c_void_p, py_object

import numpy as np

from support.layouts import allocate_at_guard_page

SET_HANDLER_INDEX = 304  # of PyDataMem_SetHandler in numpy's C API table
CAPSULE_NAME = b"mem_handler"

Malloc = CFUNCTYPE(c_void_p, c_void_p, c_size_t)
Calloc = CFUNCTYPE(c_void_p, c_void_p, c_size_t, c_size_t)
Realloc = CFUNCTYPE(c_void_p, c_void_p, c_void_p, c_size_t)
Free = CFUNCTYPE(None, c_void_p, c_void_p, c_size_t)

_create_capsule = PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_get_capsule_pointer = PYFUNCTYPE(ctypes.POINTER(c_void_p), py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_numpy_api = _get_capsule_pointer(np._core._multiarray_umath._ARRAY_API, None)
_set_handler = PYFUNCTYPE(py_object, py_object)(_numpy_api[SET_HANDLER_INDEX])


class Handler(ctypes.Structure):
    """numpy's PyDataMem_Handler."""

    _fields_ = (
        ("name", ctypes.c_char * 127),
        ("version", ctypes.c_uint8),
        ("context", c_void_p),
        ("malloc", Malloc),
        ("calloc", Calloc),
        ("realloc", Realloc),
        ("free", Free),
    )


class GuardAllocator:
    def __init__(self, side):
        self.side = side
        self.allocations = {}  # the live ones, by address
        self.handler = Handler(
            name=b"guard_page",
            version=1,
            malloc=Malloc(lambda _, size: self.allocate_bytes(size)),
            calloc=Calloc(lambda _, count, size: self.allocate_bytes(count * size)),
            realloc=Realloc(lambda _, address, size: self.reallocate_bytes(address, size)),
            free=Free(lambda _, address, size: self.allocations.pop(address, None)),
        )
        self.capsule = _create_capsule(ctypes.addressof(self.handler), CAPSULE_NAME, None)

    def allocate_bytes(self, size):
        """The address of `size` zeroed bytes."""
        memory = allocate_at_guard_page([size], np.uint8, self.side)
        self.allocations[memory.ctypes.data] = memory
        return memory.ctypes.data

    def reallocate_bytes(self, address, size):
        new_address = self.allocate_bytes(size)
        if (previous := self.allocations.pop(address, None)) is not None:
            ctypes.memmove(new_address, address, min(size, previous.size))
        return new_address


# An array calls its handler when it is freed, so the allocators must outlive every array.
_ALLOCATORS = {side: GuardAllocator(side) for side in ("start", "end")}


@contextlib.contextmanager
def guard_allocations(side):
    """Guards each array that Python or C code allocates. Yields a view of the live allocations."""
    previous_handler = _set_handler(_ALLOCATORS[side].capsule)
    try:
        yield _ALLOCATORS[side].allocations.values()
    finally:
        _set_handler(previous_handler)
