"""The formats that have names, for `--chat-format` and for what a template cannot show.

A format need not be listed here to work: `detection.py` finds most from the template alone.
"""

from dataclasses import replace

from tercet_engine.formats.markup import INDEX, WORD
from tercet_engine.formats.tool_calls import KeywordArguments, ToolCallFormat, XmlArguments
from tercet_engine.types.reasoning import AnswerTags, ReasoningTags


def _json_list(opening: str, closing: str = "") -> ToolCallFormat:
    return ToolCallFormat(
        first=f'{opening}[{{"name": "',
        middle='", "arguments": ',
        between='}, {"name": "',
        last=f"}}]{closing}",
    )


def _deepseek(before_name: str, before: str, after: str, separator: str) -> ToolCallFormat:
    begin, end = f"<｜tool▁call▁begin｜>{before_name}", f"{after}<｜tool▁call▁end｜>"
    return ToolCallFormat(
        first=f"<｜tool▁calls▁begin｜>{begin}",
        middle=before,
        between=end + separator + begin,
        last=f"{end}<｜tool▁calls▁end｜>",
    )


DESCRIBED = _json_list("<tool_call>", "</tool_call>")
"""The last resort, which the system prompt describes. SmolLM2 was trained on it."""

CALL_FORMATS = {
    "described": DESCRIBED,
    "hermes": ToolCallFormat(
        first='<tool_call>\n{"name": "',
        middle='", "arguments": ',
        between='}\n</tool_call>\n<tool_call>\n{"name": "',
        last="}\n</tool_call>",
    ),
    "qwen-xml": ToolCallFormat(
        first="<tool_call>\n<function=",
        middle=">\n",
        between="</function>\n</tool_call>\n<tool_call>\n<function=",
        last="</function>\n</tool_call>",
        arguments=XmlArguments("<parameter=", ">\n", "\n</parameter>\n"),
    ),
    "glm": ToolCallFormat(
        first="<tool_call>",
        middle="\n",
        between="</tool_call>\n<tool_call>",
        last="</tool_call>",
        arguments=XmlArguments("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
    ),
    "mistral": ToolCallFormat(
        first="[TOOL_CALLS]",
        middle="[ARGS]",
        between="[TOOL_CALLS]",
        last="",
        other_middles=(f"[CALL_ID]{WORD}[ARGS]",),
    ),
    "mistral-list": _json_list("[TOOL_CALLS]"),
    "llama3": ToolCallFormat(
        first='{"name": "', middle='", "parameters": ', between=None, last="}"
    ),
    "granite": _json_list("<|tool_call|>"),
    "lfm2": ToolCallFormat(
        first="<|tool_call_start|>[",
        middle="",
        between=", ",
        last="]<|tool_call_end|>",
        arguments=KeywordArguments(),
    ),
    "gemma4": ToolCallFormat(
        first="<|tool_call>call:",
        middle="",
        between="<tool_call|><|tool_call>call:",
        last="<tool_call|>",
        arguments=KeywordArguments("{}", ":", ",", '<|"|>'),
        sorts_arguments=True,
    ),
    "deepseek": _deepseek("", "<｜tool▁sep｜>", "", ""),
    "deepseek-r1": _deepseek("function<｜tool▁sep｜>", "\n```json\n", "\n```", "\n"),
    "kimi": ToolCallFormat(
        first="<|tool_calls_section_begin|><|tool_call_begin|>functions.",
        middle=f":{INDEX}<|tool_call_argument_begin|>",
        between="<|tool_call_end|><|tool_call_begin|>functions.",
        last="<|tool_call_end|><|tool_calls_section_end|>",
    ),
    # gpt-oss names the recipient after the channel, and its template before.
    "harmony": ToolCallFormat(
        first=" to=functions.",
        middle="<|channel|>commentary json<|message|>",
        between=None,
        last="",
        other_firsts=("<|channel|>commentary to=functions.", "<|channel|>analysis to=functions."),
        other_middles=(
            " <|constrain|>json<|message|>",
            "<|channel|>commentary <|constrain|>json<|message|>",
            "<|channel|>commentary<|message|>",
            " json<|message|>",
            " code<|message|>",
            "<|message|>",
        ),
    ),
}
CALL_FORMATS["pythonic"] = replace(CALL_FORMATS["lfm2"], first="[", last="]")

# For a template that does not write calls: the texts in its source that give the format away.
HINTS = {
    "kimi": ["<|tool_calls_section_begin|>"],
    "deepseek-r1": ["<｜tool▁sep｜>", "```json"],
    "deepseek": ["<｜tool▁sep｜>"],
    "granite": ["<|tool_call|>", "<|start_of_role|>"],
    "lfm2": ["List of tools: ", "<|im_start|>"],
    "described": ["<tool_call>["],
    "qwen-xml": ["<tool_call>", "<function="],
    "glm": ["<tool_call>", "<arg_key>"],
    "hermes": ["<tool_call>"],
}

_NEXT_MESSAGE = "<|end|><|start|>assistant"
# For a template that does not write reasoning. The closing tag gives the model away.
REASONING_TAGS = (
    ReasoningTags("<think>", "</think>"),
    ReasoningTags("[THINK]", "[/THINK]"),
    ReasoningTags("<seed:think>", "</seed:think>"),
    ReasoningTags("<|inner_prefix|>", "<|inner_suffix|>"),
    ReasoningTags("<|channel>thought", "<channel|>"),
    ReasoningTags("<|START_THINKING|>", "<|END_THINKING|>"),
    ReasoningTags("◁think▷", "◁/think▷"),
    ReasoningTags("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),
)
HARMONY_REASONING = ReasoningTags("<|channel|>analysis<|message|>", _NEXT_MESSAGE)
HARMONY_ANSWERS = (
    AnswerTags("<|channel|>final<|message|>", _NEXT_MESSAGE),
    AnswerTags("<|channel|>final <|constrain|>json<|message|>", _NEXT_MESSAGE),
    AnswerTags("<|channel|>commentary<|message|>", _NEXT_MESSAGE),  # a preamble to a call
)
# Tags that a template's system prompt asks for, and that it does not write itself.
OPTIONAL_ANSWER_TAGS = (
    AnswerTags("<response>", "</response>"),
    AnswerTags("", "[END FINAL RESPONSE]"),
)
