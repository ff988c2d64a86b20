"""The disposable caches on disk: prepared weights, and prefixes."""
