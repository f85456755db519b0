// The pool is plain pthreads: libgomp hangs after fork, and two OpenMP runtimes crash on macOS.
#include "thread_pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <time.h>

#include "affinity.h"
#include "float_mode.h"
#include "tuning.h"
#include "vector_length.h"

// A job opens `threads - 1` worker slots. The caller joins only the workers that claimed one.
// worker_slots counts the open slots in its high 32 bits, and the claimed ones in its low 32 bits.
#define OPEN_SLOT ((uint64_t)1 << 32)

// Each worker has its own condition variable, so that the caller knows which thread it wakes.
typedef struct pool_worker {
    _Alignas(FX_CACHE_LINE) atomic_bool is_sleeping;
    atomic_bool is_working;
    atomic_int last_cpu; // where it last waited for a job or was moved to; at first -1
    _Atomic int64_t contended_until_ns; // see spin_unless_contended
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t wake_condition;
    struct pool_worker *next;
} pool_worker;

static struct {
    _Alignas(FX_CACHE_LINE) _Atomic uint64_t worker_slots;
    fx_job *job;
    atomic_int caller_cpu; // where the latest job started, or -1
    _Alignas(FX_CACHE_LINE) atomic_uint finished_count;
    _Alignas(FX_CACHE_LINE) atomic_bool is_busy;
    int worker_count;
    pool_worker *workers; // a linked list
} pool;

static atomic_int thread_limit = 1;
static bool (*is_interrupted)(void);

void fx_set_interrupt_check(bool (*check)(void)) { is_interrupted = check; }

typedef void gomp_parallel_function(void (*body)(void *), void *data, unsigned threads,
                                    unsigned flags);

static _Thread_local struct {
    gomp_parallel_function *gomp_parallel;
    int count;
} external_team;

void fx_set_thread_team(uintptr_t gomp_parallel, int count) {
    external_team.gomp_parallel = count ? (gomp_parallel_function *)gomp_parallel : NULL;
    external_team.count = count;
}

int fx_get_num_threads(void) { return external_team.count ? external_team.count : thread_limit; }
void fx_set_num_threads(int count) { thread_limit = count; }

// The child of a fork leaks the list of workers, which another thread may have been extending.
static void reset_pool(void) { memset(&pool, 0, sizeof pool); }

__attribute__((constructor)) static void initialize_pool(void) {
    pthread_atfork(NULL, NULL, reset_pool);
}

static int64_t get_time_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

// One iteration of a spin-wait. Returns false once FX_POOL_SPIN_NS have elapsed since start_ns.
static bool spin_once(int64_t start_ns) {
    int64_t elapsed_ns = get_time_ns() - start_ns;
    if (elapsed_ns > FX_POOL_YIELD_NS) sched_yield();
    return elapsed_ns < FX_POOL_SPIN_NS;
}

bool fx_should_stop(fx_job *job, int worker) {
    if (worker == 0 && job->interruptible && is_interrupted && !job->is_stopped) {
        int64_t now = get_time_ns();
        if (now >= job->next_poll_ns) {
            if (job->next_poll_ns && is_interrupted()) job->is_stopped = true;
            job->next_poll_ns = now + FX_POOL_POLL_NS;
        }
    }
    return atomic_load_explicit(&job->is_stopped, memory_order_relaxed);
}

static void run_chunks(fx_job *job, int worker, int threads) {
    fx_float_mode mode = fx_enter_default_mode();
    int64_t begin = job->next_item;
    while (begin < job->item_count && !fx_should_stop(job, worker)) {
        int64_t end = begin + fx_get_chunk_size(job->item_count - begin, job->max_chunk, threads);
        if (!atomic_compare_exchange_weak(&job->next_item, &begin, end)) continue;
        job->run(job, begin, end, worker);
        begin = job->next_item;
    }
    fx_restore_mode(mode);
}

