"""High-precision references and error bounds, shared by the tests and the benchmarks.

Only `elementwise` needs packages beyond fastexp's own dependencies: scipy and mpmath.
"""
