"""Offsets and counts beyond 32 and 16 bits. Run with `pytest -m large`; it needs about 9 GB."""

import numpy as np
import pytest

import fastexp
from support.arrays import BFLOAT16, draw_normal
from support.attention import assert_matches_reference

pytestmark = pytest.mark.large

HEAD_SIZE, PAGE_SIZE = 128, 16


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
def test_dominant_key_beyond_4_gib(dtype):
    key_count = 2**32 // (HEAD_SIZE * np.dtype(dtype).itemsize) + 3 * PAGE_SIZE
    k, v = np.full((key_count, HEAD_SIZE), -1, dtype), np.full((key_count, HEAD_SIZE), -1, dtype)
    assert k.nbytes > 2**32
    k[-1], v[-1] = 40, np.arange(HEAD_SIZE)  # the other probabilities underflow float32
    pages = [x.reshape(-1, 1, PAGE_SIZE, HEAD_SIZE) for x in (k, v)]
    table = np.arange(key_count // PAGE_SIZE)[None]
    for name in fastexp.backends():
        fastexp.set_backend(name)
        for query_count in (1, 9):
            q = np.ones((query_count, HEAD_SIZE), dtype)
            assert (fastexp.attention(q, k, v) == v[-1]).all()
        assert (fastexp.attention_paged(q[None, None, :1], *pages, table, key_count) == v[-1]).all()
        starts = [0, 0, 9], [0, key_count - 5, key_count]
        assert (
            fastexp.attention_varlen(q[:, None], k[:, None], v[:, None], *starts) == v[-1]
        ).all()


def test_more_than_65535_query_tiles(backend):
    length, window_left, checked_row_count = 48 * 65_536 + 1001, 5, 200
    q, k, v = draw_normal(0, np.float32, *[(7 + length, 1, 8)] * 3)
    starts, options = (
        [0, 7, len(q)],
        {"causal": True, "window": (window_left, 0), "q_offset": "end"},
    )
    out, lse = fastexp.attention_varlen(q, k, v, starts, starts, return_lse=True, **options)
    for end in (7 + 48 * 65_536 + 100, len(q)):
        rows, visible = (
            slice(end - checked_row_count, end),
            slice(end - checked_row_count - window_left, end),
        )
        assert_matches_reference(
            (out[rows, 0], lse[rows, 0]), q[rows, 0], k[visible, 0], v[visible, 0], **options
        )


def test_mask_beyond_4_gib(backend):
    length = 2**16 + 50
    mask, v = np.zeros((length, length), bool), np.arange(length, dtype=np.float32)[:, None]
    mask[-1, -2] = mask[-2, 3] = True
    result = fastexp.attention(0 * v, 0 * v, v, mask=mask)
    assert result[-3:, 0].tolist() == [0, 3, length - 2]


def test_ufunc_beyond_2_to_the_31_elements():
    x = np.zeros(2**31 + 77, np.float16)
    x[-1] = -np.inf
    fastexp.exp(x, out=x)
    assert x[-1] == 0
    assert (x[:-1].view(np.uint16).min(), x.view(np.uint16).max()) == (0x3C00, 0x3C00)
