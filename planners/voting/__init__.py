"""Self-consistency: sample several answers, and vote."""
