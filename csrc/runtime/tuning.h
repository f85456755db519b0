// The tuning table: every threshold that trades one cost against another, with its reason.
//
// Values marked "bits" set an order of summation. They are constants, so that a back end gives the
// same bits on every CPU. The others only decide which thread computes what, and in which order.
#pragma once

#include "base/compiler.h"

// One core's data cache sizes in bytes, read from the OS at load time.
typedef struct {
    int64_t l1_bytes, l2_bytes;
} fx_cache_sizes;

extern fx_cache_sizes fx_caches;

// The thread pool and scratch memory.
enum {
    // An idle thread spins this long before it sleeps, so back-to-back calls need no wake-up.
    FX_POOL_SPIN_NS = 200 * 1000,
    // After this long a spin also yields, in case the thread that it waits for needs its CPU.
    FX_POOL_YIELD_NS = 20 * 1000,
    // A worker that has lost its CPU in a yield sleeps instead of yielding for this long, which is
    // about how long OpenBLAS's threads spin.
    FX_POOL_CONTENDED_NS = 100 * 1000 * 1000,
    // Up to this many workers, every wake-up excludes the caller's CPU. That takes three system
    // calls for each, so a larger job does it only for the workers that have met contention.
    FX_POOL_ALWAYS_EXCLUDE_WORKERS = 7,
    // Between a waiting caller's checks for a preempted worker, which cost system calls.
    FX_POOL_PREEMPTION_CHECK_NS = 30 * 1000,
    // After spinning, the caller sleeps this long between checks, which bounds the added latency.
    FX_POOL_SLEEP_NS = 20 * 1000,
    // Between interrupt checks. Each takes the GIL, and Ctrl-C should still seem immediate.
    FX_POOL_POLL_NS = 100 * 1000 * 1000,
    // A chunk is the remaining items over this many per thread, so others can offset a slow thread.
    FX_POOL_CHUNKS_PER_THREAD = 2,
    // The most memory that stays allocated between calls, to avoid page faults in the next one.
    FX_SCRATCH_CACHE_BYTES = 128 << 20,
};

// Elementwise functions.
enum {
    // A thread must repay its wake-up, about 10 microseconds.
    FX_MAP_ELEMENTS_PER_THREAD = 32768,
    // A work item amortizes the kernel's unaligned head and tail.
    FX_MAP_ITEM_ELEMENTS = 4096,
    // The most items in a chunk, which bounds the work that a descheduled thread delays.
    FX_MAP_CHUNK_ITEMS = 256,
    // Strided data passes through two stack buffers of this length, 8 KB in all, which stay in L1.
    FX_MAP_BUFFER_ELEMENTS = 512,
    // An output this large would not stay in the last-level cache, so it uses streaming stores.
    FX_MAP_STREAM_BYTES = 24 << 20,
    // The input's prefetch distance during streaming stores, to cover the latency of memory.
    FX_MAP_PREFETCH_BYTES = 2048,
    // Up to this length, an extra partial vector costs more than unaligned stores.
    FX_MAP_ALIGN_MIN_VECTORS = 8,
    // Up to this size a call bypasses numpy's dispatch and holds the GIL, as numpy itself does.
    FX_MAP_DIRECT_CALL_ELEMENTS = 500,
};

// Reductions.
enum {
    // bits. A row of at most this many vectors is summed in one lane, with no horizontal sum.
    FX_REDUCE_SHORT_ROW_VECTORS = 4,
    // bits. A chunk has its own maximum and sum, and stays in L1 between the passes for the two.
    FX_REDUCE_CHUNK_VECTORS = 128,

    // A thread must repay its wake-up. An element costs about twice an elementwise one.
    FX_REDUCE_ELEMENTS_PER_THREAD = 16384,
    // The most elements a thread claims at once, which bounds the time between interrupt checks.
    FX_REDUCE_ELEMENTS_PER_FETCH = 1 << 20,
    // A smaller call ends within about FX_POOL_POLL_NS, and need not check for an interrupt.
    FX_REDUCE_INTERRUPTIBLE_ELEMENTS = 1 << 26,
    // A tile's share of L1, so that its input, its output and the next input all fit.
    FX_REDUCE_TILE_L1_PERCENT = 25,
    // A transposed tile's share of L2. The array's own cache lines take the rest.
    FX_REDUCE_TILE_L2_PERCENT = 50,
    // Rows up to this size stay in one tile and are read once. It bounds a worker's scratch.
    FX_REDUCE_MAX_TILE_BYTES = 1 << 20,
    // The shortest contiguous range that hardware prefetchers follow well.
    FX_REDUCE_CONTIGUOUS_BYTES = 1 << 10,
    // Beyond the caches, a transposed tile grows by this factor to lengthen its contiguous ranges.
    FX_REDUCE_UNCACHED_TILE_SCALE = 4,
    // A larger output would not stay in the last-level cache, so it uses streaming stores.
    FX_REDUCE_STREAM_BYTES = 8 << 20,
    // A shorter innermost reduced axis leaves vectors partly empty, so rows go in the lanes.
    FX_REDUCE_MIN_INNER_ELEMENTS = 8,
    // In a shorter range, an extra vector costs more than unaligned loads.
    FX_REDUCE_ALIGN_MIN_VECTORS = 32,
    // How far the prefetch of a direct output runs ahead of its stores, to cover memory latency.
    FX_REDUCE_PREFETCH_VECTORS = 32,
    // Scratch up to this size is on the stack, which spares a small call two atomic exchanges.
    FX_REDUCE_STACK_BYTES = 16 << 10,
    // The side of the stack buffer for transposes, in elements: 16 KB of float32 stays in L1.
    FX_REDUCE_TRANSPOSE_SIDE = 64,
    // Strided elements are gathered this many vectors at a time, so that the scalar stores retire
    // before the vector loads that read them.
    FX_REDUCE_GATHER_VECTORS = 16,
    // The longest line of a write stage in memory order. Its statistics stay in L1.
    FX_REDUCE_LINE_ELEMENTS = 512,
    // With fewer consecutive lines, gathering their statistics costs more than two transposes.
    FX_REDUCE_MIN_LINES = 16,
};