static void sleep_until_woken(pool_worker *self) {
    pthread_mutex_lock(&self->lock);
    self->is_sleeping = true;
    if (pool.worker_slots < OPEN_SLOT) pthread_cond_wait(&self->wake_condition, &self->lock);
    self->is_sleeping = false;
    pthread_mutex_unlock(&self->lock);
}

// spin_once for an idle worker, unless another thread needs its CPU: the caller, or one that made a
// yield take long. A yield would then leave the worker queued behind that thread when the next job
// arrives, whereas a wake-up can preempt it.
static bool spin_unless_contended(pool_worker *self, int64_t start_ns) {
    if (self->last_cpu >= 0 && self->last_cpu == pool.caller_cpu) return false;
    int64_t now = get_time_ns();
    if (now < self->contended_until_ns) return now - start_ns < FX_POOL_YIELD_NS;
    bool should_spin = spin_once(start_ns);
    if (get_time_ns() - now > FX_POOL_SPIN_NS)
        self->contended_until_ns = now + FX_POOL_CONTENDED_NS;
    return should_spin;
}

// Blocks until it claims a slot. Returns the worker index, from 1.
static int claim_worker_slot(pool_worker *self) {
    for (int64_t start_ns = get_time_ns();;) {
        int cpu = fx_get_current_cpu();
        if (cpu != self->last_cpu) self->last_cpu = cpu;
        uint64_t worker_slots = pool.worker_slots;
        if (worker_slots >= OPEN_SLOT) {
            if (atomic_compare_exchange_weak(&pool.worker_slots, &worker_slots,
                                             worker_slots - OPEN_SLOT + 1))
                return (int)(worker_slots % OPEN_SLOT) + 1;
        } else if (!spin_unless_contended(self, start_ns)) {
            sleep_until_woken(self);
            start_ns = get_time_ns();
        }
    }
}

static void *run_worker_loop(void *data) {
    pool_worker *self = data;
    for (;;) {
        int worker = claim_worker_slot(self);
        self->is_working = true;
        int length = pool.job->vector_length;
        if (length == fx_get_vector_length() || fx_set_vector_length(length))
            run_chunks(pool.job, worker, pool.job->thread_count);
        self->is_working = false;
        pool.finished_count++;
    }
    return NULL;
}

static bool add_worker(void) {
    pool_worker *worker = aligned_alloc(_Alignof(pool_worker), sizeof *worker);
    if (!worker) return false;
    *worker = (pool_worker){.last_cpu = -1, .next = pool.workers};
    pthread_mutex_init(&worker->lock, NULL);
    pthread_cond_init(&worker->wake_condition, NULL);
    if (pthread_create(&worker->thread, NULL, run_worker_loop, worker)) {
        free(worker);
        return false;
    }
    fx_set_worker_affinity(worker->thread);
    pthread_detach(worker->thread);
    pool.workers = worker;
    return true;
}

static void grow_pool(int worker_count) {
    // Workers inherit this mask, so that the program's signals reach its own threads.
    sigset_t all, saved;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &saved);
    while (pool.worker_count < worker_count && add_worker()) pool.worker_count++;
    pthread_sigmask(SIG_SETMASK, &saved, NULL);
}

static void wake_worker(pool_worker *worker) {
    // Waits until the worker is inside pthread_cond_wait. Signaling under the lock would make it
    // block again.
    pthread_mutex_lock(&worker->lock);
    pthread_mutex_unlock(&worker->lock);
    pthread_cond_signal(&worker->wake_condition);
}

