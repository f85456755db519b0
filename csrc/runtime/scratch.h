// Scratch memory for one call. The last block is cached, since page faults cost more than a small
// call.
#pragma once

#include "tuning.h"

// Returns `size` uninitialized bytes, aligned to a cache line, or NULL if allocation fails.
void *fx_acquire_scratch(size_t size);
// `scratch` must be a non-NULL result of fx_acquire_scratch.
void fx_release_scratch(void *scratch);

// AddressSanitizer treats a block as one object. Under it, no block is cached, and a redzone
// follows each allocation within a block.
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>

enum { FX_MAX_CACHED_SCRATCH = 0, FX_SCRATCH_REDZONE = FX_CACHE_LINE };

FX_INLINE void fx_add_scratch_redzone(char *allocation, size_t size) {
    ASAN_UNPOISON_MEMORY_REGION(allocation, size);
    ASAN_POISON_MEMORY_REGION(allocation + size, FX_SCRATCH_REDZONE);
}
#else
enum { FX_MAX_CACHED_SCRATCH = FX_SCRATCH_CACHE_BYTES, FX_SCRATCH_REDZONE = 0 };

FX_INLINE void fx_add_scratch_redzone(char *allocation, size_t size) {}
#endif
