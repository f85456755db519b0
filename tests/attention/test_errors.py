"""An invalid argument raises an error that names it and the cause, and `out` is not written."""

import numpy as np
import pytest

import fastexp
from support.arrays import broadcast_ones


def create_zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


DENSE = {
    "q": create_zeros(2, 4, 3, 8),
    "k": create_zeros(2, 2, 5, 8),
    "v": create_zeros(2, 2, 5, 6),
}
PACKED = {"q": create_zeros(6, 4, 8), "k": create_zeros(9, 2, 8), "v": create_zeros(9, 2, 6)}
PACKED |= {"cu_seqlens_q": [0, 2, 6], "cu_seqlens_k": [0, 4, 9]}
PAGED = {"q": DENSE["q"], "k_pages": create_zeros(3, 2, 4, 8), "v_pages": create_zeros(3, 2, 4, 6)}
PAGED |= {"block_table": [[0, 1], [2, 0]], "kv_lengths": [8, 4]}
FORMS = {
    "dense": (fastexp.attention, DENSE),
    "packed": (fastexp.attention_varlen, PACKED),
    "paged": (fastexp.attention_paged, PAGED),
}

SHARED_ERRORS = [
    ({"q": create_zeros(3, dtype=complex)}, TypeError, "q must be real.*complex"),
    ({"q": None}, TypeError, "q must be real.*object"),
    ({"q": "text"}, TypeError, "q must be real"),
    ({"q": np.array(["a"], np.dtypes.StringDType())}, TypeError, "q must be real"),
    ({"q": [[1], [1, 2]]}, ValueError, "q is not an array"),
    ({"q": create_zeros(8)}, ValueError, r"q has shape \(8,\), but needs"),
    ({"q": np.ma.masked_all((2, 4, 3, 8))}, TypeError, "q is a masked array.*mask argument"),
    ({"q": [np.ma.masked_all((4, 3, 8))] * 2}, TypeError, "q is a masked array"),
    ({"kv_lengths": np.ma.array([1, 1], mask=[0, 1])}, TypeError, "kv_lengths is a masked"),
    ({"scale": np.nan}, ValueError, "scale must be finite"),
    ({"scale": 10**400}, ValueError, "scale must be finite"),
    ({"scale": "1"}, TypeError, "scale must be real"),
    ({"scale": 1j}, TypeError, "scale must be real"),
    ({"scale": [1, 2]}, TypeError, "scale must be one number"),
    ({"softcap": 0}, ValueError, "softcap must be positive"),
    ({"softcap": np.inf}, ValueError, "softcap must be finite"),
    ({"window": 3}, TypeError, r"window must be \(left, right\)"),
    ({"window": (1, 2, 3)}, TypeError, r"window must be \(left, right\)"),
    ({"window": (1.5, 0)}, TypeError, "window must be.*integer"),
    ({"window": (-1, 0)}, ValueError, "window.*negative"),
    ({"causal": "no"}, TypeError, "causal must be True or False"),
    ({"return_lse": [1]}, TypeError, "return_lse must be True or False"),
    ({"precision": "high"}, ValueError, 'precision must be "full" or "fast"'),
    ({"q_offset": "start"}, ValueError, 'q_offset must be integers or "end"'),
    ({"q_offset": 0.5}, TypeError, "q_offset must hold integers"),
    ({"q_offset": 2**64}, TypeError, "q_offset must hold integers of at most 64 bits"),
    ({"q_offset": [0, 2**63 - 1]}, ValueError, r"q_offset\[1\] is 9223372036854775807, outside"),
    ({"q_offset": [0, 0, 0]}, ValueError, r"q_offset has shape \(3,\).*batch"),
    ({"kv_lengths": [1, -1]}, ValueError, r"kv_lengths\[1\] is -1, outside 0 to"),
    ({"kv_lengths": [9, 1]}, ValueError, r"kv_lengths\[0\] is 9, outside 0 to"),
    ({"kv_lengths": np.uint64([1, 2**64 - 1])}, ValueError, r"kv_lengths\[1\] is \d+, outside"),
    ({"kv_lengths": [1.0, 2.0]}, TypeError, "kv_lengths must hold integers"),
    ({"kv_lengths": [[1, 1]] * 2}, ValueError, r"kv_lengths has shape \(2, 2\).*batch"),
    ({"alibi_slopes": create_zeros(2)}, ValueError, r"alibi_slopes has shape \(2,\).*\(4,\)"),
    ({"sinks": 0.0}, ValueError, r"sinks has shape \(\).*\(4,\)"),
    ({"sinks": create_zeros(4, dtype=complex)}, TypeError, "sinks must be real"),
]
SCORE_ERRORS = [
    ({"mask": create_zeros(3, 1)}, TypeError, "mask must be bool.*bias"),
    ({"mask": create_zeros(3, 1, dtype=int)}, TypeError, "mask must be bool"),
    ({"mask": create_zeros(3, 4, dtype=bool)}, ValueError, r"mask has shape \(3, 4\).*broadcast"),
    ({"mask": create_zeros(2, 1, 1, 1, 1, dtype=bool)}, ValueError, "mask has shape.*broadcast"),
    ({"bias": create_zeros(1, dtype=bool)}, TypeError, "bias must hold floats.*mask"),
    (
        {"bias": create_zeros(1, dtype=np.uint8)},
        TypeError,
        "bias must hold floats, not uint8.*mask",
    ),
    ({"bias": [1]}, TypeError, "bias must hold floats, not int64.*mask"),
    ({"bias": np.ma.array([0.0], mask=True)}, TypeError, "bias is a masked array.*mask"),
    ({"mask": np.ma.array([True], mask=True)}, TypeError, "mask is a masked array"),
    ({"bias": create_zeros(2, 3, 1)}, ValueError, r"bias has shape \(2, 3, 1\).*broadcast"),
    ({"bias": create_zeros(1, dtype=complex)}, TypeError, "bias must be real"),
]
DENSE_ERRORS = [
    ({"k": create_zeros(2, 2, 5, 7)}, ValueError, "k has head size 7, but q has 8"),
    ({"v": create_zeros(2, 2, 4, 6)}, ValueError, "v has 4 keys, but k has 5"),
    ({"v": create_zeros(2, 1, 5, 6)}, ValueError, "v has 1 heads, but k has 2"),
    (
        {"k": create_zeros(0, 5, 8), "v": create_zeros(0, 5, 6)},
        ValueError,
        "k has 0 heads.*divide q's 4",
    ),
    (
        {"k": create_zeros(3, 5, 8), "v": create_zeros(3, 5, 6)},
        ValueError,
        "k has 3 heads.*divide q's 4",
    ),
    ({"k": create_zeros(3, 2, 5, 8)}, ValueError, r"batch axes of q \(2,\), k \(3,\).*broadcast"),
    ({"causal": True}, ValueError, 'q_offset is needed.* 0 .*"end"'),
    ({"window": (1, None)}, ValueError, "q_offset is needed"),
    ({"alibi_slopes": create_zeros(4)}, ValueError, "q_offset is needed"),
    ({"v": broadcast_ones(2, 5, 8193)}, ValueError, "v has head size 8193; the largest is 8192"),
    (
        {"q": broadcast_ones(4, 3, 2**40), "k": broadcast_ones(2, 5, 2**40)},
        ValueError,
        "q has head size.*largest",
    ),
    (
        {
            "q": broadcast_ones(4, 2**31, 8),
            "k": broadcast_ones(2, 2**31, 8),
            "v": broadcast_ones(2, 2**31, 6),
        },
        ValueError,
        "q and k are too large",
    ),
    (
        {
            "q": broadcast_ones(2**40, 1, 4, 3, 8),
            "k": broadcast_ones(2**40, 2, 5, 8),
            "v": create_zeros(2, 5, 6),
        },
        ValueError,
        "q.* k.* too large",
    ),
    (
        {"q": broadcast_ones(2, 2**55, 8), "k": create_zeros(2, 1, 8), "v": create_zeros(2, 1, 64)},
        ValueError,
        "q and v are too large",
    ),
]
PACKED_ERRORS = [
    ({"cu_seqlens_q": [0, 7, 6]}, ValueError, r"cu_seqlens_q\[2\] is 6, less than the 7"),
    ({"cu_seqlens_k": [0, -1, 9]}, ValueError, r"cu_seqlens_k\[1\] is -1, less than"),
    ({"cu_seqlens_k": [0, 4, 10]}, ValueError, r"cu_seqlens_k\[2\] is 10, but k has 9 rows"),
    ({"cu_seqlens_q": [0, 2, 5]}, ValueError, r"cu_seqlens_q\[2\] is 5, but q has 6 rows"),
    ({"cu_seqlens_q": [1, 2, 6]}, ValueError, r"cu_seqlens_q\[0\] is 1, but must be 0"),
    ({"cu_seqlens_k": [0, 9]}, ValueError, "cu_seqlens_k has 2 entries, but cu_seqlens_q has 3"),
    ({"cu_seqlens_q": []}, ValueError, r"cu_seqlens_q has shape \(0,\)"),
    ({"cu_seqlens_q": [0.0, 2.0, 6.0]}, TypeError, "cu_seqlens_q must hold integers"),
    ({"kv_lengths": 5}, ValueError, r"kv_lengths\[0\] is 5, outside 0 to 4"),
    ({"v": create_zeros(8, 2, 6)}, ValueError, "v has 8 keys, but k has 9"),
    (
        {"k": create_zeros(9, 8)},
        ValueError,
        r"k has shape \(9, 8\), but needs \(total, heads, size\)",
    ),
]
PAGED_ERRORS = [
    ({"block_table": [[0, 3], [2, 0]]}, ValueError, r"block_table\[0, 1\] is 3, outside 0 to 2"),
    ({"block_table": [[0, 1], [-1, 0]]}, ValueError, r"block_table\[1, 0\] is -1, outside"),
    ({"block_table": [[0, 1], [2, 9]], "kv_lengths": 5}, ValueError, r"block_table\[1, 1\] is 9"),
    (
        {"block_table": [0, 1]},
        ValueError,
        r"block_table has shape \(2,\), but needs \(2, max_pages",
    ),
    ({"block_table": create_zeros(2, 2)}, TypeError, "block_table must hold integers"),
    ({"kv_lengths": None}, TypeError, "kv_lengths must hold integers"),
    ({"v_pages": create_zeros(2, 2, 4, 6)}, ValueError, "v_pages has 2 pages, but k_pages has 3"),
    ({"v_pages": create_zeros(3, 2, 5, 6)}, ValueError, "v_pages has 5 keys, but k_pages has 4"),
    (
        {"k_pages": create_zeros(0, 2, 4, 8), "v_pages": create_zeros(0, 2, 4, 6)},
        ValueError,
        r"block_table\[0, 0\] is 0",
    ),
]
ERROR_CASES = {
    "dense": SHARED_ERRORS + SCORE_ERRORS + DENSE_ERRORS,
    "packed": SHARED_ERRORS + PACKED_ERRORS,
    "paged": SHARED_ERRORS + SCORE_ERRORS + PAGED_ERRORS,
}


