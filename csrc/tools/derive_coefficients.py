"""Print the header coefficients.h. Redirect the output there after a change."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

import mpmath as mp
from fitting import create_chebyshev_grid, fit_minimax, fit_rational_minimax

mp.mp.prec = 160
SIGNIFICAND_BITS = {32: 24, 64: 53}
LN2 = mp.log(2)


def round_to_precision(x: mp.mpf, bits: int) -> mp.mpf:
    with mp.workprec(SIGNIFICAND_BITS[bits]):
        return +mp.mpf(x)


def format_literal(x: mp.mpf, bits: int) -> str:
    digits, exponent = float(round_to_precision(x, bits)).hex().split("p")
    return f"{digits.rstrip('0').rstrip('.')}p{exponent}{'f' if bits == 32 else ''}"


def format_constant(name: str, x: mp.mpf, bits: int) -> str:
    return f"static const real {name} = {format_literal(x, bits)};"


def format_array(name: str, description: str, values: Sequence[mp.mpf], bits: int) -> str:
    entries = "".join(f"    {format_literal(x, bits)},\n" for x in values)
    return f"// {description}\nstatic const real {name}[] = {{\n{entries}}};"


def fit_exp_remainder(max_abs: mp.mpf, terms: int) -> list[mp.mpf]:
    """p such that exp(r) = 1 + r + r^2 p(r), for |r| <= max_abs."""
    return fit_minimax(
        lambda r: (mp.expm1(r) - r) / r**2, lambda r: r**2 / mp.exp(r), -max_abs, max_abs, terms
    )


def derive_exp_constants(bits: int) -> Iterator[str]:
    yield format_constant("LOG2_E", 1 / LN2, bits)
    yield format_constant("LN2_HIGH", LN2, bits)
    yield format_constant("LN2_LOW", LN2 - round_to_precision(LN2, bits), bits)
    yield format_array(
        "EXP_POLYNOMIAL",
        "exp(r) for |r| <= ln(2) / 2",
        [1, 1, *fit_exp_remainder(LN2 / 2, {32: 5, 64: 10}[bits])],
        bits,
    )
    yield format_array(
        "EXP_TABLE_POLYNOMIAL",
        "(exp(r) - 1 - r) / r^2 for |r| <= ln(2) / 32",
        fit_exp_remainder(LN2 / 32, {32: 2, 64: 5}[bits]),
        bits,
    )
    yield format_array(
        "EXP_FEXPA_POLYNOMIAL",
        "The same for half of one FEXPA step",
        fit_exp_remainder(LN2 / {32: 128, 64: 64}[bits], {32: 1, 64: 5}[bits]),
        bits,
    )
    powers = [mp.mpf(2) ** (mp.mpf(j) / 16) for j in range(16)]
    yield format_array("EXP_TABLE", "2^(j / 16)", powers, bits)
    if bits == 64:
        errors = [x / round_to_precision(x, bits) - 1 for x in powers]
        yield format_array(
            "EXP_TABLE_ERROR", "The relative rounding error of each entry", errors, bits
        )


def derive_exp2_constants(bits: int) -> Iterator[str]:
    if bits == 64:
        return
    cubic = fit_minimax(lambda r: mp.expm1(r) / r, lambda r: r / mp.exp(r), -LN2 / 2, LN2 / 2, 3)
    yield format_array("EXP_CUBIC", "exp(r) for |r| <= ln(2) / 2, within 1.1e-4", [1, *cubic], bits)
    # 1 + f + f (f - 1) (a + b f) is exact at both ends, so the result is continuous.
    a, b = fit_minimax(
        lambda f: (2**f - 1 - f) / (f * (f - 1)), lambda f: f * (f - 1) / 2**f, 0, 1, terms=2
    )
    yield format_array(
        "EXP2_CUBIC", "2^f for 0 <= f <= 1, within 1.1e-4", [1, 1 - a, a - b, b], bits
    )
    yield format_array(
        "EXP2_BITS_CUBIC",
        "(1 + 2^f - f) / 2 by the same cubic, in powers of f 2^23",
        [1, *(c / 2 ** (23 * power + 1) for power, c in enumerate([-a, a - b, b], 1))],
        bits,
    )
    quintic = fit_minimax(lambda f: (2**f - 1) / f, lambda f: f / 2**f, 0, 1, terms=5)
    yield format_array("EXP2_QUINTIC", "2^f for 0 <= f <= 1, within 1e-7", [1, *quintic], bits)
    for name, terms in (("EXP2_CENTERED_CUBIC", 3), ("EXP2_CENTERED_QUINTIC", 5)):
        fit = fit_minimax(lambda f: (2**f - 1) / f, lambda f: f / 2**f, mp.mpf(-0.5), 0.5, terms)
        yield format_array(name, "2^f for |f| <= 1/2", [1, *fit], bits)


def derive_quarter_table_constants(bits: int) -> Iterator[str]:
    if bits == 64:
        return
    yield format_array(
        "EXP_QUARTER_POLYNOMIAL",
        "(exp(r) - 1) / r for |r| <= ln(2) / 8",
        [1, *fit_exp_remainder(LN2 / 8, 3)],
        bits,
    )
    powers = [round_to_precision(mp.mpf(2) ** (mp.mpf(j) / 4), bits) for j in range(4)]
    # A float32 y in [1, 2) has the bits (126 + y) 2^23.
    entries = [hex(int((126 + y) * 2**23) - (j << 21)) for j, y in enumerate(powers)]
    yield "// The bits of 2^(j / 4), minus the j << 21 that is added with the exponent"
    yield f"static const real_bits EXP_QUARTER_TABLE[] = {{{', '.join(entries)}}};"


def derive_tanh_constants(bits: int) -> Iterator[str]:
    def remainder(square: mp.mpf) -> mp.mpf:
        r = mp.sqrt(square)
        return (mp.tanh(r) - r) / r**3

    yield format_array(
        "TANH_POLYNOMIAL",
        "(tanh(r) - r) / r^3 in powers of r^2, for |r| <= ln(2) / 4",
        fit_minimax(remainder, lambda square: square, 0, (LN2 / 4) ** 2, {32: 2, 64: 6}[bits]),
        bits,
    )


def derive_gelu_constants(bits: int) -> Iterator[str]:
    slope = mp.sqrt(8 / mp.pi)
    yield format_constant("GELU_TANH_LINEAR", slope, bits)
    yield format_constant("GELU_TANH_CUBIC", slope * mp.mpf("0.044715"), bits)

    max_abs, max_error_ratio, terms = {32: (13.2, 1000, 4), 64: (38.6, 4000, 11)}[bits]

    def weight(y: mp.mpf) -> mp.mpf:
        """Below -1 the tight bound is on gelu(-y), which depends less and less on Phi(y)."""
        return y * mp.mpf(min(1, max(mp.ncdf(y) / mp.ncdf(-y) * 5, 1 / max_error_ratio)))

    grid = [4 * t / (t - 1) for t in create_chebyshev_grid(0, max_abs / (max_abs + 4), 200)]
    numerator, denominator = fit_rational_minimax(
        lambda y: mp.log(2 * mp.ncdf(y)) / y, weight, grid, terms + 1, terms
    )
    # Taking the first terms out of the quotient shrinks its rounding errors near 0.
    series = [-LN2]
    for _ in range(2):
        series.append(numerator[0])
        numerator = [
            a - numerator[0] * b for a, b in zip_longest(numerator, denominator, fillvalue=0)
        ][1:]
    yield format_array(
        "LOG_PHI_SERIES",
        "log(Phi(y)) = series + y^3 numerator / denominator, for y <= 0",
        series,
        bits,
    )
    yield format_array("LOG_PHI_NUMERATOR", "The numerator", numerator, bits)
    yield format_array("LOG_PHI_DENOMINATOR", "The denominator", denominator, bits)


def derive_log_constants(bits: int) -> Iterator[str]:
    def remainder(square: mp.mpf) -> mp.mpf:
        z = mp.sqrt(square)
        return 2 * (mp.atanh(z) - z) / z**3

    max_abs = (mp.sqrt(2) - 1) / (mp.sqrt(2) + 1)
    yield format_array(
        "ATANH_SERIES",
        "2 (atanh(z) - z) / z^3 in powers of z^2, for |z| <= 3 - sqrt(8)",
        fit_minimax(remainder, lambda square: square, 0, max_abs**2, {32: 3, 64: 7}[bits]),
        bits,
    )


def derive_softmax_term_constants(bits: int) -> Iterator[str]:
    for fraction_bits, terms in {32: {0: 5, 3: 3, 6: 2}, 64: {0: 11, 6: 5}}[bits].items():
        steps = 2**fraction_bits
        max_abs = LN2 / (2 * steps)
        slope = fit_minimax(
            lambda r: mp.expm1(r) / r, lambda r: r / mp.exp(r), -max_abs, max_abs, terms
        )
        description = f"(exp(r) - 1) / r for |r| <= ln(2) / {2 * steps}"
        yield format_array(f"TERM_POLYNOMIAL_{fraction_bits}", description, slope, bits)
    if bits == 32:
        mantissas = [int(mp.nint((2 ** (mp.mpf(j) / 8) - 1) * 2**23)) for j in range(8)]
        entries = "".join(f"    {m ^ j << 20:#08x},\n" for j, m in enumerate(mantissas))
        yield "// The mantissa of 2^(j / 8), xor j << 20"
        yield f"static const real_bits TERM_TABLE_BITS[] = {{\n{entries}}};"


DERIVATIONS = [
    derive_exp_constants,
    derive_exp2_constants,
    derive_quarter_table_constants,
    derive_tanh_constants,
    derive_gelu_constants,
    derive_log_constants,
    derive_softmax_term_constants,
]


def main() -> None:
    print("// Written by derive_coefficients.py. Polynomials run from the constant term up.")
    print('#pragma once\n\n#include "simd/vec.h"\n\n// clang-format off')
    for bits, directive in ((32, "#if FX_BITS == 32"), (64, "#else")):
        print(directive)
        for derive in DERIVATIONS:
            for definition in derive(bits):
                print(definition)
    print("#endif")


if __name__ == "__main__":
    main()
