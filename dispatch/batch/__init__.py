"""Many runs from one source: `Batch` reads it and collects the results, and `Pacer` says when to read."""
