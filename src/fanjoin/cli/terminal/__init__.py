"""What the commands show and ask at the terminal."""
