"""One long head gives every thread of a large machine its share."""

import pytest

from harness.workloads.attention import Shape
from task_plan import simulate_schedule


@pytest.mark.parametrize("attention_pass", ["forward", "backward"])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("query_count", "key_count"), [(16384, 16384), (64, 131072)])
def test_one_long_head_fills_64_threads(attention_pass, causal, query_count, key_count):
    shape = Shape(1, 1, 1, query_count, key_count, 128, causal=causal)
    _, utilization = simulate_schedule(shape, 64, attention_pass)
    assert utilization > 0.85
