"""A differential fuzzer over the public API. tests/run_fuzzer.py is its command line."""
