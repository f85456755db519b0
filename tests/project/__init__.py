"""Tests of the docs, the benchmark scripts and the package's metadata."""
