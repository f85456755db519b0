// Checks the values and MXCSR flags that Intel documents, on the model or on AVX-512 hardware.
// Build it with -O0, so that the compiler folds and reorders nothing.
#include <immintrin.h>

#include <assert.h>
#include <math.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

#define FLOATS(x) _mm512_set1_ps(x)
#define DOUBLES(x) _mm512_set1_pd(x)
#define PAIRS(odd, even) ((__m512bh)_mm512_set1_epi32((int)((uint32_t)(odd) << 16 | (even))))

typedef uint16_t halves __attribute__((vector_size(64)));

static unsigned take_flags(void) {
    unsigned flags = _MM_GET_EXCEPTION_STATE();
    _MM_SET_EXCEPTION_STATE(0);
    return flags;
}

static void check_arithmetic(void) {
    const float x = 1 + 0x1p-20f;
    const double y = 1 + 0x1p-40;
    assert(_mm512_fmadd_ps(FLOATS(x), FLOATS(x), FLOATS(-1 - 0x1p-19f))[15] == 0x1p-40f);
    assert(_mm512_fmadd_pd(DOUBLES(y), DOUBLES(y), DOUBLES(-1 - 0x1p-39))[7] == 0x1p-80);
    take_flags();
    assert(isinf(_mm512_mul_ps(FLOATS(1e30f), FLOATS(1e30f))[15]));
    assert(take_flags() & _MM_EXCEPT_OVERFLOW);
    assert(isinf(_mm512_fmadd_ps(FLOATS(1e30f), FLOATS(1e30f), FLOATS(0))[15]));
    assert(take_flags() & _MM_EXCEPT_OVERFLOW);
    assert(_mm512_cmp_ps_mask(FLOATS(NAN), FLOATS(0), _CMP_LT_OQ) == 0);
    assert(_mm512_cmp_pd_mask(DOUBLES(NAN), DOUBLES(0), _CMP_NLT_UQ) == 0xff);
    assert(!take_flags());
    assert(_mm512_max_ps(FLOATS(NAN), FLOATS(1))[15] == 1);
    assert(isnan(_mm512_min_ps(FLOATS(1), FLOATS(NAN))[15]));
}

static float scale(float x, float power) { return _mm512_scalef_ps(FLOATS(x), FLOATS(power))[15]; }

static void check_scalef(void) {
    assert(scale(3, -1.5f) == 0.75f && scale(0x1p-149f, 276) == 0x1p127f);
    assert(scale(1.5f, -149) == 0x1p-148f && scale(1, -150) == 0 && scale(1, -1e30f) == 0);
    assert(_mm512_scalef_pd(DOUBLES(1.5), DOUBLES(-1074))[7] == 0x1p-1073);
    assert(scale(NAN, -INFINITY) == 0 && scale(NAN, INFINITY) == INFINITY);
    assert(isnan(scale(0, INFINITY)) && isnan(scale(INFINITY, -INFINITY)) && isnan(scale(1, NAN)));
    take_flags();
    assert(scale(-1, INFINITY) == -INFINITY);
    assert(_mm512_maskz_scalef_ps(0, FLOATS(1), FLOATS(128))[15] == 0);
    assert(!take_flags());
    assert(scale(1, 128) == INFINITY && take_flags() & _MM_EXCEPT_OVERFLOW);
    assert(isinf(_mm512_scalef_pd(DOUBLES(1), DOUBLES(1e9))[7]));
    assert(take_flags() & _MM_EXCEPT_OVERFLOW);
}

static float reduce(float x) {
    return _mm512_reduce_ps(FLOATS(x), _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC)[15];
}

static void check_reduce(void) {
    take_flags();
    assert(reduce(-1.25f) == 0.75f && reduce(-1e-10f) == 1 - 0x1p-24f);
    assert(reduce(-INFINITY) == 0 && isnan(reduce(NAN)));
    assert(!take_flags());
}

static float dot(float sum, __m512bh a, __m512bh b) {
    return _mm512_dpbf16_ps(FLOATS(sum), a, b)[15];
}

static uint16_t convert(float x) { return ((halves)_mm512_cvtne2ps_pbh(FLOATS(x), FLOATS(0)))[16]; }

static void check_bfloat16(void) {
    const uint16_t one = 0x3f80, minus_one = 0xbf80, tiny = 0x0d80, huge = 0x7180, subnormal = 1;
    take_flags();
    // The odd pair is added first: the other order would lose 2^-100.
    assert(dot(1, PAIRS(minus_one, tiny), PAIRS(one, one)) == 0x1p-100f);
    assert(dot(0, PAIRS(0, subnormal), PAIRS(0, huge)) == 0);
    assert(dot(0, PAIRS(0, tiny), PAIRS(0, 0x3080)) == 0);
    assert(dot(0, PAIRS(0, huge), PAIRS(0, huge)) == INFINITY);
    assert(convert(1 + 0x1p-8f) == one && convert(1 + 0x3p-8f) == one + 2);
    assert(convert(-0x1p-127f) == 0x8000 && convert(NAN) == 0x7fc0);
    assert(convert(0x1.fffffep127f) == 0x7f80);
    assert(!take_flags());
}

static void check_masked_access(void) {
    size_t page_size = sysconf(_SC_PAGESIZE);
    char *pages =
        mmap(NULL, 2 * page_size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert(pages != MAP_FAILED && !mprotect(pages + page_size, page_size, PROT_NONE));
    float *last = (float *)(pages + page_size) - 3;
    last[1] = 7;
    _mm512_mask_storeu_ps(last, 0x5, FLOATS(2));
    __m512 loaded = _mm512_maskz_loadu_ps(0x6, last);
    assert(last[0] == 2 && loaded[0] == 0 && loaded[1] == 7 && loaded[2] == 2 && loaded[3] == 0);
}

int main(void) {
    check_arithmetic();
    check_scalef();
    check_reduce();
    check_bfloat16();
    check_masked_access();
}
