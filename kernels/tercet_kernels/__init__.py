"""Tensors in, tensors out: one set of operations, and the back ends that run them.

Only the engine uses this package, so it has no public names. Start reading at `interface`.
"""

__all__: list[str] = []
