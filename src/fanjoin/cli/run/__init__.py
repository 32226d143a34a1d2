"""`fanjoin run` and `fanjoin resume`."""
