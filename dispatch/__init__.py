"""Starting work as early as its inputs and the limits allow. Knows nothing of prompts or providers."""
