// Reads the CPU's cache sizes.
#include "tuning.h"

#include <unistd.h>
#ifdef __APPLE__
#include <sys/sysctl.h>
#endif

// Defaults for an OS that reports no sizes, as on many Arm servers.
fx_cache_sizes fx_caches = {.l1_bytes = 32 << 10, .l2_bytes = 512 << 10};

__attribute__((constructor)) static void read_cache_sizes(void) {
    fx_cache_sizes reported = {0};
#if defined(__APPLE__)
    sysctlbyname("hw.l1dcachesize", &reported.l1_bytes, &(size_t){sizeof(int64_t)}, NULL, 0);
    sysctlbyname("hw.l2cachesize", &reported.l2_bytes, &(size_t){sizeof(int64_t)}, NULL, 0);
#elif defined(_SC_LEVEL2_CACHE_SIZE)
    reported = (fx_cache_sizes){sysconf(_SC_LEVEL1_DCACHE_SIZE), sysconf(_SC_LEVEL2_CACHE_SIZE)};
#endif
    if (reported.l1_bytes > 0 && reported.l2_bytes > 0) fx_caches = reported;
}
