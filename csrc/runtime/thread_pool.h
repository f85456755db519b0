// A parallel-for over one small pool of threads.
#pragma once

#include <stdatomic.h>

#include "tuning.h"

typedef struct fx_job fx_job;

struct fx_job {
    // Processes items [begin, end) in the default float mode, with the caller's SVE vector length.
    // worker < threads; 0 is the calling thread.
    void (*run)(fx_job *job, int64_t begin, int64_t end, int worker);
    void *context;
    int64_t item_count; // of work items
    int64_t max_chunk;  // in items, at least 1; chunks shrink to 1 towards the end
    int thread_count;
    bool interruptible; // whether worker 0 polls the interrupt check

    // Private to the pool. Initialize them to 0.
    atomic_bool is_stopped;
    int64_t next_poll_ns;
    int vector_length;
    _Alignas(FX_CACHE_LINE) _Atomic int64_t next_item;
    atomic_int openmp_workers;
};

// Runs every item once and returns FX_OK, or stops early with FX_INTERRUPTED. Uses fewer than
// job->thread_count if the pool is busy or cannot grow. A job can run only once.
fx_status fx_parallel_for(fx_job *job);

// A long `run` calls this every few milliseconds, and returns when it is true.
bool fx_should_stop(fx_job *job, int worker);

// The item count of the next chunk (guided self-scheduling).
FX_INLINE int64_t fx_get_chunk_size(int64_t remaining_count, int64_t max_chunk, int threads) {
    return fx_clamp(threads > 1 ? remaining_count / (FX_POOL_CHUNKS_PER_THREAD * threads)
                                : remaining_count,
                    1, max_chunk);
}

// The thread count in [1, limit] that gives each thread at least `grain` of `work`, in any one
// unit.
FX_INLINE int fx_choose_thread_count(double work, double grain, int limit) {
    return work < 2 * grain ? 1 : work < limit * grain ? (int)(work / grain) : limit;
}
