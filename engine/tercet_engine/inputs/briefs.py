"""Works out what the replies to one prompt need: its tokens, a grammar, and a way to read them."""

from collections.abc import Sequence
from dataclasses import dataclass

from tercet_engine.formats.parser import ParserConfig
from tercet_engine.formats.tool_calls import DESCRIBED
from tercet_engine.grammar.compiler import GrammarSpec
from tercet_engine.grammar.lark_grammar import needs_grammar, write_grammar
from tercet_engine.inputs.prompts import ModelText, Prompt
from tercet_engine.types.chat import Chat
from tercet_engine.types.constraints import Constraint, OneOf, Regex
from tercet_engine.types.errors import InvalidRequestError
from tercet_engine.types.reasoning import ReasoningTags, ThinkingBudget
from tercet_engine.types.sampling import Sampling
from tercet_engine.types.tools import Tools
from tercet_engine.vision.encoder import ImageSpan


@dataclass(frozen=True, kw_only=True)
class ProcessedPrompt:
    token_ids: tuple[int, ...]
    images: Sequence[ImageSpan]
    echo: str
    continues: bool
    """Whether a reply goes on with a text, and so keeps its leading space."""
    source: GrammarSpec | None
    reading: ParserConfig | None
    thinking_budget: ThinkingBudget | None


def brief(
    text: ModelText, prompt: Prompt, images: Sequence[ImageSpan], sampling: Sampling
) -> ProcessedPrompt:
    """This blocks, so a worker runs it."""
    chat = prompt if isinstance(prompt, Chat) else None
    tools = chat.tools if chat else Tools()
    guided = needs_grammar(sampling.constraint, tools)
    written = text.render(prompt, guided=guided) if isinstance(prompt, Chat) else prompt
    if chat and isinstance(written, str):
        token_ids, images = text.encode_chat(written, images)
    else:
        token_ids = text.encode(written)
    if not isinstance(written, str):
        wanted = sampling.echo or sampling.max_thinking_tokens is not None
        written = text.tokenizer.decode(token_ids) if wanted else ""

    markup, reading = text.markup, None
    # A text completion comes back as it was written, so a constraint has to hold from its start.
    thought = _thought(markup.thought, written, chat) if chat or not guided else None
    if thought and not thought.begun and _spells(sampling.constraint, thought.opening):
        thought = None  # the caller has taken charge of it
    if chat and chat.continued_text and not thought and (sampling.constraint or tools.required):
        raise InvalidRequestError(
            "messages: a reply that has begun cannot be constrained, or made a call", "messages"
        )
    if chat and markup.response_template and markup.is_read_its_own_way(tools, guided=guided):
        reading = ParserConfig(markup.response_template, written, tools, None)
    elif chat and (thought or tools.offered):
        reading = ParserConfig.of(thought, markup.calls or DESCRIBED, tools)
    return ProcessedPrompt(
        token_ids=token_ids,
        images=images,
        echo=written if sampling.echo else "",
        continues=not chat or bool(chat.continued_text or sampling.constraint),
        source=_source(text, sampling, tools, thought) if guided else None,
        reading=reading,
        thinking_budget=_cap(text, sampling.max_thinking_tokens, thought, reading),
    )


def _thought(thought: ReasoningTags | None, prompt: str, chat: Chat | None) -> ReasoningTags | None:
    """As the prompt leaves it: still to come, begun, or (None) over."""
    if thought is None:
        return None
    if chat and chat.continued_text:
        return thought._replace(begun=True) if thought.is_open_after(chat.continued_text) else None
    if prompt.rstrip().endswith(thought.closing.rstrip()):
        return None
    return thought._replace(begun=prompt.rstrip().endswith(thought.opening.rstrip()))


def _spells(constraint: Constraint | None, tag: str) -> bool:
    return isinstance(constraint, Regex | OneOf) and tag in repr(constraint).replace("\\", "")


def _source(
    text: ModelText, sampling: Sampling, tools: Tools, thought: ReasoningTags | None
) -> GrammarSpec:
    constraint = None if tools.required else sampling.constraint
    param = "constraint" if constraint else "tools"
    if text.grammar_vocabulary is None:
        raise InvalidRequestError(
            f"{param} cannot be enforced with this model's tokenizer; the log says why", param
        )
    arguments = constraint, tools, text.markup.calls or DESCRIBED, thought
    # Nobody asked for the schema of a tool that is not strict to be enforced, so it may not fail.
    manners = [False] if all(tool.strict for tool in tools.allowed) else [False, True]
    special = text.grammar_vocabulary.special
    attempts = [write_grammar(*arguments, special, loosely=loosely) for loosely in manners]
    return GrammarSpec(attempts, param, tools.required or constraint is not None, tools.required)


def _cap(
    text: ModelText, budget: int | None, thought: ReasoningTags | None, reading: ParserConfig | None
) -> ThinkingBudget | None:
    if budget is None:
        return None
    if reading and reading.has_thoughts and text.markup.thought is None:
        raise InvalidRequestError(
            "this model's reasoning has no plain closing tag, so it cannot be capped",
            "max_thinking_tokens",
        )
    if thought is None:
        return None
    closing_ids = text.tokenizer.encode_within(thought.closing)
    return ThinkingBudget(thought, budget, closing_ids, text.tokenizer.token_bytes)
