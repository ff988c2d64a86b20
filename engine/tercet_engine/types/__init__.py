"""The plain data that the stages pass to each other, and the errors."""
