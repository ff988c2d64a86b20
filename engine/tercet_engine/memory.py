"""For a long-running program that opens and closes many engines."""

from importlib import import_module


def import_libraries() -> None:
    """Import torch and transformers, which the first `open_engine` would do. It takes seconds."""
    import_module("tercet_engine.loading.loader")
    # These are lazy. Any config class brings in sympy and much of torch.distributed.
    from transformers import AutoTokenizer, LlamaConfig  # noqa: F401


def release_memory() -> None:
    """Return the memory of closed engines to the system, once nothing refers to them.

    It collects garbage, which holds up every thread for a moment.
    """
    from tercet_engine.loading.sizing import release_unused_memory

    release_unused_memory()
