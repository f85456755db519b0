// Kernels run in IEEE's default mode, whatever the caller has set, and restore the caller's flags.
#pragma once

#include "base/compiler.h"

#if defined(__x86_64__)
#include <xmmintrin.h>

typedef unsigned fx_float_mode;

FX_INLINE fx_float_mode fx_enter_default_mode(void) {
    const unsigned default_mode = 0x1f80, flags = 0x3f;
    unsigned saved = _mm_getcsr();
    if ((saved & ~flags) != default_mode) _mm_setcsr(default_mode);
    return saved;
}

FX_INLINE void fx_restore_mode(fx_float_mode saved) {
    if (_mm_getcsr() != saved) _mm_setcsr(saved);
}
#elif defined(__aarch64__)
typedef struct {
    uint64_t control, flags;
} fx_float_mode;

FX_INLINE fx_float_mode fx_read_mode(void) {
    fx_float_mode mode;
    __asm__ volatile("mrs %0, fpcr\n\tmrs %1, fpsr"
                     : "=r"(mode.control), "=r"(mode.flags)::"memory");
    return mode;
}

// In the default mode every control bit is 0, FZ and FZ16 among them. Only writes are slow.
FX_INLINE fx_float_mode fx_enter_default_mode(void) {
    fx_float_mode saved = fx_read_mode();
    if (saved.control) __asm__ volatile("msr fpcr, xzr" ::: "memory");
    return saved;
}

FX_INLINE void fx_restore_mode(fx_float_mode saved) {
    fx_float_mode now = fx_read_mode();
    if (now.control != saved.control)
        __asm__ volatile("msr fpcr, %0" ::"r"(saved.control) : "memory");
    if (now.flags != saved.flags) __asm__ volatile("msr fpsr, %0" ::"r"(saved.flags) : "memory");
}
#else
#include <fenv.h>

typedef fenv_t fx_float_mode;

FX_INLINE fx_float_mode fx_enter_default_mode(void) {
    fenv_t saved;
    fegetenv(&saved);
    fesetenv(FE_DFL_ENV);
    return saved;
}

FX_INLINE void fx_restore_mode(fx_float_mode saved) { fesetenv(&saved); }
#endif
