// Linux keeps SVE's vector length per thread, and a job's data layout depends on the caller's.
#pragma once

#include "base/compiler.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#include <sys/prctl.h>

// In bytes, or 0 without SVE.
FX_INLINE int fx_get_vector_length(void) {
    if (!(getauxval(AT_HWCAP) & HWCAP_SVE)) return 0;
    register int64_t length __asm__("x0");
    __asm__ volatile(".inst 0x04bf5020" : "=r"(length)); // rdvl x0, #1, under baseline flags
    return (int)length;
}

// The thread's length and its PR_SVE_VL_INHERIT flag, as fx_set_vector_length takes them.
FX_INLINE int fx_get_vector_length_setting(void) { return prctl(PR_SVE_GET_VL, 0L, 0L, 0L, 0L); }

FX_INLINE bool fx_set_vector_length(int setting) {
    return prctl(PR_SVE_SET_VL, (long)setting, 0L, 0L, 0L) == setting;
}
#else
FX_INLINE int fx_get_vector_length(void) { return 0; }
FX_INLINE int fx_get_vector_length_setting(void) { return 0; }
FX_INLINE bool fx_set_vector_length(int setting) { return true; }
#endif
