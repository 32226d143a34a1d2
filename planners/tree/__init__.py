"""Tree of Thoughts: search over partial solutions."""
