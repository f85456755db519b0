"""Best polynomial and rational approximations, for derive_coefficients.py."""

from collections.abc import Callable, Sequence
from itertools import groupby

import mpmath as mp

type Function = Callable[[mp.mpf], mp.mpf]


def create_chebyshev_grid(low: mp.mpf, high: mp.mpf, points: int) -> list[mp.mpf]:
    return [
        (low + high) / 2 - (high - low) / 2 * mp.cospi(mp.mpf(2 * i + 1) / (2 * points))
        for i in range(points)
    ]


def fit_minimax(
    target: Function, weight: Function, low: mp.mpf, high: mp.mpf, terms: int
) -> list[mp.mpf]:
    """The polynomial with the least maximum weighted error, by Remez exchange on a grid."""
    points = 600
    grid = create_chebyshev_grid(low, high, points)
    targets = [target(x) for x in grid]
    weights = [abs(weight(x)) for x in grid]
    nodes = [(2 * i + 1) * points // (2 * terms + 2) for i in range(terms + 1)]
    for _ in range(20):
        system = [
            [grid[node] ** power for power in range(terms)] + [(-1) ** row / weights[node]]
            for row, node in enumerate(nodes)
        ]
        *coefficients, _ = mp.lu_solve(system, [targets[node] for node in nodes])
        errors = [
            w * (mp.polyval(coefficients[::-1], x) - y)
            for x, y, w in zip(grid, targets, weights, strict=True)
        ]
        extrema = find_alternating_extrema(errors, terms + 1)
        if extrema == nodes:
            break
        nodes = extrema
    return list(coefficients)


def find_alternating_extrema(errors: Sequence[mp.mpf], count: int) -> list[int]:
    runs = groupby(range(len(errors)), key=lambda i: errors[i] > 0)
    extrema = [max(run, key=lambda i: abs(errors[i])) for _, run in runs]
    while len(extrema) > count:
        extrema.pop(0 if abs(errors[extrema[0]]) < abs(errors[extrema[-1]]) else -1)
    return extrema


def fit_rational_minimax(
    target: Function,
    weight: Function,
    grid: Sequence[mp.mpf],
    numerator_terms: int,
    denominator_terms: int,
) -> tuple[list[mp.mpf], list[mp.mpf]]:
    """A numerator, and a denominator that starts at 1, with a near-minimax weighted error.

    Lawson's iteration: least squares, reweighted by the error at each step.
    """
    targets = [target(x) for x in grid]
    weights = [abs(weight(x)) for x in grid]
    columns = [[x**power for x in grid] for power in range(numerator_terms)] + [
        [-y * x**power for x, y in zip(grid, targets, strict=True)]
        for power in range(1, denominator_terms)
    ]
    lawson_weights = divisors = [mp.mpf(1)] * len(grid)
    for step in range(30):
        scales = [
            e * (w / d) ** 2 for e, w, d in zip(lawson_weights, weights, divisors, strict=True)
        ]
        scaled = [[s * c for s, c in zip(scales, column, strict=True)] for column in columns]
        with mp.extraprec(400):  # the normal equations are ill-conditioned
            normal = [[mp.fdot(row, column) for column in columns] for row in scaled]
            solution = list(mp.lu_solve(normal, [mp.fdot(row, targets) for row in scaled]))
        numerator, denominator = (
            solution[:numerator_terms],
            [mp.mpf(1), *solution[numerator_terms:]],
        )
        divisors = [mp.polyval(denominator[::-1], x) for x in grid]
        if step >= 3:  # the divisors have converged
            lawson_weights = [
                e * w * abs(mp.polyval(numerator[::-1], x) / d - y)
                for e, w, x, d, y in zip(
                    lawson_weights, weights, grid, divisors, targets, strict=True
                )
            ]
    return numerator, denominator
