"""Runs the interactive examples of docstrings and of the manual."""

import doctest

import numpy as np

import fastexp


def run_doctest(text, name):
    """Asserts that each example in `text` prints its expected output. Returns the example count."""
    test = doctest.DocTestParser().get_doctest(text, {"np": np, "fastexp": fastexp}, name, "", 0)
    results = doctest.DocTestRunner(verbose=False).run(test)
    assert not results.failed
    return results.attempted
