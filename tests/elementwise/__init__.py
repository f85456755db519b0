"""Tests of the ufuncs."""
