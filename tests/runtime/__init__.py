"""Tests of what all operators share: back ends, threads, memory and process state."""
