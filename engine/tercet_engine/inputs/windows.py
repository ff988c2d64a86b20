"""Tokenizes a long text a window at a time, with the same result as all at once.

The tokenizers library takes 100 to 500 bytes of memory for each character that it is given.
"""

from collections.abc import Iterator
from itertools import islice

import tokenizers

WINDOW = 2**16
_MARGIN = 2**10  # characters at a window's end, whose tokens may depend on what follows
_CUTS_TRIED = 8
_LINE = "a\n"  # goes before a later window, as some tokenizers put a space before the first word


def encode(tokenizer: tokenizers.Tokenizer, text: str) -> Iterator[int]:
    """No special token is added."""
    shared: dict[int, int] = {}  # an int object for each token would be most of a list's memory
    for ids in _encode_windows(tokenizer, text):
        yield from map(shared.setdefault, ids, ids)


def _encode_windows(tokenizer: tokenizers.Tokenizer, text: str) -> Iterator[list[int]]:
    start, lead, size = 0, "", WINDOW
    while True:
        window = lead + text[start : start + size]
        of_lead, encoding = tokenizer.encode_batch([lead, window], add_special_tokens=False)
        if start + size >= len(text):
            yield encoding.ids[len(of_lead) :]
            return
        if cut := _find_cut(tokenizer, window, encoding):
            tokens, characters = cut
            yield encoding.ids[len(of_lead) : tokens]
            start, lead, size = start + characters - len(lead), _LINE, WINDOW
        else:
            size *= 2


def _find_cut(
    tokenizer: tokenizers.Tokenizer, window: str, encoding: tokenizers.Encoding
) -> tuple[int, int] | None:
    """The tokens and the characters before a place from which the rest has the same tokens."""
    # How whitespace is split depends on where it ends.
    last, ids = len(window.rstrip()) - _MARGIN, encoding.ids
    spans = ((count, encoding.token_to_chars(count - 1)) for count in range(len(ids) - 1, 0, -1))
    cuts = ((count, span[1]) for count, span in spans if span and len(_LINE) < span[1] <= last)
    for count, end in islice(cuts, _CUTS_TRIED):
        line, rest = tokenizer.encode_batch([_LINE, _LINE + window[end:]], add_special_tokens=False)
        if rest.ids == line.ids + ids[count:]:
            return count, end
    return None
