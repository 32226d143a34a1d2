"""`fanjoin batch`: every question of a file, with the results in another."""
