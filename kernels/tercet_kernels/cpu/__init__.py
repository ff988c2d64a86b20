"""The `cpu` backend: a forward pass is recorded once, then replayed by C++ without the GIL."""
