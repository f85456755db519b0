"""Selects and runs the case of a seed."""

import fastexp
from fuzz import attention, attention_backward, elementwise, reductions
from fuzz.generator import CaseGenerator

CASE_WEIGHTS = {
    elementwise.fuzz_ufunc: 25,
    reductions.fuzz_unweighted: 18,
    reductions.fuzz_weighted: 6,
    reductions.fuzz_invalid_reduction: 4,
    attention.fuzz_dense: 25,
    attention.fuzz_varlen: 5,
    attention.fuzz_paged: 6,
    attention.fuzz_merge: 3,
    attention.fuzz_invalid_attention: 8,
    attention_backward.fuzz_dense_backward: 15,
    attention_backward.fuzz_varlen_backward: 4,
    attention_backward.fuzz_invalid_backward: 3,
}
BACKENDS = fastexp.backends()


def run_case(seed):
    """Returns the name of the kind of case."""
    generator = CaseGenerator(seed)
    fastexp.set_backend(generator.choice(BACKENDS))
    fastexp.set_num_threads(generator.choice([1, 2, 3, 7]))
    (run_kind,) = generator.choices(list(CASE_WEIGHTS), CASE_WEIGHTS.values())
    run_kind(generator)
    return run_kind.__name__.removeprefix("fuzz_")
