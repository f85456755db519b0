// Models of AVX-512 instructions, in AVX2 and scalar C.
#include <immintrin.h>

#include <math.h>
#include <string.h>

#define AS_VECTOR(member, x) ((model_vector){.member = (x)})
#define FOR_HALVES for (int half = 0; half < 2; half++)
// The compiler does not order arithmetic against MXCSR writes, but does order it against this.
#define BARRIER(x) __asm__ volatile("" : "+m"(x))

__m512 model_fmadd_ps(__m512 a, __m512 b, __m512 c) {
    model_vector result;
    FOR_HALVES result.ps_half[half] =
        _mm256_fmadd_ps(AS_VECTOR(ps, a).ps_half[half], AS_VECTOR(ps, b).ps_half[half],
                        AS_VECTOR(ps, c).ps_half[half]);
    return result.ps;
}

__m512d model_fmadd_pd(__m512d a, __m512d b, __m512d c) {
    model_vector result;
    FOR_HALVES result.pd_half[half] =
        _mm256_fmadd_pd(AS_VECTOR(pd, a).pd_half[half], AS_VECTOR(pd, b).pd_half[half],
                        AS_VECTOR(pd, c).pd_half[half]);
    return result.pd;
}

__m512i model_dpwssd_epi32(__m512i sum, __m512i a, __m512i b) {
    model_vector result = {.si = sum};
    FOR_HALVES {
        __m256i products =
            _mm256_madd_epi16(AS_VECTOR(si, a).si_half[half], AS_VECTOR(si, b).si_half[half]);
        result.si_half[half] = _mm256_add_epi32(result.si_half[half], products);
    }
    return result.si;
}

__m512 model_cvtepi32_ps(__m512i x) {
    model_vector result;
    FOR_HALVES result.ps_half[half] = _mm256_cvtepi32_ps(AS_VECTOR(si, x).si_half[half]);
    return result.ps;
}

__m512 model_cvtph_ps(__m256i x) {
    __m128i low = _mm256_castsi256_si128(x), high = _mm256_extracti128_si256(x, 1);
    return (model_vector){.ps_half = {_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)}}.ps;
}

static int select_index(int control, int position) { return control >> 2 * (position % 4) & 3; }

__m512 model_shuffle_ps(__m512 a, __m512 b, int control) {
    model_vector result, sources[] = {{.ps = a}, {.ps = b}};
    for (int i = 0; i < 16; i++)
        result.u32[i] = sources[i / 2 % 2].u32[i / 4 * 4 + select_index(control, i)];
    return result.ps;
}

__m512 model_permute_ps(__m512 x, int control) { return model_shuffle_ps(x, x, control); }

__m512 model_shuffle_f32x4(__m512 a, __m512 b, int control) {
    model_vector result, sources[] = {{.ps = a}, {.ps = b}};
    for (int i = 0; i < 4; i++)
        result.ps_quarter[i] = sources[i / 2].ps_quarter[select_index(control, i)];
    return result.ps;
}

static void copy_masked(void *to, const void *from, unsigned mask, int lane_size) {
    for (int offset = 0; mask; mask >>= 1, offset += lane_size)
        if (mask & 1) memcpy((char *)to + offset, (const char *)from + offset, lane_size);
}

model_vector model_load_masked(__mmask16 mask, const void *from, int lane_size) {
    model_vector result = {0};
    copy_masked(&result, from, mask, lane_size);
    return result;
}

void model_store_masked(void *to, __mmask16 mask, model_vector x, int lane_size) {
    copy_masked(to, &x, mask, lane_size);
}

void model_stream_ps(void *to, __m512 x) {
    if ((uintptr_t)to % sizeof x) __builtin_trap();
    memcpy(to, &x, sizeof x);
}

// x * 2^floor(power). It is exact for a float32 x whose result is in range, so narrowing is the
// only rounding. A signalling NaN is treated as a quiet one.
static double scale_lane(double x, double power) {
    if (isnan(power)) return x + power;
    if (isinf(power)) return (isnan(x) ? 1 : x) * (power > 0 ? INFINITY : 0);
    const int limit = 4096; // overflows or underflows every finite x but 0
    return scalbn(x, power > limit ? limit : power < -limit ? -limit : (int)floor(power));
}

