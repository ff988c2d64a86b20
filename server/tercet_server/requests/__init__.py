"""A request's life: its deadline, its cancellation, and what outlasts it."""
