"""`Kernel`, `Run`, and all that is applied at that one door: tools, budgets, events and results."""
