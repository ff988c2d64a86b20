"""How a reranker's query and document become one input."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from tercet_engine.inputs.limits import too_long
from tercet_engine.inputs.template import ChatTemplate
from tercet_engine.inputs.tokenizer import Tokenizer
from tercet_engine.types.errors import InvalidRequestError

TEXTS_AT_ONCE = 32
MAX_CHARACTERS_PER_TOKEN = 64  # far more than any text has

_CHATML = "<|im_start|>", "<|im_end|>"
# The prompt that Qwen3-Reranker was trained on, which its first release has only in its model card.
# A client that follows the card has already written it around the query and the document.
_QWEN3_TEMPLATE = """\
{% set query, document = messages[-2].content, messages[-1].content %}
{% set usual = "Given a web search query, retrieve relevant passages that answer the query" %}
{% if query.startswith("<|im_start|>system") %}
{{ query }}{{ document }}{% else %}
<|im_start|>system
Judge whether the Document meets the requirements based on the Query and the Instruct provided. \
Note that the answer can only be "yes" or "no".<|im_end|>
<|im_start|>user
<Instruct>: {{ messages[0].content if messages[0].role == "system" else usual }}
<Query>: {{ query }}
<Document>: {{ document }}<|im_end|>
<|im_start|>assistant
<think>

</think>

{% endif %}"""


class Tokens(NamedTuple):
    """One input of an encoder."""

    token_ids: tuple[int, ...]
    token_types: tuple[int, ...] = ()


class PairLimits(NamedTuple):
    """In tokens. A pair that is over `total` is cut if `truncate`, and otherwise refused."""

    total: int
    query: int | None
    document: int | None
    truncate: bool


class PairFormat(Protocol):
    def encode(
        self, query: str, documents: Sequence[str], instruction: str | None, limits: PairLimits
    ) -> Iterator[Tokens]:
        """This blocks. A pair does not depend on the other documents."""


class TokenizerPairs:
    """A cross-encoder's: the two texts among the tokenizer's special tokens, such as `[SEP]`.

    `prefix` goes before each query. The longer text is cut first, as in sentence-transformers.
    """

    def __init__(
        self, tokenizer: Tokenizer, prefix: str, *, lower_case: bool, has_types: bool
    ) -> None:
        self._tokenizer, self._prefix, self._lower_case = tokenizer, prefix, lower_case
        sample, size = tokenizer.fast.encode("a", "a"), len(self._encode(["a"], None)[0])
        self._ids: list[int] = sample.ids
        self.types: list[int] = sample.type_ids if has_types else []
        first = sample.special_tokens_mask.index(0)
        second = sample.special_tokens_mask.index(0, first + size)
        self._places = first, first + size, second, second + size
        self._special = len(sample.ids) - 2 * size

    def encode(
        self, query: str, documents: Sequence[str], instruction: str | None, limits: PairLimits
    ) -> Iterator[Tokens]:
        if instruction:
            raise _takes_no_instruction()
        if (room := limits.total - self._special) < 2:
            raise _no_room(limits)
        left = self._tokenizer.truncates_left
        query = _bounded(query, limits, limits.query, "query", left=left)
        [query_ids] = self._encode([self._prefix + query], limits.query)
        for first in range(0, len(documents), TEXTS_AT_ONCE):
            texts = [
                _bounded(text, limits, limits.document, f"documents[{index}]", left=left)
                for index, text in enumerate(documents[first : first + TEXTS_AT_ONCE], first)
            ]
            for index, ids in enumerate(self._encode(texts, limits.document), first):
                _check_fits(len(query_ids) + len(ids) + self._special, limits, index)
                yield self._pair(*self._longest_first(query_ids, ids, room))

    def _encode(self, texts: Sequence[str], limit: int | None) -> list[list[int]]:
        texts = [text.lower() for text in texts] if self._lower_case else texts
        encoded = self._tokenizer.encode_all(texts, add_special_tokens=False)
        return [self._cut(ids, limit) for ids in encoded] if limit else encoded

    def _cut(self, ids: list[int], limit: int) -> list[int]:
        return ids[max(len(ids) - limit, 0) :] if self._tokenizer.truncates_left else ids[:limit]

    def _longest_first(self, a: list[int], b: list[int], room: int) -> tuple[list[int], list[int]]:
        shorter = min(len(a), len(b), room // 2)
        for_a = room - shorter if len(a) > len(b) else shorter
        return self._cut(a, for_a), self._cut(b, room - for_a)

    def _pair(self, query: list[int], document: list[int]) -> Tokens:
        a, a_end, b, b_end = self._places

        def framed(sample: list[int], first: list[int], second: list[int]) -> tuple[int, ...]:
            return *sample[:a], *first, *sample[a_end:b], *second, *sample[b_end:]

        ids, types = framed(self._ids, query, document), self.types
        if not types:
            return Tokens(ids)
        return Tokens(ids, framed(types, [types[a]] * len(query), [types[b]] * len(document)))


class TemplatePairs:
    """A decoder's: a chat template with the roles `query` and `document`.

    An instruction is a `system` message. A pair that is too long loses the end of its document,
    and never the tokens that follow, which ask for the verdict.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        instruction: str,
        variables: Mapping[str, Any],
        *,
        as_parts: bool,
    ) -> None:
        self._tokenizer, self._template, self._instruction = tokenizer, template, instruction
        self._variables, self._as_parts = {"add_generation_prompt": False, **variables}, as_parts

    def renders_both(self) -> bool:
        with suppress(InvalidRequestError):
            text = self._render("Marker1", "Marker2", self._instruction)
            return "Marker1" in text and "Marker2" in text and "'type': 'text'" not in text
        return False

    def encode(
        self, query: str, documents: Sequence[str], instruction: str | None, limits: PairLimits
    ) -> Iterator[Tokens]:
        if instruction and "Marker" not in self._render(query[:100], "", "Marker"):
            raise _takes_no_instruction()
        instruction = _bounded(instruction or self._instruction, limits, None, "instruction")
        room = limits.total - len(self._encode("", [""], instruction)[0])
        if room < 2:
            raise _no_room(limits, "instruction" if instruction != self._instruction else None)
        query = self._cut(query, limits, limits.query, "query")
        # Or a long query would leave every document the same nothing.
        short_query = self._tokenizer.cut(query, room // 2)
        tail = _common_tail(*self._encode(short_query, ["0", "1 2 3 4"], instruction))
        for first in range(0, len(documents), TEXTS_AT_ONCE):
            texts = [
                self._cut(text, limits, limits.document, f"documents[{index}]")
                for index, text in enumerate(documents[first : first + TEXTS_AT_ONCE], first)
            ]
            for index, ids in enumerate(self._encode(query, texts, instruction)):
                _check_fits(len(ids), limits, first + index)
                if len(ids) > limits.total and short_query != query:
                    [ids] = self._encode(short_query, [texts[index]], instruction)
                if len(ids) > limits.total:
                    ids = ids[: limits.total - len(tail)] + tail
                yield Tokens(tuple(ids))

    def _cut(self, text: str, limits: PairLimits, limit: int | None, name: str) -> str:
        text = _bounded(text, limits, limit, name)
        return self._tokenizer.cut(text, limit) if limit else text

    def _encode(self, query: str, documents: Sequence[str], instruction: str) -> list[list[int]]:
        texts = [self._render(query, document, instruction) for document in documents]
        return self._tokenizer.encode_all(texts, add_special_tokens=False)

    def _render(self, query: str, document: str, instruction: str) -> str:
        texts = {"system": instruction} if instruction else {}
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if self._as_parts else text}
            for role, text in (texts | {"query": query, "document": document}).items()
        ]
        return self._template.render(messages, self._variables)


