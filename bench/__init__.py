"""Benchmarks. Each module runs with `python -m` and prints ratios measured in that one run."""
