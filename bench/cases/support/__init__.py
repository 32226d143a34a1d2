"""What the benchmarks, and some tests, share."""
