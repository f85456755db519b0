// Written by derive_coefficients.py. Polynomials run from the constant term up.
#pragma once

#include "simd/vec.h"

// clang-format off
#if FX_BITS == 32
static const real LOG2_E = 0x1.715476p+0f;
static const real LN2_HIGH = 0x1.62e43p-1f;
static const real LN2_LOW = -0x1.05c61p-29f;
// exp(r) for |r| <= ln(2) / 2
static const real EXP_POLYNOMIAL[] = {
    0x1p+0f,
    0x1p+0f,
    0x1.fffffcp-2f,
    0x1.555492p-3f,
    0x1.5558f2p-5f,
    0x1.1239d2p-7f,
    0x1.6a244cp-10f,
};
// (exp(r) - 1 - r) / r^2 for |r| <= ln(2) / 32
static const real EXP_TABLE_POLYNOMIAL[] = {
    0x1.00021ep-1f,
    0x1.55559ap-3f,
};
// The same for half of one FEXPA step
static const real EXP_FEXPA_POLYNOMIAL[] = {
    0x1.ffff0ap-2f,
};
// 2^(j / 16)
static const real EXP_TABLE[] = {
    0x1p+0f,
    0x1.0b5586p+0f,
    0x1.172b84p+0f,
    0x1.2387a6p+0f,
    0x1.306fep+0f,
    0x1.3dea64p+0f,
    0x1.4bfdaep+0f,
    0x1.5ab07ep+0f,
    0x1.6a09e6p+0f,
    0x1.7a1148p+0f,
    0x1.8ace54p+0f,
    0x1.9c4918p+0f,
    0x1.ae89fap+0f,
    0x1.c199bep+0f,
    0x1.d5818ep+0f,
    0x1.ea4afap+0f,
};
// exp(r) for |r| <= ln(2) / 2, within 1.1e-4
static const real EXP_CUBIC[] = {
    0x1p+0f,
    0x1.000cd6p+0f,
    0x1.021d6p-1f,
    0x1.5249cap-3f,
};
// 2^f for 0 <= f <= 1, within 1.1e-4
static const real EXP2_CUBIC[] = {
    0x1p+0f,
    0x1.640ea8p-1f,
    0x1.cf7a66p-3f,
    0x1.4095ecp-4f,
};
// (1 + 2^f - f) / 2 by the same cubic, in powers of f 2^23
static const real EXP2_BITS_CUBIC[] = {
    0x1p+0f,
    -0x1.37e2aep-26f,
    0x1.cf7a66p-50f,
    0x1.4095ecp-74f,
};
// 2^f for 0 <= f <= 1, within 1e-7
static const real EXP2_QUINTIC[] = {
    0x1p+0f,
    0x1.62e4bap-1f,
    0x1.ebdb56p-3f,
    0x1.c91ce6p-5f,
    0x1.277858p-7f,
    0x1.e974eep-10f,
};
// 2^f for |f| <= 1/2
static const real EXP2_CENTERED_CUBIC[] = {
    0x1p+0f,
    0x1.62f5fap-1f,
    0x1.f00c4cp-3f,
    0x1.c2a22p-5f,
};
// 2^f for |f| <= 1/2
static const real EXP2_CENTERED_QUINTIC[] = {
    0x1p+0f,
    0x1.62e42ap-1f,
    0x1.ebf9bcp-3f,
    0x1.c6b752p-5f,
    0x1.3cea86p-7f,
    0x1.5bba1cp-10f,
};
// (exp(r) - 1) / r for |r| <= ln(2) / 8
static const real EXP_QUARTER_POLYNOMIAL[] = {
    0x1p+0f,
    0x1.000006p-1f,
    0x1.5571d6p-3f,
    0x1.55211cp-5f,
};
// The bits of 2^(j / 4), minus the j << 21 that is added with the exponent
static const real_bits EXP_QUARTER_TABLE[] = {0x3f800000, 0x3f7837f0, 0x3f7504f3, 0x3f7744fd};
// (tanh(r) - r) / r^3 in powers of r^2, for |r| <= ln(2) / 4
static const real TANH_POLYNOMIAL[] = {
    -0x1.554ff2p-2f,
    0x1.0c828ep-3f,
};
static const real GELU_TANH_LINEAR = 0x1.988454p+0f;
static const real GELU_TANH_CUBIC = 0x1.2444f2p-4f;
// log(Phi(y)) = series + y^3 numerator / denominator, for y <= 0
static const real LOG_PHI_SERIES[] = {
    -0x1.62e43p-1f,
    0x1.988448p-1f,
    -0x1.45f40ap-2f,
};
// The numerator
static const real LOG_PHI_NUMERATOR[] = {
    0x1.298ac4p-5f,
    -0x1.f3b4d2p-7f,
    0x1.2a196p-9f,
};
// The denominator
static const real LOG_PHI_DENOMINATOR[] = {
    0x1p+0f,
    -0x1.1a008p-1f,
    0x1.17963ap-3f,
    -0x1.9b0c86p-7f,
};
// 2 (atanh(z) - z) / z^3 in powers of z^2, for |z| <= 3 - sqrt(8)
static const real ATANH_SERIES[] = {
    0x1.55557ap-1f,
    0x1.995ebap-2f,
    0x1.31e2f2p-2f,
};
// (exp(r) - 1) / r for |r| <= ln(2) / 2
static const real TERM_POLYNOMIAL_0[] = {
    0x1.fffff6p-1f,
    0x1.fffdc6p-2f,
    0x1.555a6ap-3f,
    0x1.573a52p-5f,
    0x1.0fa83ap-7f,
};
// (exp(r) - 1) / r for |r| <= ln(2) / 16
static const real TERM_POLYNOMIAL_3[] = {
    0x1p+0f,
    0x1.00087ep-1f,
    0x1.5548ecp-3f,
};
// (exp(r) - 1) / r for |r| <= ln(2) / 128
static const real TERM_POLYNOMIAL_6[] = {
    0x1.00003ep+0f,
    0x1p-1f,
};
// The mantissa of 2^(j / 8), xor j << 20
static const real_bits TERM_TABLE_BITS[] = {
    0x000000,
    0x1b95c2,
    0x3837f0,
    0x15fed7,
    0x7504f3,
    0x15672a,
    0x3744fd,
    0x1ac0c7,
};
#else
static const real LOG2_E = 0x1.71547652b82fep+0;
static const real LN2_HIGH = 0x1.62e42fefa39efp-1;
static const real LN2_LOW = 0x1.abc9e3b39803fp-56;
// exp(r) for |r| <= ln(2) / 2
static const real EXP_POLYNOMIAL[] = {
    0x1p+0,
    0x1p+0,
    0x1.000000000000ap-1,
    0x1.55555555554fap-3,
    0x1.555555555088cp-5,
    0x1.1111111127bap-7,
    0x1.6c16c184267f9p-10,
    0x1.a01a012a690f3p-13,
    0x1.a0199a16b03dap-16,
    0x1.71df253a53803p-19,
    0x1.28ad68cd223c7p-22,
    0x1.ad7f7bbc80403p-26,
};
// (exp(r) - 1 - r) / r^2 for |r| <= ln(2) / 32
static const real EXP_TABLE_POLYNOMIAL[] = {
    0x1.fffffffffffb9p-2,
    0x1.555555548f8a3p-3,
    0x1.55555558fc345p-5,
    0x1.11123aadaa69ep-7,
    0x1.6c14c749e32e1p-10,
};
// The same for half of one FEXPA step
static const real EXP_FEXPA_POLYNOMIAL[] = {
    0x1.fffffffffffffp-2,
    0x1.5555555548f89p-3,
    0x1.555555558fbc9p-5,
    0x1.11115b786507p-7,
    0x1.6c16430274f83p-10,
};
// 2^(j / 16)
static const real EXP_TABLE[] = {
    0x1p+0,
    0x1.0b5586cf9890fp+0,
    0x1.172b83c7d517bp+0,
    0x1.2387a6e756238p+0,
    0x1.306fe0a31b715p+0,
    0x1.3dea64c123422p+0,
    0x1.4bfdad5362a27p+0,
    0x1.5ab07dd485429p+0,
    0x1.6a09e667f3bcdp+0,
    0x1.7a11473eb0187p+0,
    0x1.8ace5422aa0dbp+0,
    0x1.9c49182a3f09p+0,
    0x1.ae89f995ad3adp+0,
    0x1.c199bdd85529cp+0,
    0x1.d5818dcfba487p+0,
    0x1.ea4afa2a490dap+0,
};
// The relative rounding error of each entry
static const real EXP_TABLE_ERROR[] = {
    0x0p+0,
    0x1.79aa65d837b6dp-54,
    -0x1.01b15eaa59348p-55,
    0x1.68efde3a8a894p-54,
    0x1.34d754db0abb6p-55,
    0x1.59f48a72a4c6dp-55,
    0x1.690cebb7aafbp-56,
    0x1.063e1e21c5409p-54,
    -0x1.3b3efbf5e2228p-54,
    -0x1.b32dcb94da51dp-56,
    0x1.db72fc1f0eab4p-55,
    0x1.1affc2b91ce27p-56,
    0x1.c1a7792cb3387p-55,
    0x1.36eae30af0cb3p-56,
    0x1.4a385a63d07a7p-56,
    -0x1.ff7128fd391fp-55,
};
// (tanh(r) - r) / r^3 in powers of r^2, for |r| <= ln(2) / 4
static const real TANH_POLYNOMIAL[] = {
    -0x1.55555555554bdp-2,
    0x1.11111110e0e65p-3,
    -0x1.ba1ba117814d3p-5,
    0x1.664eca3bfa5d1p-6,
    -0x1.223c8c5e4cc88p-7,
    0x1.c3883c444bf7p-9,
};
static const real GELU_TANH_LINEAR = 0x1.9884533d43651p+0;
static const real GELU_TANH_CUBIC = 0x1.2444f2a4d8b4bp-4;
// log(Phi(y)) = series + y^3 numerator / denominator, for y <= 0
static const real LOG_PHI_SERIES[] = {
    -0x1.62e42fefa39efp-1,
    0x1.9884533d43631p-1,
    -0x1.45f306dc9d38p-2,
};
// The numerator
static const real LOG_PHI_NUMERATOR[] = {
    0x1.29a947f973923p-5,
    -0x1.70ca7b543a5aep-5,
    0x1.a65a87d4548e1p-6,
    -0x1.1c0b6385d4141p-7,
    0x1.dc4525feb4be4p-10,
    -0x1.e9c85c45894eep-13,
    0x1.1ccb84ad48fa8p-16,
    -0x1.488bc79f4f2ebp-21,
    0x1.3844356ab9819p-27,
    -0x1.55301b90a1e5fp-35,
};
// The denominator
static const real LOG_PHI_DENOMINATOR[] = {
    0x1p+0,
    -0x1.5eddc47f8cdaep+0,
    0x1.c81db0b4f274p-1,
    -0x1.67ccf4ed4a6a5p-2,
    0x1.730db483c5e3bp-4,
    -0x1.f9ae3bd4ed452p-7,
    0x1.b8438aa7fdcdap-10,
    -0x1.c401ffe28031cp-14,
    0x1.e110bfb0e8edap-19,
    -0x1.b5b345c4bc899p-25,
    0x1.d5780b02751e8p-33,
};
// 2 (atanh(z) - z) / z^3 in powers of z^2, for |z| <= 3 - sqrt(8)
static const real ATANH_SERIES[] = {
    0x1.5555555555592p-1,
    0x1.999999997fdb8p-2,
    0x1.24924941f1185p-2,
    0x1.c71c52096a807p-3,
    0x1.74663ee5496cdp-3,
    0x1.39a1bb0eac9d5p-3,
    0x1.2f055febd0227p-3,
};
// (exp(r) - 1) / r for |r| <= ln(2) / 2
static const real TERM_POLYNOMIAL_0[] = {
    0x1p+0,
    0x1.000000000000bp-1,
    0x1.55555555554b3p-3,
    0x1.555555555018cp-5,
    0x1.111111112f828p-7,
    0x1.6c16c1855c701p-10,
    0x1.a01a0111d2718p-13,
    0x1.a0199757bb4f2p-16,
    0x1.71df48b9f0628p-19,
    0x1.28af9b4392962p-22,
    0x1.ad5993208755ep-26,
};
// (exp(r) - 1) / r for |r| <= ln(2) / 128
static const real TERM_POLYNOMIAL_6[] = {
    0x1p+0,
    0x1.fffffffffdbccp-2,
    0x1.555555555a78bp-3,
    0x1.555573c6ee807p-5,
    0x1.1110fa2ef5c92p-7,
};
#endif
