#include "scratch.h"

#include <stdatomic.h>
#include <stdlib.h>

typedef struct {
    size_t size;
    _Alignas(FX_CACHE_LINE) char bytes[];
} scratch_block;

static _Atomic(scratch_block *) cached_block;

void *fx_acquire_scratch(size_t size) {
    scratch_block *acquired = atomic_exchange(&cached_block, NULL);
    if (!acquired || acquired->size < size) {
        free(acquired);
        if (size > PTRDIFF_MAX / 2) return NULL;
        acquired =
            aligned_alloc(FX_CACHE_LINE, sizeof(scratch_block) + fx_round_up(size, FX_CACHE_LINE));
        if (!acquired) return NULL;
        acquired->size = size;
    }
    return acquired->bytes;
}

void fx_release_scratch(void *scratch) {
    scratch_block *released = (scratch_block *)scratch - 1;
    free(released->size > FX_MAX_CACHED_SCRATCH ? released
                                                : atomic_exchange(&cached_block, released));
}