// With no idle CPU, as while BLAS's threads spin after a matmul, Linux tends to wake a thread on
// the waker's CPU. So that CPU leaves the worker's affinity for the duration of the wake-up.
static void start_workers(int count) {
    int caller_cpu = pool.caller_cpu;
    pool_worker *worker = pool.workers;
    for (int i = 0; i < count && worker; i++, worker = worker->next) {
        bool is_sleeping = worker->is_sleeping;
        bool should_exclude = worker->last_cpu == caller_cpu ||
                              (is_sleeping && (count <= FX_POOL_ALWAYS_EXCLUDE_WORKERS ||
                                               get_time_ns() < worker->contended_until_ns));
        fx_cpu_mask saved_mask;
        bool is_excluded =
            should_exclude && fx_exclude_cpu(worker->thread, caller_cpu, count + 1, &saved_mask);
        if (is_sleeping) wake_worker(worker);
        if (is_excluded) fx_restore_affinity(worker->thread, &saved_mask);
    }
}

// Moves one worker that was preempted during the job to the caller's CPU, which is about to idle.
static void migrate_preempted_worker(void) {
    int cpu = fx_get_current_cpu();
    for (pool_worker *worker = pool.workers; worker; worker = worker->next) {
        if (!worker->is_working || !fx_is_descheduled(worker->thread)) continue;
        fx_cpu_mask saved_mask;
        if (worker->last_cpu != cpu && fx_pin_to_cpu(worker->thread, cpu, &saved_mask)) {
            fx_restore_affinity(worker->thread, &saved_mask);
            worker->last_cpu = cpu;
        }
        return;
    }
}

static void join_workers(fx_job *job, unsigned claimed_count) {
    int64_t start_ns = get_time_ns(), checked_ns = start_ns;
    while (pool.finished_count != claimed_count) {
        if (get_time_ns() - checked_ns > FX_POOL_PREEMPTION_CHECK_NS) {
            migrate_preempted_worker();
            checked_ns = get_time_ns();
        }
        if (spin_once(start_ns)) continue;
        fx_should_stop(job, 0);
        nanosleep(&(struct timespec){.tv_nsec = FX_POOL_SLEEP_NS}, NULL);
    }
}

static void run_on_pool(fx_job *job) {
    int slot_count = job->thread_count - 1;
    if (pool.worker_count < slot_count) grow_pool(slot_count);
    pool.job = job;
    pool.caller_cpu = fx_get_current_cpu();
    pool.finished_count = 0;
    pool.worker_slots = slot_count * OPEN_SLOT;
    start_workers(slot_count);

    run_chunks(job, 0, job->thread_count);

    join_workers(job, atomic_exchange(&pool.worker_slots, 0) % OPEN_SLOT);
}

typedef struct {
    fx_job *job;
    pthread_t caller;
} openmp_team;

static void run_in_openmp_team(void *data) {
    openmp_team *team = data;
    bool is_caller = pthread_equal(pthread_self(), team->caller);
    int worker = is_caller ? 0 : ++team->job->openmp_workers;
    if (worker >= team->job->thread_count) return;
    if (team->job->vector_length == fx_get_vector_length()) {
        run_chunks(team->job, worker, team->job->thread_count);
        return;
    }
    // The thread belongs to another library, so its setting is restored.
    int saved_setting = fx_get_vector_length_setting();
    if (fx_set_vector_length(team->job->vector_length))
        run_chunks(team->job, worker, team->job->thread_count);
    fx_set_vector_length(saved_setting);
}

fx_status fx_parallel_for(fx_job *job) {
    job->thread_count = (int)fx_min(job->thread_count, job->item_count);
    if (job->thread_count > 1) job->vector_length = fx_get_vector_length();
    if (job->thread_count > 1 && external_team.gomp_parallel) {
        // Always request the whole team: libgomp terminates the threads that a smaller team omits.
        external_team.gomp_parallel(run_in_openmp_team, &(openmp_team){job, pthread_self()},
                                    external_team.count, 0);
    } else if (job->thread_count > 1 && !atomic_exchange(&pool.is_busy, true)) {
        run_on_pool(job);
        pool.is_busy = false;
    } else {
        run_chunks(job, 0, 1);
    }
    return job->is_stopped ? FX_INTERRUPTED : FX_OK;
}
