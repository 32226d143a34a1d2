"""How a model is called."""
