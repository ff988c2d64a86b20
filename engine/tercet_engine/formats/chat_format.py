"""A model's chat format: how a chat is given to its template, and how its replies are read."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tercet_engine.formats import known_formats as known
from tercet_engine.formats.chat import Chat, Message
from tercet_engine.formats.detection import Delimiters, Detector, find_delimiters
from tercet_engine.formats.harmony import HarmonyReply
from tercet_engine.formats.history import HistoryRules
from tercet_engine.formats.markup import WORD, Splitter, words_of
from tercet_engine.formats.parser import ParserConfig, ReplyFormat
from tercet_engine.formats.response_template import (
    CALLS_FIELD,
    REASONING_FIELDS,
    TemplateConfig,
    if_usable,
    reasoning_tags_in,
)
from tercet_engine.formats.samples import NO_EFFORTS, Render, Samples, nearest_efforts
from tercet_engine.formats.tool_calls import ToolCallFormat
from tercet_engine.formats.tool_prompt import PROSE, with_tool_prompt
from tercet_engine.formats.tools import Tools
from tercet_engine.types.constraints import Constraint, OneOf, Regex
from tercet_engine.types.errors import InvalidRequestError, LoadError
from tercet_engine.types.options import normalize_keyword
from tercet_engine.types.reasoning import AnswerTags, ReasoningTags

_UNNAMED = "from-template"


@dataclass(frozen=True, kw_only=True)
class ChatFormat:
    name: str
    calls: ToolCallFormat
    """The format that calls are parsed and enforced in."""
    history: HistoryRules
    template_has_tools: bool
    """Whether the template tells the model of tools and of that format. If not, we do."""
    reasoning: ReasoningTags | None
    closing_is_header: bool
    """Whether reasoning is a message of its own, whose closing tag also begins every turn."""
    thinking_switch: Mapping[bool, Mapping[str, Any]]
    """The template's variables for each value of `enable_thinking`."""
    efforts: Mapping[str, str]
    """For each reasoning effort, the nearest that the template takes."""
    delimiters: Delimiters
    answers: Sequence[AnswerTags]
    end_tags: Sequence[str]
    """The added tokens that end a turn. A fine-tune stops with them, whatever its configs say."""
    endings: Sequence[str]
    """Other markup that ends a turn."""
    response_template: Mapping[str, Any] | None = None
    """The checkpoint's description of its replies, if the template did not show its calls."""
    own_history: HistoryRules | None = None
    """Set if only that description can parse the calls that the template writes."""

    @property
    def reasoning_is_irregular(self) -> bool:
        """Whether the response template finds reasoning by a pattern, which cannot be forced."""
        fields = self.response_template["fields"] if self.response_template else ()
        return self.reasoning is None and any(name in fields for name in REASONING_FIELDS)

    def prepare(
        self, chat: Chat, *, constrained: bool, describes_tools: bool = False
    ) -> tuple[Sequence[Message], dict[str, Any]]:
        """The messages and the variables for the template."""
        tools, history, has_tools = chat.tools, self.history, self.template_has_tools
        if self.own_history and not (tools.offered and (constrained or tools.need_grammar)):
            history, has_tools = self.own_history, True
        if history.calls_as_text is known.DESCRIBED and not tools.allowed:
            history = replace(history, calls_as_text=PROSE)
        messages, variables = chat.messages, self._with_thinking(chat.template_kwargs)
        if tools.offered and has_tools and not describes_tools:
            variables["tools"] = [tool.definition() for tool in tools.offered]
        elif tools.allowed:
            messages = with_tool_prompt(messages, tools.offered, self.calls)
        return history.apply(messages), variables

    def _with_thinking(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The variables, with the template's own words for whether to think, and how hard."""
        thinks = given.get("enable_thinking")
        variables = {**(self.thinking_switch[thinks] if isinstance(thinks, bool) else {}), **given}
        effort = str(normalize_keyword(variables.get("reasoning_effort") or ""))
        if effort and thinks is False and self.efforts.get("none") in NO_EFFORTS:
            effort = "none"  # for this template, that is the switch
        if effort in self.efforts:
            variables["reasoning_effort"] = self.efforts[effort]
        return variables

    def reasoning_after(
        self, prompt: str, chat: Chat | None, constraint: Constraint | None
    ) -> ReasoningTags | None:
        """The tags of the reasoning that a reply to this prompt may begin with, if any."""
        tags = self.reasoning
        if chat and chat.continued_text:
            if tags and is_reasoning_after(chat.continued_text, tags):
                return tags._replace(begun=True)
            if constraint or chat.tools.required:
                problem = "messages: a reply that has begun cannot be constrained, or made a call"
                raise InvalidRequestError(problem, "messages")
            return None
        # A text completion is returned unparsed, so its constraint has to hold from the start.
        if not tags or (constraint and not chat):
            return None
        if prompt.rstrip().endswith(tags.opening.rstrip()):
            return tags._replace(begun=True)
        if prompt.rstrip().endswith(tags.closing.rstrip()) and not self.closing_is_header:
            return None
        # A constraint that spells out the opening tag covers the reasoning too.
        text = repr(constraint).replace("\\", "") if isinstance(constraint, Regex | OneOf) else ""
        return None if tags.opening in text else tags

    def reply_format(
        self, chat: Chat | None, reasoning: ReasoningTags | None, constraint: Constraint | None
    ) -> ReplyFormat:
        if chat is None:
            return ReplyFormat(reasoning, self.calls, Tools(), constrained=constraint is not None)
        tools, continued = chat.tools, chat.continued_text
        answers, endings = self.answers, () if constraint else self.endings
        if constraint:  # all that follows the opening is the constraint's, even if it spells a tag
            answers = [tags._replace(closing="") for tags in answers if tags.opening]
        constrained = constraint is not None or tools.need_grammar
        # A constraint leaves no way to garble a header.
        kind = HarmonyReply if self.name == "harmony" and not constraint else ReplyFormat
        return kind(reasoning, self.calls, tools, answers, endings, constrained, continued)

    def parser_config(self, prompt: str, reply: ReplyFormat) -> ParserConfig | None:
        """None if the reply can only be plain text."""
        template, tools = self.response_template, reply.tools
        # We cannot write a grammar for its format, so a constrained reply uses one of ours.
        if template and not reply.constrained:
            parses_calls = self.own_history is not None and CALLS_FIELD in template["fields"]
            if parses_calls or not tools.offered:
                return TemplateConfig(template, prompt, tools)
        return reply if reply.reasoning or reply.answers or reply.endings or tools.offered else None


def is_reasoning_after(reply: str, tags: ReasoningTags) -> bool:
    """Whether this start of a reply leaves the model inside its reasoning."""
    opened = tags.begun or reply.lstrip().startswith(tags.opening.lstrip())
    return opened and tags.closing not in reply


def choose_chat_format(
    render: Render,
    source: str,
    added_tokens: Collection[str],
    response_template: Mapping[str, Any] | None = None,
    wanted: str = "auto",
) -> ChatFormat:
    """From the template, whose text is `source`, or else a table. `wanted` is `--chat-format`."""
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