// Attention. Costs are in multiply-adds.
enum {
    // bits. A split of fewer keys spends too much of its time on its partial result.
    FX_DECODE_SPLIT_KEYS = 512,
    FX_PREFILL_SPLIT_KEYS = 1024,
    FX_BACKWARD_SPLIT_KEYS = 512,
    // bits. A longer sum of products is computed in chunks, which keeps it accurate.
    FX_MAX_UNCHUNKED_K = 192,
    FX_CHUNK_K = 128,
    // bits. Beyond this, a stored lse has lost too many bits of its log-sum, and the backward pass
    // renormalizes the row.
    FX_MAX_RELIABLE_LSE = 256,
    // bits. Splitting aims for this many work items a KV head, enough for 128 threads.
    FX_SPLIT_WORK_ITEMS = 256,
    // bits. With more bytes of K and V a key, a block has half the keys, so that two blocks fit in
    // a 512 KB L2 beside the tiles.
    FX_FULL_BLOCK_MAX_KEY_BYTES = 1536,
    // bits. Decoding reads V in panels of 8 or 16 rows of each stream, whichever is closer to these
    // bytes, and prefetches one panel ahead. Both panels of both streams then fit in L1.
    FX_DECODE_PANEL_BYTES = 4096,
    // bits. Below any of these, quantizing to int16 costs more than it saves.
    FX_INT16_MIN_HEAD_SIZE = 32,
    FX_INT16_MIN_ROWS = 64,
    FX_INT16_MIN_KEYS = 48,
    // bits. With only q.k in int16, K needs this many elements to repay quantizing the queries.
    FX_INT16_MIN_KEY_ELEMENTS = 4096,
    // bits. A backward row group's operands stay in a 512 KB L2 beside a block of K, V and their
    // gradients, and a panel of its rows in a 32 KB L1.
    FX_BACKWARD_GROUP_BYTES = 448 << 10,
    FX_BACKWARD_GROUP_ROWS = 192,

    // A chunk of small heads amortizes its atomic fetch, and lets each head prefetch the next.
    FX_BACKWARD_CHUNK_HEADS = 16,
    // This bounds a batch's table of progress counters.
    FX_BACKWARD_BATCH_GROUPS = 1 << 16,
    // With fewer work items a thread, threads finish unevenly.
    FX_WORK_ITEMS_PER_THREAD = 16,
    // A thread must repay its wake-up, about 10 microseconds.
    FX_ATTENTION_COST_PER_THREAD = 1 << 20,
    // A chunk of work items amortizes its atomic fetch and its unprefetched first block.
    FX_ATTENTION_COST_PER_CHUNK = 1 << 25,
    // With no more keys, reading q and writing the result dominate.
    FX_QUERY_BOUND_KEYS = 128,
    // Fewer rows than this wait for memory, and cost the same.
    FX_MEMORY_BOUND_ROWS = 8,
    // Packing and writing a tile cost as much as this many keys, plus a constant.
    FX_TILE_SETUP_KEYS = 24,
    FX_TILE_SETUP_COST = 1 << 15,
    // The softmax of one score.
    FX_SOFTMAX_COST = 16,
    // A tile that is one vector shorter loads more per multiply-add, and is this much slower a row.
    FX_SHORT_TILE_COST_PERCENT = 115,
    // Beyond this many rounds of tiles a thread, an uneven last round costs less than short tiles.
    FX_SHORT_TILE_MAX_ROUNDS = 4,
    // The share of L2 for a tile group's queries and accumulators. K and V blocks take the rest.
    FX_TILE_GROUP_L2_PERCENT = 79,
    // Fewer tiles than this cannot amortize the packing of a block.
    FX_MIN_GROUP_TILES = 4,
    // A batch of sequences is planned at once. These bound its table and its partial results.
    FX_BATCH_SEQUENCES = 4096,
    FX_BATCH_KEYS = 1 << 20,
    // Blocks between checks for an interrupt: a few milliseconds at the largest head size.
    FX_BLOCKS_PER_POLL = 16,
};
