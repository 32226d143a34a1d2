"""How a tool is called."""
