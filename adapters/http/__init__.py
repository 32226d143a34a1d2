"""What the adapters of all providers behind HTTP share."""
