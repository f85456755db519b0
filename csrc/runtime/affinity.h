// The CPUs on which the pool's workers run. Outside Linux these functions do nothing.
#pragma once

#include <pthread.h>
#include <stdbool.h>

// The layout of Linux's cpu_set_t, for 8192 CPUs.
typedef struct {
    unsigned long words[8192 / (8 * sizeof(long))];
} fx_cpu_mask;

// A new thread inherits its creator's affinity. If OpenMP has bound the creator to its first place,
// this gives `thread` all of OpenMP's places.
void fx_set_worker_affinity(pthread_t thread);

// The CPU that runs the calling thread, or -1 if that is unknown.
int fx_get_current_cpu(void);

// Removes `cpu` from the affinity of `thread`, and stores the previous one in `saved_mask`. Returns
// false, and changes nothing, unless that holds `cpu` and at least `min_cpu_count` CPUs in all.
bool fx_exclude_cpu(pthread_t thread, int cpu, int min_cpu_count, fx_cpu_mask *saved_mask);

// Like fx_exclude_cpu, but makes `cpu` the only one.
bool fx_pin_to_cpu(pthread_t thread, int cpu, fx_cpu_mask *saved_mask);

void fx_restore_affinity(pthread_t thread, const fx_cpu_mask *saved_mask);

// Whether `thread` is known to be off every CPU at this moment.
bool fx_is_descheduled(pthread_t thread);
