"""How a reranker's query and document become one input, or one for each window."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from tercet_engine.inputs.escaping import BREAK, TokenEscaper
from tercet_engine.inputs.limits import MAX_CHARACTERS_PER_TOKEN
from tercet_engine.inputs.template import ChatTemplate
from tercet_engine.inputs.tokenizer import Tokenizer, in_batches
from tercet_engine.tasks.document_windows import PairLimits
from tercet_engine.types.encoding import Tokens
from tercet_engine.types.errors import InvalidRequestError

_CHATML = "<|im_start|>", "<|im_end|>"
# The prompt that Qwen3-Reranker was trained on, which its first release has only in its model card.
_QWEN3_PREFIX = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: "
)
_QWEN3_SUFFIX = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
_QWEN3_TEMPLATE = (
    "{% set query, document = messages[-2].content, messages[-1].content %}"
    "{% set usual = 'Given a web search query, retrieve relevant passages that answer the query' %}"
    + _QWEN3_PREFIX
    + "{{ messages[0].content if messages[0].role == 'system' else usual }}\n"
    + "<Query>: {{ query }}\n<Document>: {{ document }}"
    + _QWEN3_SUFFIX
    + "\n"  # Jinja drops a template's last line break
)
_QWEN3_QUERY = re.compile(re.escape(_QWEN3_PREFIX) + r"(.*?)\n<Query>: (.*?)\n?", re.DOTALL)

Pair: TypeAlias = tuple[int, Tokens]
"""A document's index, and the query with that document or with one of its windows."""


class TokenizerPairs:
    """A cross-encoder's: the two texts among the tokenizer's special tokens, such as `[SEP]`.

    `prefix` goes before each query. Truncation cuts the longer text first, as in
    sentence-transformers. With `escapes`, a special token's text in either stays text.
    """

    def __init__(
        self, tokenizer: Tokenizer, prefix: str, *, lower_case: bool, has_types: bool, escapes: bool
    ) -> None:
        self._tokenizer, self._prefix, self._lower_case = tokenizer, prefix, lower_case
        self._escape = TokenEscaper(tokenizer.special_texts if escapes else ()).escape
        sample, size = tokenizer.fast.encode("a", "a"), len(next(self._encode(["a"], None)))
        self._ids: list[int] = sample.ids
        self.types: list[int] = sample.type_ids if has_types else []
        first = sample.special_tokens_mask.index(0)
        second = sample.special_tokens_mask.index(0, first + size)
        self._places = first, first + size, second, second + size
        self._special = len(sample.ids) - 2 * size

    def encode(
        self, query: str, documents: Sequence[str], instruction: str | None, limits: PairLimits
    ) -> Iterator[Pair]:
        if instruction:
            raise _takes_no_instruction()
        if (room := limits.total - self._special) < 2:
            raise limits.no_room()
        left = self._tokenizer.truncates_left
        [query_ids] = self._encode(
            [limits.query_text(query, left=left)], limits.query, self._prefix
        )
        texts = (limits.document_text(text, i, left=left) for i, text in enumerate(documents))
        for index, ids in enumerate(self._encode(texts, limits.document)):
            if len(query_ids) + len(ids) <= room or limits.truncate:
                yield index, self._pair(*self._longest_first(query_ids, ids, room))
            else:
                for window in limits.split(ids, index, query=len(query_ids), room=room):
                    yield index, self._pair(query_ids, window)

    def _encode(
        self, texts: Iterable[str], limit: int | None, prefix: str = ""
    ) -> Iterator[list[int]]:
        if self._lower_case:
            prefix, texts = prefix.lower(), map(str.lower, texts)
        for ids in _tokenize(self._tokenizer, (prefix + self._escape(text) for text in texts)):
            yield self._cut(ids, limit) if limit else ids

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

    An instruction is a `system` message. Each window, and a truncated pair, keeps the tokens that
    follow the document, which ask for the verdict. With `escapes`, no text can write those tags.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        instruction: str,
        variables: Mapping[str, Any],
        *,
        as_parts: bool,
        escapes: bool,
    ) -> None:
        self._tokenizer, self._template, self._instruction = tokenizer, template, instruction
        self._variables, self._as_parts = {"add_generation_prompt": False, **variables}, as_parts
        # Tags such as `<think>` are often added tokens that are not marked as special.
        tags = (tag for tag in tokenizer.added_tokens if tag in template.source and tag.strip())
        self._escape = TokenEscaper({*tokenizer.special_texts, *tags} if escapes else ()).escape

    def renders_both(self) -> bool:
        with suppress(InvalidRequestError):
            text = self._render("Marker1", "Marker2", None)
            return "Marker1" in text and "Marker2" in text and "'type': 'text'" not in text
        return False

    def encode(
        self, query: str, documents: Sequence[str], instruction: str | None, limits: PairLimits
    ) -> Iterator[Pair]:
        if not instruction and (by_hand := _unwrap_qwen3(query, documents)):
            instruction, query, documents = by_hand
        if instruction and "Marker" not in self._render("", "", "Marker"):
            raise _takes_no_instruction()
        if len(instruction or "") > limits.total * MAX_CHARACTERS_PER_TOKEN:
            raise limits.no_room("instruction")
        if (room := limits.total - len(*self._encode("", [""], instruction))) < 2:
            raise limits.no_room("instruction" if instruction else "max_tokens")
        query = self._cut(limits.query_text(query), limits.query)
        short_query = query
        if limits.truncate:  # or a long query would leave every document the same nothing
            query, short_query = self._cut(query, limits.total), self._cut(query, room // 2)
        head, tail = _common_ends(*self._encode(short_query, ["0", "1 2 3 4"], instruction))

        def text(index: int) -> str:
            return self._cut(limits.document_text(documents[index], index), limits.document)

        texts = map(text, range(len(documents)))
        for index, ids in enumerate(self._encode(query, texts, instruction)):
            if len(ids) > limits.total and short_query != query:
                [ids] = self._encode(short_query, [text(index)], instruction)
            if len(ids) <= limits.total:
                yield index, Tokens(tuple(ids))
            elif limits.truncate:
                yield index, Tokens((*ids[: limits.total - len(tail)], *tail))
            else:
                # The document's first and last tokens may have merged with the template's.
                own_head, own_tail = _common_ends(ids, head + tail)
                document = ids[len(own_head) : len(ids) - len(own_tail)]
                query_tokens = len(own_head) + len(tail) - (limits.total - room)
                for window in limits.split(document, index, query=query_tokens, room=room):
                    yield index, Tokens((*own_head, *window, *tail))

    def _cut(self, text: str, limit: int | None) -> str:
        return self._tokenizer.cut(text, limit) if limit else text

    def _encode(
        self, query: str, documents: Iterable[str], instruction: str | None
    ) -> Iterator[list[int]]:
        texts = (self._render(query, document, instruction) for document in documents)
        return _tokenize(self._tokenizer, texts)

    def _render(self, query: str, document: str, instruction: str | None) -> str:
        system = self._escape(instruction) if instruction else self._instruction
        texts = {"system": system} if system else {}
        texts |= {"query": self._escape(query), "document": self._escape(document)}
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if self._as_parts else text}
            for role, text in texts.items()
        ]
        return self._template.render(messages, self._variables)


