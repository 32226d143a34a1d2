"""A model that replays its replies from a file, so that an agent can be tested offline."""
