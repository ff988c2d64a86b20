"""A model's chat format: how a chat is given to its template, and how its replies are read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tercet_engine.formats.chat import Chat, Message
from tercet_engine.formats.delimiters import Delimiters
from tercet_engine.formats.efforts import NO_EFFORTS
from tercet_engine.formats.harmony import HarmonyReply
from tercet_engine.formats.history import HistoryRules
from tercet_engine.formats.known_formats import DESCRIBED
from tercet_engine.formats.parser import ParserConfig, ReplyFormat
from tercet_engine.formats.response_template import CALLS_FIELD, REASONING_FIELDS, TemplateConfig
from tercet_engine.formats.tool_calls import ToolCallFormat
from tercet_engine.formats.tool_prompt import PROSE, with_tool_prompt
from tercet_engine.formats.tools import Tools
from tercet_engine.types.constraints import Constraint, OneOf, Regex
from tercet_engine.types.errors import InvalidRequestError
from tercet_engine.types.options import normalize_keyword
from tercet_engine.types.reasoning import AnswerTags, ReasoningTags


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
        if history.calls_as_text is DESCRIBED and not tools.allowed:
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
