"""Gives a tiny model one thread, unless its test asks for more.

A second would only spin between its short steps, on the core that the other tests need.
"""

from tercet_engine.loading import backends, encoder_weights, weights

_TINY_WIDTHS = range(129)


def spare_threads():
    weights.open_backend = encoder_weights.open_backend = _open_backend


def _open_backend(checkpoint, options, placement):
    if checkpoint.config.get("hidden_size") in _TINY_WIDTHS:
        options = options.model_copy(update={"threads": options.threads or 1})
    return backends.open_backend(checkpoint, options, placement)
