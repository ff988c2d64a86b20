"""Chooses a model's chat format: from its template, its response template, or a table."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from tercet_engine.formats import known_formats as known
from tercet_engine.formats.chat_format import ChatFormat
from tercet_engine.formats.delimiters import find_delimiters
from tercet_engine.formats.detection import Detector
from tercet_engine.formats.efforts import nearest_efforts
from tercet_engine.formats.history import HistoryRules
from tercet_engine.formats.markup import WORD, Splitter, words_of
from tercet_engine.formats.response_template import CALLS_FIELD, if_usable, reasoning_tags_in
from tercet_engine.formats.samples import Render, Samples
from tercet_engine.formats.tool_calls import ToolCallFormat
from tercet_engine.types.errors import LoadError
from tercet_engine.types.reasoning import ReasoningTags

_UNNAMED = "from-template"


def choose_chat_format(
    render: Render,
    source: str,
    added_tokens: Collection[str],
    response_template: Mapping[str, Any] | None = None,
    wanted: str = "auto",
) -> ChatFormat:
    """`source` is the template's text, and `wanted` is the value of `--chat-format`."""
    if wanted not in ("auto", _UNNAMED, *known.CALL_FORMATS):
        names = ", ".join(sorted(known.CALL_FORMATS))
        raise LoadError(f"there is no chat format {wanted!r}; choose from auto, {names}")
    samples, stated = Samples(render), if_usable(response_template)
    listed = (t for t in known.REASONING_TAGS if t.closing in added_tokens or t.closing in source)
    tags = (reasoning_tags_in(stated) if stated else None) or next(listed, None)
    found = Detector(samples, Splitter(added_tokens), tags)
    own_history = replace(samples.rules, reasoning_key=found.reasoning_key)
    name, native = _named(found.calls) if found.calls else (_hinted(source, samples), None)
    # The template's instructions would contradict a format that it does not teach.
    has_tools = samples.writes_tools and name is not None
    if wanted not in ("auto", _UNNAMED, name):
        has_tools = samples.writes_tools and name is None and wanted != "described"
        name, native, stated = wanted, None, None
    calls = native or known.CALL_FORMATS[name or "described"]
    states_calls = name is None and stated is not None and CALLS_FIELD in stated["fields"]
    if parses_own_calls := states_calls and samples.writes_tools and samples.writes_calls:
        name = "response-template"

    reasoning = known.HARMONY_REASONING if name == "harmony" else found.reasoning
    is_header = reasoning is not None and _closing_is_header(reasoning, found.generation_prompt)
    answers = [*known.HARMONY_ANSWERS] if name == "harmony" else [found.answer]
    answers = [tags for tags in answers if tags.opening]
    if reasoning and is_header:  # another message may follow the answer
        answers = [tags._replace(closing=reasoning.closing) for tags in answers]
    answers += [tags for tags in known.OPTIONAL_ANSWER_TAGS if tags.closing in samples.prompt]
    # The parser looks for an ending that is not a token, or that more of the turn may follow.
    inner = calls.first + (reasoning.closing if reasoning else "")
    end_tags = [tag for tag in found.end_tags if tag in added_tokens and tag not in inner]
    markup = " ".join([calls.markup, *(tag for tags in answers for tag in tags)])
    return ChatFormat(
        name=name or "described",
        calls=calls,
        history=own_history if native else _with_calls_as_text(own_history, calls),
        template_has_tools=has_tools,
        reasoning=reasoning,
        closing_is_header=is_header,
        thinking_switch=samples.thinking_switch,
        efforts=nearest_efforts(samples, source),
        delimiters=find_delimiters(samples, added_tokens, reasoning, markup, found.end_tags),
        answers=answers,
        end_tags=end_tags,
        endings=[tag for tag in found.end_tags if tag not in end_tags],
        response_template=None if native else stated,
        own_history=own_history if parses_own_calls else None,
    )


def _named(found: ToolCallFormat) -> tuple[str, ToolCallFormat]:
    """The table adds what a model writes where that differs from its template."""
    for name, listed in known.CALL_FORMATS.items():
        middles = map(words_of, (listed.middle, *listed.other_middles))
        if (
            listed is not known.DESCRIBED
            and type(found.arguments) is type(listed.arguments)
            and words_of(found.first) == words_of(listed.first)
            and words_of(found.middle) in middles
        ):
            return name, replace(
                found,
                middle=listed.middle if WORD in found.middle else found.middle,
                other_firsts=listed.other_firsts,
                other_middles=listed.other_middles,
            )
    return _UNNAMED, found


def _hinted(source: str, samples: Samples) -> str | None:
    """For a template that does not write calls, but mentions their format."""
    hints = () if samples.writes_calls else known.HINTS.items()
    return next((name for name, texts in hints if all(text in source for text in texts)), None)


def _with_calls_as_text(history: HistoryRules, calls: ToolCallFormat) -> HistoryRules:
    return replace(
        history,
        calls_as_text=calls,
        one_call_per_turn=calls.between is None,
        text_beside_calls="kept",
        # A model that was not trained on tools does not know the role of their results.
        results_as_text=history.results_as_text or calls is known.DESCRIBED,
    )


def _closing_is_header(reasoning: ReasoningTags, generation_prompt: str) -> bool:
    is_empty_thought = reasoning.opening in generation_prompt
    return generation_prompt.rstrip().endswith(reasoning.closing.rstrip()) and not is_empty_thought
