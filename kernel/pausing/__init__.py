"""Approvals, and pausing a run that has nothing else to wait for. `replay/` explains the whole cycle."""
