"""From a model's text to its message."""

import json
import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tercet_engine import Reasoning, Text, Tool, ToolCall, Tools
from tercet_engine.formats import tool_calls as formats
from tercet_engine.formats.parser import OutputParser, ParserConfig
from tercet_engine.types.pieces import merged
from tercet_engine.types.reasoning import ReasoningTags
from tests.chat_formats import CLOCK, WEATHER, hermes

THOUGHT = ReasoningTags("<think>", "</think>")
TOOLS = Tools([WEATHER, CLOCK])
OSLO, NOW = ToolCall("weather", '{"city": "Oslo"}'), ToolCall("clock", "{}")
EVERY_FORMAT = pytest.mark.parametrize(
    "written", [*formats.KNOWN_FORMATS, formats.FALLBACK_FORMAT], ids=lambda written: written.first
)


def read(chunks, written=formats.HERMES, thought=THOUGHT, tools=TOOLS, cut_off=False):
    reader = OutputParser(ParserConfig.of(thought, written, tools))
    parts = [part for chunk in chunks for part in reader.feed(chunk)]
    return merged(parts + reader.finish(cut_off=cut_off))


@EVERY_FORMAT
def test_a_thought_and_two_calls_are_read_in_every_format(written):
    calls = [("weather", {"city": "Oslo"}), ("clock", {})]
    text = written.write(calls) if written.between else "; ".join(written.write([c]) for c in calls)
    text = f"<think>\nHm.\n</think>\n\n{text}\n"
    assert read([text], written) == read(text, written) == [Reasoning("Hm."), OSLO, NOW]


@EVERY_FORMAT
def test_however_it_is_cut_the_message_is_the_same_and_nothing_is_lost(written):
    call = written.write([("weather", {"city": "Oslo"})])
    markup = [call, call, written.write([("clock", {})]), written.write([("unknown", {})])]
    markup += [written.first, written.middle, written.last, *(written.argument or ())]
    markup += ["<think>", "</think>", "weather", "\n", " ", ";", "{", "}", '"', "[]", "NaN"]
    fragments = st.sampled_from(markup) | st.text(max_size=3)
    fragments |= st.integers(1, len(call)).map(lambda end: call[:end])
    calls_seen = []

    @settings(max_examples=150)
    @given(
        st.lists(fragments, max_size=7) | st.tuples(fragments, st.just(call)),
        st.booleans(),
        st.booleans(),
        st.randoms(),
    )
    def check(fragments, begun, cut_off, random):
        text, thought = "".join(fragments), THOUGHT._replace(begun=begun)
        cuts = sorted(random.choices(range(len(text) + 1), k=4))
        chunks = [text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)]
        whole = read([text], written, thought, cut_off=cut_off)
        assert read(chunks, written, thought, cut_off=cut_off) == whole
        assert read(text, written, thought, cut_off=cut_off) == whole
        if any(isinstance(part, ToolCall) for part in whole):
            calls_seen.append(text)
        elif begun or text.lstrip().startswith("<think>"):
            kept = "".join(part.text for part in whole)
            assert re.sub(r"</?think>|\s", "", kept) == re.sub(r"</?think>|\s", "", text)
        else:
            assert "".join(part.text for part in whole) == text

    check()
    assert len(calls_seen) >= 5


@pytest.mark.parametrize(
    ("text", "begun", "expected"),
    [
        ("\n<think>a</think>\n\nb", False, [Reasoning("a"), Text("b")]),
        ("a\n</think>\n\n    b\n", True, [Reasoning("a"), Text("    b\n")]),
        ("<think>\n\n</think>\n\nb", False, [Text("b")]),
        ("<think>never closed", False, [Reasoning("never closed")]),
        ("cut off </thi", True, [Reasoning("cut off </thi")]),
        ("the tag <think>x</think>", False, [Text("the tag <think>x</think>")]),
        (f"<think>{hermes('clock')}</think>", False, [Reasoning(hermes("clock"))]),
        (f"Let me see.\n\n{hermes('clock')}", False, [Text("Let me see."), NOW]),
    ],
)
def test_each_kind_of_thought_is_defined(text, begun, expected):
    assert read(text, thought=THOUGHT._replace(begun=begun)) == expected


