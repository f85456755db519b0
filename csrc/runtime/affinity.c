// Under OMP_PROC_BIND an OpenMP runtime binds the initial thread to its first place. The runtime's
// list of places still describes the affinity that the process started with.
#define _GNU_SOURCE
#include "affinity.h"

#include "base/compiler.h"

#ifdef __linux__
#include <dlfcn.h>
#include <link.h>
#include <sched.h>
#include <stdlib.h>
#include <time.h>

enum { MAX_RUNTIMES = 8, OMP_PROC_BIND_PRIMARY = 2 };

#define AS_CPU_SET(mask) ((cpu_set_t *)(mask).words)

typedef struct {
    char *paths[MAX_RUNTIMES];
    int count;
} runtime_list;

static bool is_binding_requested(void) {
    return getenv("OMP_PROC_BIND") || getenv("OMP_PLACES") || getenv("GOMP_CPU_AFFINITY") ||
           getenv("KMP_AFFINITY");
}

// Only copies the path: dlopen inside this callback could deadlock on the loader's locks.
static int collect_runtime(struct dl_phdr_info *library, size_t size, void *data) {
    runtime_list *runtimes = data;
    const char *path = library->dlpi_name;
    if (strstr(path, "/libgomp") || strstr(path, "/libomp") || strstr(path, "/libiomp"))
        runtimes->paths[runtimes->count++] = strdup(path);
    return runtimes->count == MAX_RUNTIMES;
}

// Adds the runtime's places to `mask`, if the first of them equals `caller_mask`.
static void add_places(void *runtime, const fx_cpu_mask *caller_mask, fx_cpu_mask *mask) {
    int (*get_policy)(void) = dlsym(runtime, "omp_get_proc_bind");
    int (*get_place_count)(void) = dlsym(runtime, "omp_get_num_places");
    int (*get_cpu_count)(int) = dlsym(runtime, "omp_get_place_num_procs");
    void (*get_cpu_ids)(int, int *) = dlsym(runtime, "omp_get_place_proc_ids");
    if (!get_policy || !get_place_count || !get_cpu_count || !get_cpu_ids) return;
    if (get_policy() == OMP_PROC_BIND_PRIMARY) return;

    fx_cpu_mask places = {0};
    for (int place = 0; place < get_place_count(); place++) {
        int cpu_count = get_cpu_count(place), cpu_ids[cpu_count + 1];
        get_cpu_ids(place, cpu_ids);
        for (int i = 0; i < cpu_count; i++)
            CPU_SET_S(cpu_ids[i], sizeof places, AS_CPU_SET(places));
        if (place == 0 && !CPU_EQUAL_S(sizeof places, AS_CPU_SET(places), AS_CPU_SET(*caller_mask)))
            return;
    }
    CPU_OR_S(sizeof places, AS_CPU_SET(*mask), AS_CPU_SET(*mask), AS_CPU_SET(places));
}

// False if the workers should keep the affinity that they inherit.
static bool get_openmp_mask(fx_cpu_mask *mask) {
    fx_cpu_mask caller_mask;
    if (!is_binding_requested() ||
        sched_getaffinity(0, sizeof caller_mask, AS_CPU_SET(caller_mask)))
        return false;
    *mask = caller_mask;
    runtime_list runtimes = {0};
    dl_iterate_phdr(collect_runtime, &runtimes);
    for (int i = 0; i < runtimes.count; i++) {
        void *runtime = dlopen(runtimes.paths[i], RTLD_LAZY | RTLD_NOLOAD);
        free(runtimes.paths[i]);
        if (!runtime) continue;
        add_places(runtime, &caller_mask, mask);
        dlclose(runtime);
    }
    return true;
}

int fx_count_openmp_cpus(void) {
    fx_cpu_mask mask;
    return get_openmp_mask(&mask) ? CPU_COUNT_S(sizeof mask, AS_CPU_SET(mask)) : 0;
}

void fx_set_worker_affinity(pthread_t thread) {
    fx_cpu_mask mask;
    if (get_openmp_mask(&mask)) pthread_setaffinity_np(thread, sizeof mask, AS_CPU_SET(mask));
}

int fx_get_current_cpu(void) { return sched_getcpu(); }

// Reads the affinity of `thread` into `mask`, and returns whether it holds `cpu`.
static bool is_cpu_allowed(pthread_t thread, int cpu, fx_cpu_mask *mask) {
    return cpu >= 0 && pthread_getaffinity_np(thread, sizeof *mask, AS_CPU_SET(*mask)) == 0 &&
           CPU_ISSET_S(cpu, sizeof *mask, AS_CPU_SET(*mask));
}

bool fx_exclude_cpu(pthread_t thread, int cpu, int min_cpu_count, fx_cpu_mask *saved_mask) {
    if (!is_cpu_allowed(thread, cpu, saved_mask)) return false;
    fx_cpu_mask mask = *saved_mask;
    if (CPU_COUNT_S(sizeof mask, AS_CPU_SET(mask)) < min_cpu_count) return false;
    CPU_CLR_S(cpu, sizeof mask, AS_CPU_SET(mask));
    return pthread_setaffinity_np(thread, sizeof mask, AS_CPU_SET(mask)) == 0;
}

bool fx_pin_to_cpu(pthread_t thread, int cpu, fx_cpu_mask *saved_mask) {
    if (!is_cpu_allowed(thread, cpu, saved_mask)) return false;
    fx_cpu_mask mask = {0};
    CPU_SET_S(cpu, sizeof mask, AS_CPU_SET(mask));
    return pthread_setaffinity_np(thread, sizeof mask, AS_CPU_SET(mask)) == 0;
}

void fx_restore_affinity(pthread_t thread, const fx_cpu_mask *saved_mask) {
    pthread_setaffinity_np(thread, sizeof *saved_mask, AS_CPU_SET(*saved_mask));
}

// The CPU clock of a running thread advances between any two reads.
bool fx_is_descheduled(pthread_t thread) {
    clockid_t clock;
    struct timespec first, second;
    return pthread_getcpuclockid(thread, &clock) == 0 && clock_gettime(clock, &first) == 0 &&
           clock_gettime(clock, &second) == 0 && first.tv_sec == second.tv_sec &&
           first.tv_nsec == second.tv_nsec;
}
#else
int fx_count_openmp_cpus(void) { return 0; }
void fx_set_worker_affinity(pthread_t thread) {}
int fx_get_current_cpu(void) { return -1; }
bool fx_exclude_cpu(pthread_t thread, int cpu, int min_cpu_count, fx_cpu_mask *saved_mask) {
    return false;
}
void fx_restore_affinity(pthread_t thread, const fx_cpu_mask *saved_mask) {}
bool fx_pin_to_cpu(pthread_t thread, int cpu, fx_cpu_mask *saved_mask) { return false; }
bool fx_is_descheduled(pthread_t thread) { return false; }
#endif
