"""Runs the fuzzer's first 4,000 cases."""

import pytest

from fuzz.cases import run_case

CASES_PER_TEST = 500


@pytest.mark.parametrize("first_seed", range(0, 8 * CASES_PER_TEST, CASES_PER_TEST))
def test_fuzz(first_seed):
    for seed in range(first_seed, first_seed + CASES_PER_TEST):
        try:
            run_case(seed)
        except Exception as error:
            raise AssertionError(f"python tests/run_fuzzer.py --first {seed} --cases 1") from error
