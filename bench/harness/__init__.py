"""The benchmark harness: workloads, baselines, measurement and references."""
