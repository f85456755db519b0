// Partitions a block of scratch memory.
#pragma once

#include "scratch.h"

// With a NULL `base`, an arena only measures: its allocations are NULL, and `used_bytes` grows.
typedef struct {
    char *base;
    size_t used_bytes;
} fx_arena;

// Aligned to a cache line, if the base is.
FX_INLINE void *fx_allocate_from_arena(fx_arena *arena, size_t size) {
    void *allocation = arena->base ? arena->base + arena->used_bytes : NULL;
    arena->used_bytes += fx_round_up(size, FX_CACHE_LINE) + FX_SCRATCH_REDZONE;
    if (allocation) fx_add_scratch_redzone(allocation, size);
    return allocation;
}
