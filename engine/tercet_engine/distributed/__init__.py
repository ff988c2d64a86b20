"""A model in worker processes: how they start, compute a step together, and are replaced."""
