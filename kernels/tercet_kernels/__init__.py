"""The operations that models are written against, and the backends that implement them.

Only the engine uses this package, so it has no public names. Start reading at `interface`.
"""

__all__: list[str] = []
