"""The options that several commands take, and what they stand for."""
