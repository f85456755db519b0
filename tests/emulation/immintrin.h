// Shadows the compiler's header in the emulated build: AVX-512 intrinsics that run on AVX2.
// An intrinsic comes from SIMDe, unless avx512_model.h redefines its name.
#pragma once
#pragma GCC system_header

#include_next <immintrin.h>

// Inlining SIMDe into the unrolled kernels multiplies the compile time.
// At -O0 it is the reverse, since GCC then emits every unused static function.
#ifdef __OPTIMIZE__
#define SIMDE_NO_INLINE
#endif
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#include "avx512_model.h"
