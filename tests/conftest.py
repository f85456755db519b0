"""The fixtures, Hypothesis profiles and skip summary of every test package."""

from collections import Counter

import hypothesis
import pytest

import fastexp
from support.backends import list_expected_backends, require_backend

hypothesis.settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.register_profile(
    "emulated", hypothesis.settings.get_profile("quick"), max_examples=5
)
hypothesis.settings.load_profile("quick")


@pytest.fixture(autouse=True)
def restore_runtime():
    backend, thread_count = fastexp.get_backend(), fastexp.get_num_threads()
    yield
    fastexp.set_backend(backend)
    fastexp.set_num_threads(thread_count)


@pytest.fixture(
    params=[pytest.param(name, marks=pytest.mark.backend) for name in list_expected_backends()]
)
def backend(request, restore_runtime):
    """Runs a test on each back end. One that this CPU lacks is a reported skip."""
    require_backend(request.param)
    fastexp.set_backend(request.param)
    return request.param


def pytest_terminal_summary(terminalreporter):
    """Prints one line for each skip reason, where `-rs` prints one for each test function."""
    reports = terminalreporter.stats.get("skipped", [])
    skip_counts = Counter(report.longrepr[2].removeprefix("Skipped: ") for report in reports)
    if skip_counts:
        terminalreporter.section("skip reasons")
    for reason, skip_count in skip_counts.most_common():
        terminalreporter.line(f"SKIPPED [{skip_count}] {reason}")