@pytest.mark.parametrize(
    ("form", "changes", "error", "message"),
    [(form, *case) for form, cases in ERROR_CASES.items() for case in cases],
)
def test_invalid_argument(form, changes, error, message):
    function, arguments = FORMS[form]
    out = np.full_like(function(**arguments), 7)
    for destination in (None, out):
        with pytest.raises(error, match=message):
            function(**arguments | changes, out=destination)
    assert (out == 7).all()


@pytest.mark.parametrize("form", FORMS)
def test_invalid_out(form):
    function, arguments = FORMS[form]
    valid_out = np.full_like(function(**arguments), 7)
    strided = np.lib.stride_tricks.as_strided
    for out, error, message in [
        (valid_out[..., :-1], ValueError, "out has shape"),
        (valid_out[None], ValueError, "out has shape"),
        (valid_out.view(np.int32), TypeError, "out has type int32"),
        (valid_out.tolist(), TypeError, "out must be a numpy array"),
        (strided(valid_out, writeable=False), ValueError, "out is read-only"),
        (strided(valid_out, strides=(0, *valid_out.strides[1:])), ValueError, "out.*share memory"),
        (strided(valid_out, strides=[4] * valid_out.ndim), ValueError, "out.*share memory"),
    ]:
        with pytest.raises(error, match=message):
            function(**arguments, out=out)
    assert (valid_out == 7).all()


