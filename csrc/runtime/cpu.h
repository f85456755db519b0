// The bits of fx_detect_cpu_features().
#pragma once

enum {
    FX_CPU_AVX2 = 1 << 0,   // with FMA and F16C
    FX_CPU_AVX512 = 1 << 1, // F, DQ, BW and VL
    FX_CPU_AVX512_VNNI = 1 << 2,
    FX_CPU_AVX512_BF16 = 1 << 3,
    FX_CPU_FAST_BF16 = 1 << 4, // bf16 dot products have higher throughput than FMA
    FX_CPU_NEON = 1 << 5,
    FX_CPU_NEON_BF16 = 1 << 6,
    FX_CPU_SVE = 1 << 7,
    FX_CPU_SVE_BF16 = 1 << 8,
};
