"""The ReAct strategy: act, observe, and ask the model again."""
