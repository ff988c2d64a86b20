"""Tidies text that comes from outside."""

import re

_SURROGATE = re.compile("[\ud800-\udfff]")


def replace_surrogates(text: str) -> str:
    """JavaScript leaves half an emoji when it cuts a string. That becomes U+FFFD."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)
