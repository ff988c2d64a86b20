"""Tool calls and reasoning: how each model writes them, in its prompt and in its replies."""
