// float16 and bfloat16 in plain C. Rounding is to nearest, ties to even.
#pragma once

#include <math.h>

#include "dtype.h"

typedef union {
    float value;
    uint32_t bits;
} fx_float_bits;

FX_INLINE uint32_t fx_float_to_bits(float x) { return (fx_float_bits){.value = x}.bits; }
FX_INLINE float fx_bits_to_float(uint32_t bits) { return (fx_float_bits){.bits = bits}.value; }

FX_INLINE float fx_from_bf16(uint16_t half) { return fx_bits_to_float((uint32_t)half << 16); }

FX_INLINE uint16_t fx_to_bf16(float x) {
    uint32_t bits = fx_float_to_bits(x);
    return isnan(x) ? 0x7fc0 : (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

FX_INLINE float fx_from_f16(uint16_t half) {
    uint32_t magnitude = half & 0x7fff, sign = (uint32_t)(half & 0x8000) << 16;
    if (magnitude < 0x400)
        return fx_bits_to_float(sign | fx_float_to_bits((float)magnitude * 0x1p-24f));
    uint32_t rebias = magnitude < 0x7c00 ? 127 - 15 : 255 - 31;
    return fx_bits_to_float(sign | ((magnitude << 13) + (rebias << 23)));
}

FX_INLINE uint16_t fx_to_f16(float x) {
    uint32_t sign = fx_float_to_bits(x) >> 16 & 0x8000;
    float magnitude = fabsf(x);
    if (!(magnitude < 65520)) return (uint16_t)(sign | (isnan(x) ? 0x7e00 : 0x7c00));
    // In [0.5, 1), the spacing of float32 equals that of subnormal float16.
    if (magnitude < 0x1p-14f)
        return (uint16_t)(sign | (fx_float_to_bits(magnitude + 0.5f) & 0x7ff));
    uint32_t bits = fx_float_to_bits(magnitude) - ((127 - 15) << 23);
    return (uint16_t)(sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13);
}

// Narrows so that a second rounding, to 16 bits, gives what one rounding would.
FX_INLINE float fx_round_to_odd(double x) {
    float nearest = (float)x;
    if (nearest == x || isnan(x)) return nearest;
    return fx_bits_to_float((fx_float_to_bits(nearest) - (fabs(nearest) > fabs(x))) | 1);
}

// Stores x in the storage type `type`, with one rounding.
FX_INLINE void fx_store_rounded(fx_type type, void *to, double x) {
    switch (type) {
    case FX_FLOAT64: *(double *)to = x; return;
    case FX_FLOAT32: *(float *)to = (float)x; return;
    case FX_FLOAT16: *(uint16_t *)to = fx_to_f16(fx_round_to_odd(x)); return;
    case FX_BFLOAT16: *(uint16_t *)to = fx_to_bf16(fx_round_to_odd(x)); return;
    case FX_TYPE_COUNT: break;
    }
    FX_TRAP();
}
