"""Sorts a chat template's tags by who may write them, from where it puts them in samples."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from tercet_engine.formats.markup import Splitter
from tercet_engine.formats.samples import (
    ANSWERED,
    ASKED,
    ASKED_AGAIN,
    SYSTEM,
    Samples,
    calling,
    result,
)
from tercet_engine.types.reasoning import ReasoningTags


@dataclass(frozen=True, kw_only=True)
class Delimiters:
    """Each may be a token, or plain text."""

    turns: frozenset[str]
    """The tags that open and end turns, and those around tool results."""
    of_assistant: frozenset[str]
    """Those of reasoning and of calls, which have a meaning within a turn."""
    of_system: frozenset[str]
    """Those too, and the ones that instructions about tools and thinking use."""
    result_ends: frozenset[str]
    plain_turns: frozenset[str]
    """The tags of turns that are not tokens, such as Zephyr's `<|user|>`."""
    labels: frozenset[str]
    """If a turn needs no tag, a pattern for each text that opens one, such as `User:`."""


def find_delimiters(
    samples: Samples,
    added_tokens: Collection[str],
    reasoning: ReasoningTags | None,
    reply_markup: str,
    end_tags: Collection[str],
) -> Delimiters:
    """`reply_markup` is all that the model writes around its answer and its calls."""
    splitter = Splitter(added_tokens)

    def tags(*texts: str) -> frozenset[str]:
        return frozenset(tag for text in texts for tag in splitter.tags(text))

    gaps = _gaps(samples.after_question(ANSWERED, ASKED_AGAIN))
    to_answer, to_user, *_ = *gaps, ""
    around_system = _gaps(samples.render([SYSTEM, ASKED]))[:-1]
    turn = calling({}) if samples.writes_calls else ANSWERED
    before, _, after = samples.after_question(turn, result()).partition(result()["content"])
    to_result, from_result = _gaps(before)[-1], _gaps(after)[0]

    thought = reasoning[:2] if reasoning else ()
    inner = tags(reply_markup, *thought)
    # Templates write `<think>` in a turn's header. A closing of several tags is a header itself.
    headers = tags(*gaps, *end_tags) - tags(*(text for text in thought if len(tags(text)) == 1))
    results = tags(to_result, from_result) - inner - headers
    system = tags(*around_system) - inner
    # Where results are within a user's turn, their own tags open no turn.
    within_turn = results if tags(to_user) & headers <= tags(to_result) else frozenset()
    instructions = tags(samples.prompt_with_tools) - system
    plain = (headers - inner).difference(added_tokens)
    is_untagged = to_user and not (tags(to_answer) & headers and tags(to_user) & headers)
    labelled = (to_answer, to_user, *around_system[:1]) if is_untagged else ()
    labels = (_label(splitter.after_tags(gap), "\n" in to_answer) for gap in labelled)
    return Delimiters(
        turns=headers | results | system,
        of_assistant=inner - headers,
        of_system=(inner | within_turn | instructions) - headers,
        result_ends=tags(from_result) & results,
        # Beside tokens, a plain tag in a system prompt is only part of its prose.
        plain_turns=(plain and plain | system | (results - within_turn)).difference(added_tokens),
        labels=frozenset(filter(None, labels)),
    )


def _gaps(prompt: str) -> list[str]:
    """What the template wrote around the samples' texts."""
    return re.split(r"sample_\w+", prompt)


def _label(gap: str, begins_line: bool) -> str | None:
    label = gap.strip().rpartition("\n")[2]
    is_distinct = re.search(r"\w", label) and re.search(r"[^\w\s]", label)  # not just a word
    return "^" * begins_line + re.escape(label) if is_distinct else None
