"""The inputs that the benchmarks time, and the checks of their outputs."""
