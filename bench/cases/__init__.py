"""The project's own benchmarks. Each module has a `report` that gives a table."""
