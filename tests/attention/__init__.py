"""Tests of dense, variable-length and paged attention."""
