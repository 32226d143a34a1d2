"""The tools that the commands offer when they are given none."""
