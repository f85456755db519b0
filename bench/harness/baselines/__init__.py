"""Other libraries' implementations of the workloads: the `--peers` of the scripts."""
