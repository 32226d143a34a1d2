"""A real model on this machine, with nothing to set up but the `local` extra."""
