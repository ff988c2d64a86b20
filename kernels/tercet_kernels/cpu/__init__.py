"""The `cpu` back end: a forward pass is recorded once, then replayed by C++ without the GIL."""
