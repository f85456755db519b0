// Detects CPU features. Built with baseline flags.
#include "cpu.h"

#include "base/compiler.h"

const char *fx_get_feature_name(int bit) {
    static const char *const names[] = {"avx2",        "avx512",    "avx512_vnni",
                                        "avx512_bf16", "fast_bf16", "neon",
                                        "neon_bf16",   "sve",       "sve_bf16"};
    return bit < FX_LENGTH(names) ? names[bit] : NULL;
}

static bool has_all(uint64_t bits, uint64_t required) { return (bits & required) == required; }

uint32_t fx_decode_x86_features(uint32_t leaf1_ecx, uint32_t leaf7_ebx, uint32_t leaf7_ecx,
                                uint32_t leaf7_1_eax, uint64_t xcr0) {
    const uint32_t fma_avx_f16c = 1u << 12 | 1u << 28 | 1u << 29, avx2 = 1u << 5;
    const uint32_t f_dq_bw_vl = 1u << 16 | 1u << 17 | 1u << 30 | 1u << 31;
    const uint32_t vnni = 1u << 11, bf16 = 1u << 5, ymm_state = 0x06, zmm_state = 0xe0;

    if (!has_all(leaf1_ecx, fma_avx_f16c) || !(leaf7_ebx & avx2) || !has_all(xcr0, ymm_state))
        return 0;
    if (!has_all(leaf7_ebx, f_dq_bw_vl) || !has_all(xcr0, zmm_state)) return FX_CPU_AVX2;
    return FX_CPU_AVX2 | FX_CPU_AVX512 | (leaf7_ecx & vnni ? FX_CPU_AVX512_VNNI : 0) |
           (leaf7_1_eax & bf16 ? FX_CPU_AVX512_BF16 : 0);
}

#if defined(__x86_64__)
#include <cpuid.h>

typedef struct {
    uint32_t eax, ebx, ecx, edx;
} cpuid_result;

static cpuid_result cpuid(uint32_t leaf, uint32_t subleaf) {
    cpuid_result result = {0};
    __get_cpuid_count(leaf, subleaf, &result.eax, &result.ebx, &result.ecx, &result.edx);
    return result;
}

uint32_t fx_detect_cpu_features(void) {
    cpuid_result basic = cpuid(1, 0), extended = cpuid(7, 0);
    uint32_t xcr0 = 0, unused;
    if (basic.ecx & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(xcr0), "=d"(unused) : "c"(0));
    uint32_t features = fx_decode_x86_features(basic.ecx, extended.ebx, extended.ecx,
                                               extended.eax ? cpuid(7, 1).eax : 0, xcr0);
#ifdef FX_EMULATED
    // The emulated build implements these with AVX2.
    if (features & FX_CPU_AVX2)
        return FX_CPU_AVX2 | FX_CPU_AVX512 | FX_CPU_AVX512_VNNI | FX_CPU_AVX512_BF16 |
               FX_CPU_FAST_BF16;
#endif
    // vdpbf16ps has twice FMA's rate on AMD, and half of it on Intel.
    bool is_amd = cpuid(0, 0).ebx == signature_AMD_ebx;
    return features | (is_amd && features & FX_CPU_AVX512_BF16 ? FX_CPU_FAST_BF16 : 0);
}
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>

// Apple's cores have no SVE, and their bf16 products are no faster than FMA.
uint32_t fx_detect_cpu_features(void) {
    int has_bf16 = 0;
    size_t size = sizeof has_bf16;
    sysctlbyname("hw.optional.arm.FEAT_BF16", &has_bf16, &size, NULL, 0);
    return FX_CPU_NEON | (has_bf16 ? FX_CPU_NEON_BF16 : 0);
}
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

static bool is_apple(void) {
    uint64_t midr;
    __asm__ volatile("mrs %0, midr_el1" : "=r"(midr));
    return (midr >> 24 & 0xff) == 'a';
}

uint32_t fx_detect_cpu_features(void) {
    // The kernel's HWCAP bits, which older C libraries don't name.
    const uint64_t can_read_midr = 1 << 11, sve = 1 << 22, sve_bf16 = 1 << 12, bf16 = 1 << 14;
    uint64_t hwcap = getauxval(AT_HWCAP), hwcap2 = getauxval(AT_HWCAP2);
    uint32_t features = FX_CPU_NEON;
    if (hwcap & sve) features |= FX_CPU_SVE | (hwcap2 & sve_bf16 ? FX_CPU_SVE_BF16 : 0);
    if (!(hwcap2 & bf16)) return features;
    return features | FX_CPU_NEON_BF16 |
           (hwcap & can_read_midr && is_apple() ? 0 : FX_CPU_FAST_BF16);
}
#elif defined(__aarch64__)
uint32_t fx_detect_cpu_features(void) { return FX_CPU_NEON; }
#else
uint32_t fx_detect_cpu_features(void) { return 0; }
#endif
