"""Parsing model text as it streams: in linear time, however it is chunked, and without evaluating it."""
