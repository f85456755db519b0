// Microbenchmarks of peak multiply-add throughput and memory read bandwidth.
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__)
#include <immintrin.h>
#define OPTIMIZATION_BARRIER(vector) __asm__ volatile("" : "+v"(vector))
#else
#include <arm_neon.h>
#define OPTIMIZATION_BARRIER(vector) __asm__ volatile("" : "+w"(vector))
#endif

#define UNROLLED _Pragma("GCC unroll 32")

// Defines name(steps), which updates enough independent accumulators to hide the instruction's
// latency, and returns its operation count. OPTIMIZATION_BARRIER stops the compiler from merging or
// hoisting multiplies.
#define PEAK_LOOP(name, sum_type, operand_type, chains, operations, step)                          \
    static double name(long steps) {                                                               \
        operand_type a;                                                                            \
        sum_type sums[chains];                                                                     \
        memset(&a, 0x3b, sizeof a); /* a normal number in every format */                          \
        memset(sums, 0, sizeof sums);                                                              \
        for (long i = 0; i < steps; i++) {                                                         \
            UNROLLED for (int chain = 0; chain < chains; chain++) {                                \
                sum_type sum = sums[chain];                                                        \
                OPTIMIZATION_BARRIER(a);                                                           \
                sum = step;                                                                        \
                OPTIMIZATION_BARRIER(sum);                                                         \
                sums[chain] = sum;                                                                 \
            }                                                                                      \
        }                                                                                          \
        return (double)steps * chains * operations;                                                \
    }

#if defined(__AVX2__) && defined(__FMA__)
PEAK_LOOP(avx2_fma, __m256, __m256, 12, 16, _mm256_fmadd_ps(a, a, sum))
PEAK_LOOP(avx2_int16, __m256i, __m256i, 12, 32, _mm256_add_epi32(sum, _mm256_madd_epi16(a, a)))
#endif
#ifdef __AVX512F__
PEAK_LOOP(avx512_fma, __m512, __m512, 24, 32, _mm512_fmadd_ps(a, a, sum))
#endif
#ifdef __AVX512BF16__
PEAK_LOOP(avx512_bf16, __m512, __m512bh, 24, 64, _mm512_dpbf16_ps(sum, a, a))
#endif
#ifdef __AVX512VNNI__
PEAK_LOOP(avx512_int16, __m512i, __m512i, 24, 64, _mm512_dpwssd_epi32(sum, a, a))
#endif
#ifdef __ARM_NEON
PEAK_LOOP(neon_fma, float32x4_t, float32x4_t, 24, 8, vfmaq_f32(sum, a, a))
#endif
#ifdef __ARM_FEATURE_BF16_VECTOR_ARITHMETIC
PEAK_LOOP(neon_bf16, float32x4_t, bfloat16x8_t, 24, 32, vbfmmlaq_f32(sum, a, a))
#endif

struct peak {
    const char *name;
    double (*run)(long steps);
};

// The loops that this CPU supports, terminated by a null name.
const struct peak *get_peaks(void) {
    static const struct peak table[] = {
#if defined(__AVX2__) && defined(__FMA__)
        {"avx2 fma", avx2_fma},
        {"avx2 int16", avx2_int16},
#endif
#ifdef __AVX512F__
        {"avx512 fma", avx512_fma},
#endif
#ifdef __AVX512BF16__
        {"avx512 bf16", avx512_bf16},
#endif
#ifdef __AVX512VNNI__
        {"avx512 int16", avx512_int16},
#endif
#ifdef __ARM_NEON
        {"neon fma", neon_fma},
#endif
#ifdef __ARM_FEATURE_BF16_VECTOR_ARITHMETIC
        {"neon bf16", neon_bf16},
#endif
        {NULL, NULL},
    };
    return table;
}

// Reads `streams` equal parts of `data` in lockstep: one core often needs several to reach its
// peak. One word fetches its whole cache line.
uint64_t read_memory(const void *data, size_t bytes, size_t streams) {
    const uint64_t (*lines)[8] = data;
    size_t length = bytes / sizeof *lines / streams;
    uint64_t sum = 0;
    for (size_t i = 0; i < length; i++)
        for (size_t stream = 0; stream < streams; stream++) sum ^= lines[stream * length + i][0];
    return sum;
}
