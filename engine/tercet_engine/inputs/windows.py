"""Tokenizes a long text a window at a time, with the same result as all at once.

The tokenizers library takes 100 to 500 bytes of memory for each character that it is given.
"""

from collections.abc import Iterable, Iterator

import tokenizers

WINDOW = 2**17
_MARGIN = 2**10  # characters at a window's end, whose tokens may depend on what follows
_CUTS_TRIED = 8
_LINE = "a\n"  # goes before a later window, as some tokenizers put a space before the first word


def in_batches(texts: Iterable[str]) -> Iterator[list[str]]:
    """As many as fit in a window. A longer text comes alone."""
    batch: list[str] = []
    room = WINDOW
    for text in texts:
        if batch and len(text) >= room:
            yield batch
            batch, room = [], WINDOW
        batch.append(text)
        room -= len(text) + 1
    if batch:
        yield batch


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
    ids, offsets = encoding.ids, encoding.offsets
    # How whitespace is split depends on where it ends.
    last = len(window.rstrip()) - _MARGIN
    before = (i for i in reversed(range(1, len(ids))) if len(_LINE) < offsets[i - 1][1] <= last)
    for index, _ in zip(before, range(_CUTS_TRIED), strict=False):
        end = offsets[index - 1][1]
        line, rest = tokenizer.encode_batch([_LINE, _LINE + window[end:]], add_special_tokens=False)
        if rest.ids == line.ids + ids[index:]:
            return index, end
    return None
