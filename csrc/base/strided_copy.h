// Copies of short and of strided ranges of elements.
#pragma once

#include "dtype.h"

// memcpy for an even size under 32, with no call to spill a kernel's vector registers.
FX_INLINE void fx_copy_short(void *to, const void *from, size_t size) {
    size_t offset = 0;
    FX_UNROLL
    for (size_t width = 16; width >= 2; width /= 2) {
        if (size & width) memcpy((char *)to + offset, (const char *)from + offset, width);
        offset += size & width;
    }
}

// Copies `count` elements of `size` bytes. Strides are in bytes, and the arrays must not overlap.
FX_INLINE void fx_copy_elements(size_t size, char *to, ptrdiff_t to_stride, const char *from,
                                ptrdiff_t from_stride, int64_t count) {
    for (int64_t i = 0; i < count; i++) memcpy(to + i * to_stride, from + i * from_stride, size);
}

// Copies elements of one type between any two strides, given in bytes.
static inline void fx_copy_strided(fx_type type, void *to, ptrdiff_t to_stride, const void *from,
                                   ptrdiff_t from_stride, int64_t count) {
    switch (fx_get_type_size(type)) {
    case 2: fx_copy_elements(2, to, to_stride, from, from_stride, count); return;
    case 4: fx_copy_elements(4, to, to_stride, from, from_stride, count); return;
    case 8: fx_copy_elements(8, to, to_stride, from, from_stride, count); return;
    }
    FX_TRAP();
}
