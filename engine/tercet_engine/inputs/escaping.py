"""Keeps the text of a special token from becoming that token, by a mark that splits it.

`Tokenizer.encode_escaped` tokenizes the text on each side of a mark by itself.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

BREAK = "\ufdd2"
"""Unicode keeps this code point out of real text."""


class TokenEscaper:
    def __init__(self, tokens: Collection[str]) -> None:
        # The mark goes after the leading signs, where most tokenizers would split the text anyway.
        tails = defaultdict[str, list[str]](list)
        for token in filter(lambda token: len(token.strip()) > 1, tokens):
            word = re.search(r"[^\W_]", token)
            cut = max(word.start() if word else 0, 1)
            tails[token[:cut]].append(re.escape(token[cut:]))
        heads = (f"{re.escape(head)}(?={'|'.join(its)})" for head, its in sorted(tails.items()))
        self._heads = re.compile("|".join(heads) or "(?!)")

    def escape(self, value: Any) -> Any:
        """Every string in a JSON value."""
        if isinstance(value, str):
            return self._heads.sub(rf"\g<0>{BREAK}", value)
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [*map(self.escape, value)] if isinstance(value, list | tuple) else value