def find_template(
    tokenizer: Tokenizer,
    sources: Sequence[str | None],
    instruction: str = "",
    variables: Mapping[str, Any] = {},
) -> TemplatePairs | None:
    """The first of these templates that writes out both roles."""
    for source in sources:
        if source and "query" in source and "document" in source:
            template = ChatTemplate(tokenizer, source)
            for as_parts in False, True:
                pairs = TemplatePairs(
                    tokenizer, template, instruction, variables, as_parts=as_parts
                )
                if pairs.renders_both():
                    return pairs
    return None


def qwen3_template(tokenizer: Tokenizer, config: Mapping[str, Any]) -> str | None:
    """For a checkpoint that may be Qwen3-Reranker, whose chat template is then Qwen3's own."""
    is_qwen3 = config.get("model_type") == "qwen3"
    return _QWEN3_TEMPLATE if is_qwen3 and set(_CHATML) <= set(tokenizer.added_tokens) else None


def _bounded(text: str, limits: PairLimits, own: int | None, name: str, left: bool = False) -> str:
    """Only what could fit is tokenized: 1 MB of text takes about 200 MB."""
    most = limits.total * MAX_CHARACTERS_PER_TOKEN
    if len(text) > most and not (limits.truncate or (own and own <= limits.total)):
        problem = f"{name} has over {most} characters, which"
        raise too_long(problem, limits.total, name.partition("[")[0])
    return text[-most:] if left else text[:most]


def _check_fits(tokens: int, limits: PairLimits, index: int) -> None:
    if tokens > limits.total and not limits.truncate:
        problem = f"documents[{index}] has {tokens} tokens with the query, which"
        raise too_long(problem, limits.total, "documents")


def _common_tail(a: list[int], b: list[int]) -> list[int]:
    count = 0
    while count < min(len(a), len(b)) and a[-1 - count] == b[-1 - count]:
        count += 1
    return a[len(a) - count :]


def _takes_no_instruction() -> InvalidRequestError:
    return InvalidRequestError("instruction has no place in this model's prompt", "instruction")


def _no_room(limits: PairLimits, param: str | None = None) -> InvalidRequestError:
    problem = f"leaves no room for a query and a document in {limits.total} tokens"
    return InvalidRequestError(f"{param or 'max_tokens'} {problem}", param or "max_tokens")