@pytest.mark.parametrize(
    "body",
    [
        '{"name": "weather", "arguments": {"city": }}',
        '{"arguments": {}}',
        '{"name": "nobody", "arguments": {}}',
        '{"name": ["weather"]}',
        '{"name": "weather", "arguments": [1]}',
        '{"name": "weather", "arguments": {"city": NaN}}',
        "[]",
        "[" * 5000,
    ],
    ids=lambda body: body[:40],
)
def test_a_call_that_does_not_parse_is_text_and_spoils_no_other(body):
    bad = f"<tool_call>{body}</tool_call>"
    assert read([bad + hermes("clock")]) == [Text(bad), NOW]


@pytest.mark.parametrize(
    ("written", "text", "expected"),
    [
        (formats.HERMES, '<tool_call>{"name": "clock"}', [NOW]),
        (formats.HERMES, '<tool_call>{"name":"clock","arguments":"{}"}</tool_call>', [NOW]),
        (formats.LLAMA, '{"type": "function", "name": "clock", "parameters": {}}', [NOW]),
        (formats.MISTRAL, "[TOOL_CALLS]clock[CALL_ID]a1b2c3d4e[ARGS]{}", [NOW]),
        (formats.MISTRAL_LIST, '[TOOL_CALLS] [{"name": "clock", "id": "a1b2c3d4e"}]', [NOW]),
        (formats.LLAMA, '{"name": "Ann", "age": 5}', None),
        (formats.LLAMA, 'Write {"name": "clock", "parameters": {}}', None),
        (formats.GLM, "<tool_call>weather\n<arg_key>city</arg_key>Oslo</tool_call>", None),
    ],
)
def test_the_habits_of_real_models(written, text, expected):
    assert read(text, written) == (expected or [Text(text)])


def test_a_call_that_was_cut_off_is_text_even_if_it_would_parse():
    text = "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n"
    assert read(text, formats.QWEN_XML) == [OSLO]
    assert read(text, formats.QWEN_XML, cut_off=True) == [Text(text)]


@pytest.mark.parametrize("written", [formats.HERMES, formats.FALLBACK_FORMAT, formats.MISTRAL_LIST])
def test_wherever_a_reply_is_cut_off_the_calls_that_are_whole_stand(written):
    text = written.write([("weather", {"city": "Oslo"}), ("clock", {})])
    ends = [text.index('"Oslo"}}') + 8, text.index("{}}") + 3]
    for length in range(1, len(text)):
        parts = read([text[:length]], written, cut_off=True)
        whole = sum(length >= end for end in ends)
        assert parts[:whole] == [OSLO, NOW][:whole]
        assert all(
            text[:length].rstrip(", \n").endswith(p.text.rstrip(", \n")) for p in parts[whole:]
        )
        assert whole < 2 or len(parts) == 2


def test_without_parallel_calls_only_the_first_is_read():
    text = formats.FALLBACK_FORMAT.write([("clock", {}), ("weather", {"city": "Oslo"})])
    assert read([text + "More."], tools=replace(TOOLS, parallel=False)) == [NOW]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "5", "5"),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        ({"type": "string"}, "  indented\n", "  indented\n"),
        ({"type": "string", "pattern": r"\d+"}, "5", "5"),
        ({"type": "string", "pattern": r"\d+"}, '"5"', "5"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "integer"}, "5", 5),
        ({"type": "integer"}, "five", "five"),
        ({"type": "boolean"}, "True", True),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"$ref": "#/$defs/Point"}, '{"x": 1}', {"x": 1}),
        ({"$ref": "#/$defs/Loop"}, "[1]", [1]),
    ],
)
def test_an_xml_argument_has_the_type_that_its_schema_gives_it(schema, text, value):
    definitions = {"Point": {"type": "object"}, "Loop": {"$ref": "#/$defs/Loop"}}
    tools = Tools([Tool("f", "", {"properties": {"a": schema}, "$defs": definitions})])
    [call] = read([formats.QWEN_XML.write([("f", {"a": text})])], formats.QWEN_XML, tools=tools)
    assert json.loads(call.arguments) == {"a": value}