PairFormat: TypeAlias = TokenizerPairs | TemplatePairs
"""Its `encode` blocks. A pair does not depend on the other documents."""


def find_template(
    tokenizer: Tokenizer,
    sources: Sequence[str | None],
    instruction: str = "",
    variables: Mapping[str, Any] = {},
    *,
    escapes: bool = True,
) -> TemplatePairs | None:
    """The first of these templates that writes out both roles."""
    for source in sources:
        if source and "query" in source and "document" in source:
            template = ChatTemplate(tokenizer, source)
            for as_parts in False, True:
                pairs = TemplatePairs(
                    tokenizer, template, instruction, variables, as_parts=as_parts, escapes=escapes
                )
                if pairs.renders_both():
                    return pairs
    return None


def qwen3_template(tokenizer: Tokenizer, config: Mapping[str, Any]) -> str | None:
    """For a checkpoint that may be Qwen3-Reranker, whose chat template is then Qwen3's own."""
    is_qwen3 = config.get("model_type") == "qwen3"
    return _QWEN3_TEMPLATE if is_qwen3 and set(_CHATML) <= set(tokenizer.added_tokens) else None


def _unwrap_qwen3(query: str, documents: Sequence[str]) -> tuple[str, str, list[str]] | None:
    """The instruction and the texts, if a client has put the model card's prompt around them."""
    start, end = "<Document>: ", _QWEN3_SUFFIX
    found = _QWEN3_QUERY.fullmatch(query)
    if found and all(text.startswith(start) and text.endswith(end) for text in documents):
        return found[1], found[2], [text[len(start) : -len(end)] for text in documents]
    return None


def _tokenize(tokenizer: Tokenizer, texts: Iterable[str]) -> Iterator[list[int]]:
    """Texts that may have been escaped. Those that were not go in batches, which is faster."""
    for some in in_batches(texts):
        plain = [text for text in some if BREAK not in text]
        encoded = iter(tokenizer.encode_all(plain, add_special_tokens=False))
        for text in some:
            yield tokenizer.encode_escaped(text) if BREAK in text else next(encoded)


def _common_ends(a: list[int], b: list[int]) -> tuple[list[int], list[int]]:
    """The tokens that both begin with, and those of the rest that both end with."""
    head = tail = 0
    while head < min(len(a), len(b)) and a[head] == b[head]:
        head += 1
    while head + tail < min(len(a), len(b)) and a[-1 - tail] == b[-1 - tail]:
        tail += 1
    return a[:head], a[len(a) - tail :]


def _takes_no_instruction() -> InvalidRequestError:
    return InvalidRequestError("instruction has no place in this model's prompt", "instruction")