@pytest.mark.parametrize(
    ("outs", "lses", "error", "message"),
    [
        ([], [], ValueError, "outs is empty"),
        (1.0, [0.0], TypeError, "outs must be a sequence"),
        ([create_zeros(3, 2)], None, TypeError, "lses must be a sequence"),
        ([1.0], [0.0], ValueError, r"outs\[0\] is a scalar"),
        (
            create_zeros(2, 3, 4),
            create_zeros(1, 3),
            ValueError,
            "lses has 1 entries, but outs has 2",
        ),
        (create_zeros(2, 3, 4), create_zeros(2, 4), ValueError, r"lses\[0\] has shape \(4,\)"),
        (
            [create_zeros(3, 4), create_zeros(3, 5)],
            create_zeros(2, 3),
            ValueError,
            r"outs\[1\] has shape \(3, 5\)",
        ),
        (
            [create_zeros(4), create_zeros(4, dtype=float)],
            create_zeros(2),
            TypeError,
            r"outs\[1\] has type float64",
        ),
        (create_zeros(2, 4), create_zeros(2, dtype=complex), TypeError, r"lses\[0\] must be real"),
    ],
)
def test_invalid_merge(outs, lses, error, message):
    with pytest.raises(error, match=message):
        fastexp.merge_attention(outs, lses)
