"""Copies of an array with other strides, byte orders and alignments, or beside a guard page."""

import ctypes
import math
import mmap

import numpy as np

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def allocate_at_guard_page(shape, dtype, side):
    """An array whose "start" or "end" touches a page that faults on any access."""
    dtype, page_size = np.dtype(dtype), mmap.PAGESIZE
    byte_count = math.prod(shape) * dtype.itemsize
    mapped_bytes = -(-byte_count // page_size) * page_size
    memory = np.frombuffer(mmap.mmap(-1, mapped_bytes + 2 * page_size), np.uint8)
    address = memory.ctypes.data
    assert (
        _mprotect(address, page_size, 0)
        == _mprotect(address + page_size + mapped_bytes, page_size, 0)
        == 0
    )
    return np.ndarray(
        shape,
        dtype,
        memory,
        page_size if side == "start" else page_size + mapped_bytes - byte_count,
    )


def copy_to_guard_page(x, side):
    copy = allocate_at_guard_page(x.shape, x.dtype, side)
    copy[...] = x
    return copy


def copy_unaligned(x):
    copy = np.ndarray(x.shape, x.dtype, np.zeros(x.nbytes + 1, np.uint8), 1)
    copy[...] = x
    return copy


def to_native_byte_order(x):
    return x if x.dtype.isnative else x.byteswap().view(x.dtype.type)


LAYOUTS = {
    "strided": lambda x: np.stack([x, x], axis=-1)[..., 0],
    "reversed": lambda x: np.flip(np.flip(x).copy()) if x.ndim else x.copy(),
    "fortran": lambda x: x.copy("F"),
    "byte-swapped": lambda x: x.byteswap().view(x.dtype.newbyteorder()),
    "unaligned": copy_unaligned,
}
