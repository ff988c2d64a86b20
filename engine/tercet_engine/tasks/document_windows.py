"""What a reranker does with texts that are too long: it windows, truncates or refuses them."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from tercet_engine.inputs.limits import MAX_CHARACTERS_PER_TOKEN, too_long
from tercet_engine.types.errors import InvalidRequestError

MAX_DOCUMENT_CHARACTERS = 2**20  # tokenizing them takes about 200 MB

_SHORTEST_WINDOW = 96


class PairLimits(NamedTuple):
    """`total`, `query` and `document` are in tokens. `truncate` is as in `Engine.rerank`."""

    total: int
    query: int | None
    document: int | None
    windows: int | None
    truncate: bool | None

    def query_text(self, text: str, *, left: bool = False) -> str:
        """As much of it as needs tokenizing. `left` keeps its end, if it is cut."""
        return self._bounded(text, self.query, 0, "query", left)

    def document_text(self, text: str, index: int, *, left: bool = False) -> str:
        name = f"documents[{index}]"
        return self._bounded(text, self.document, MAX_DOCUMENT_CHARACTERS, name, left)

    def _bounded(self, text: str, own: int | None, allowed: int, name: str, left: bool) -> str:
        most = self.total * MAX_CHARACTERS_PER_TOKEN
        needed = most if self.truncate else own and max(most, own * MAX_CHARACTERS_PER_TOKEN)
        if needed:
            text = text[-needed:] if left else text[:needed]
        if len(text) > (most := max(most, allowed)):
            problem = f"{name} has over {most} characters, which"
            advice = " Split it, or set truncate to true."
            raise too_long(problem, self.total, name.partition("[")[0], advice)
        return text

    def split(
        self, document: list[int], index: int, *, query: int, room: int
    ) -> Iterator[list[int]]:
        """The windows of a document that does not fit in `room` beside a query of that length."""
        if self.truncate is False:
            tokens = self.total - room + query + len(document)
            problem = f"documents[{index}] has {tokens} tokens with the query, which"
            raise too_long(problem, self.total, "documents")
        # Each window holds the query again, so tiny ones would multiply the work.
        if room - query < max(room // 8, 1):
            problem = f"the query has {query} tokens, which with documents[{index}]"
            advice = " Shorten the query, or set truncate to true."
            raise too_long(problem, self.total, "query", advice)
        return islice(windows(document, room - query), self.windows)

    def no_room(self, param: str = "max_tokens") -> InvalidRequestError:
        problem = f"leaves no room for a query and a document in {self.total} tokens"
        return InvalidRequestError(f"{param} {problem}", param)


def windows(tokens: list[int], longest: int) -> Iterator[list[int]]:
    """Overlapping windows over all the tokens: the longest that fit, and then short ones.

    Rerankers are trained on passages, and overlook an answer deep in a long window. One sentence
    that ms-marco-MiniLM scores 0.99 alone gets 0.6 after 80 tokens of other text, and 0.0 after
    250. The long windows are for an answer that is spread out.
    """
    short = max(longest // 5, _SHORTEST_WINDOW)
    overlap = min(short, longest) // 3
    for size in (longest, short) if 2 * short <= longest else (longest,):
        for start in range(0, max(len(tokens) - overlap, 1), size - overlap):
            yield tokens[start : start + size]
