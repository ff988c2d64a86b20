"""Fill in the middle: each family of code models has its own tokens, and its own order."""

from typing import NamedTuple

from tercet_engine.formats.chat import Infill
from tercet_engine.inputs.tokenizer import Tokenizer
from tercet_engine.types.errors import InvalidRequestError


class _Layout(NamedTuple):
    before_prefix: str
    before_suffix: str
    before_middle: str
    suffix_first: bool = False


_LAYOUTS = (
    _Layout("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    _Layout("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    _Layout("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    _Layout("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    _Layout("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    _Layout("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    _Layout("[PREFIX]", "[SUFFIX]", "", suffix_first=True),  # Codestral
    _Layout("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>", suffix_first=True),  # Seed-Coder
)
# A middle ends as a file does, and not as a chat's turn.
_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "▁<EOT>", "<|fim_pad|>", "<fim_pad>"),
    *("<|file_sep|>", "<file_sep>", "<|file_separator|>", "<|repo_name|>"),
)


def find_layout(tokenizer: Tokenizer) -> _Layout | None:
    ids = tokenizer.added_tokens
    return next((each for each in _LAYOUTS if all(t in ids for t in each[:3] if t)), None)


def infill_tokens(prompt: Infill, tokenizer: Tokenizer) -> tuple[list[int], frozenset[int]]:
    """The prompt's tokens, without a BOS, and those that end the middle."""
    ids, layout = tokenizer.added_tokens, find_layout(tokenizer)
    if layout is None:
        problem = "suffix is not supported by this model, which has no fill-in-the-middle tokens"
        raise InvalidRequestError(problem, "suffix")
    tagged = (layout.before_prefix, prompt.prefix), (layout.before_suffix, prompt.suffix)
    parts = [[ids[tag], *tokenizer.encode_escaped(tag + text)[1:]] for tag, text in tagged]
    first, second = reversed(parts) if layout.suffix_first else parts
    middle = [ids[layout.before_middle]] if layout.before_middle else []
    ends = frozenset(ids[tag] for tag in (*_ENDS, *layout[:3]) if tag in ids)
    return [*first, *second, *middle], ends
