"""What a run reports: its events, and the result, logs and telemetry that are made from them."""
