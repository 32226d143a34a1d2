"""A simulated provider and workloads, which run in virtual time."""