__m512 model_maskz_scalef_ps(__mmask16 mask, __m512 x, __m512 power) {
    model_vector result = {0};
    for (int i = 0; i < 16; i++)
        if (mask >> i & 1) result.f32[i] = (float)scale_lane(x[i], power[i]);
    return result.ps;
}

__m512d model_maskz_scalef_pd(__mmask8 mask, __m512d x, __m512d power) {
    model_vector result = {0};
    for (int i = 0; i < 8; i++)
        if (mask >> i & 1) result.f64[i] = scale_lane(x[i], power[i]);
    return result.pd;
}

// Sets the rounding mode that vreduce's `control` names, and returns the previous MXCSR.
static unsigned enter_reduce_mode(int control) {
    // Fraction bits, MXCSR's own mode and the precision exception are not modelled.
    if ((control & ~3) != _MM_FROUND_NO_EXC) __builtin_trap();
    unsigned saved = _mm_getcsr();
    _mm_setcsr((saved & ~_MM_ROUND_MASK) | (control & 3) << 13);
    return saved;
}

// x - round(x). The subtraction rounds in that mode too, so x - floor(x) is always below 1.
#define DEFINE_REDUCE(vector, type)                                                                \
    vector model_reduce_##type(vector x, int control) {                                            \
        model_vector result = {.type = x};                                                         \
        unsigned saved = enter_reduce_mode(control);                                               \
        BARRIER(result);                                                                           \
        FOR_HALVES {                                                                               \
            __auto_type value = result.type##_half[half];                                          \
            __auto_type magnitude = _mm256_andnot_##type(_mm256_set1_##type(-0.0), value);         \
            __auto_type infinite =                                                                 \
                _mm256_cmp_##type(magnitude, _mm256_set1_##type(INFINITY), _CMP_EQ_OQ);            \
            result.type##_half[half] = _mm256_andnot_##type(                                       \
                infinite, value - _mm256_round_##type(value, _MM_FROUND_CUR_DIRECTION));           \
        }                                                                                          \
        BARRIER(result);                                                                           \
        _mm_setcsr(saved);                                                                         \
        return result.type;                                                                        \
    }
DEFINE_REDUCE(__m512, ps)
DEFINE_REDUCE(__m512d, pd)

// Two FMAs, the odd elements first. They round to nearest and flush subnormal inputs and results,
// and MXCSR is neither read nor updated.
__m512 model_dpbf16_ps(__m512 sum, __m512i a, __m512i b) {
    typedef uint32_t pairs __attribute__((vector_size(32)));
    model_vector result = {.ps = sum};
    unsigned saved = _mm_getcsr();
    _mm_setcsr((saved & _MM_EXCEPT_MASK) | _MM_MASK_MASK | _MM_FLUSH_ZERO_ON |
               _MM_DENORMALS_ZERO_ON);
    BARRIER(result);
    FOR_HALVES {
        pairs x = (pairs)AS_VECTOR(si, a).si_half[half], y = (pairs)AS_VECTOR(si, b).si_half[half];
        __m256 odd = _mm256_fmadd_ps((__m256)(x & 0xffff0000), (__m256)(y & 0xffff0000),
                                     result.ps_half[half]);
        result.ps_half[half] = _mm256_fmadd_ps((__m256)(x << 16), (__m256)(y << 16), odd);
    }
    BARRIER(result);
    _mm_setcsr(saved);
    return result.ps;
}

static uint16_t convert_to_bf16(uint32_t bits) {
    uint32_t magnitude = bits & 0x7fffffff;
    if (magnitude < 0x00800000) return bits >> 16 & 0x8000; // a subnormal becomes 0
    if (magnitude > 0x7f800000) return bits >> 16 | 0x0040; // a NaN becomes quiet
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

__m512i model_cvtne2ps_pbh(__m512 high, __m512 low) {
    model_vector result, sources[] = {{.ps = low}, {.ps = high}};
    for (int i = 0; i < 32; i++) result.u16[i] = convert_to_bf16(sources[i / 16].u32[i % 16]);
    return result.si;
}
