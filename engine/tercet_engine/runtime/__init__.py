"""The step thread, what it drives, and its bridge to Trio."""
