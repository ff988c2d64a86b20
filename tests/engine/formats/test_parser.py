"""From a model's text to its message."""

import json
import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tercet_engine import Reasoning, Text, Tool, ToolCall, ToolCallDelta, Tools
from tercet_engine.formats.known_formats import CALL_FORMATS
from tercet_engine.formats.parser import CutOffCall, ReplyFormat
from tercet_engine.types.pieces import merged
from tercet_engine.types.reasoning import ReasoningTags
from tests.chat_formats import CLOCK, WEATHER, hermes

THOUGHT = ReasoningTags("<think>", "</think>")
TOOLS = Tools([WEATHER, CLOCK])
OSLO, NOW = ToolCall("weather", '{"city": "Oslo"}'), ToolCall("clock", "{}")
EVERY_FORMAT = pytest.mark.parametrize("written", CALL_FORMATS.values(), ids=CALL_FORMATS)


def events(chunks, written=CALL_FORMATS["hermes"], thought=THOUGHT, tools=TOOLS, cut_off=False):
    reader = ReplyFormat(thought, written, tools).parser()
    found = [event for chunk in chunks for event in reader.feed(chunk)]
    return found + reader.finish(cut_off=cut_off)


def read(*arguments, **options):
    whole = (e for e in events(*arguments, **options) if not isinstance(e, ToolCallDelta))
    return merged(Text(e.text) if isinstance(e, CutOffCall) else e for e in whole)


@EVERY_FORMAT
def test_a_thought_and_two_calls_are_read_in_every_format(written):
    calls = [("weather", {"city": "Oslo"}), ("clock", {})]
    apart = "; " if written.name_is_in_json else ""
    text = (
        written.write(calls) if written.between else apart.join(written.write([c]) for c in calls)
    )
    text = f"<think>\nHm.\n</think>\n\n{text}\n"
    assert read([text], written) == read(text, written) == [Reasoning("Hm."), OSLO, NOW]


@EVERY_FORMAT
def test_however_it_is_cut_the_message_is_the_same_and_nothing_is_lost(written):
    call = written.write([("weather", {"city": "Oslo"})])
    markup = [call, call, written.write([("clock", {})]), written.write([("unknown", {})])]
    markup += [written.first, written.middle, written.last, *(written.arguments or ())[:3]]
    markup += ["<think>", "</think>", "weather", "\n", " ", ";", "{", "}", '"', "[]", "NaN"]
    fragments = st.sampled_from(markup) | st.text(max_size=3)
    fragments |= st.integers(1, len(call)).map(lambda end: call[:end])
    calls_seen = []

    @settings(max_examples=150)
    @given(
        st.lists(fragments, max_size=7)
        | st.tuples(fragments, st.just(call))
        | st.tuples(st.just(call), fragments),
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
        elif begun or text.lstrip().startswith(("<think>", "</think>")):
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
        (CALL_FORMATS["hermes"], '<tool_call>{"name": "clock"}', [NOW]),
        (CALL_FORMATS["hermes"], '<tool_call>{"name":"clock","arguments":"{}"}</tool_call>', [NOW]),
        (CALL_FORMATS["llama3"], '{"type": "function", "name": "clock", "parameters": {}}', [NOW]),
        (CALL_FORMATS["mistral"], "[TOOL_CALLS]clock[CALL_ID]a1b2c3d4e[ARGS]{}", [NOW]),
        (
            CALL_FORMATS["mistral-list"],
            '[TOOL_CALLS] [{"name": "clock", "id": "a1b2c3d4e"}]',
            [NOW],
        ),
        (CALL_FORMATS["llama3"], '{"name": "Ann", "age": 5}', None),
        (CALL_FORMATS["llama3"], 'Write {"name": "clock", "parameters": {}}', None),
        (CALL_FORMATS["glm"], "<tool_call>weather\n<arg_key>city</arg_key>Oslo</tool_call>", None),
    ],
)
def test_the_habits_of_real_models(written, text, expected):
    assert read(text, written) == (expected or [Text(text)])


def test_a_call_that_was_cut_off_is_text_even_if_it_would_parse():
    text = "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n"
    assert read(text, CALL_FORMATS["qwen-xml"]) == [OSLO]
    assert read(text, CALL_FORMATS["qwen-xml"], cut_off=True) == [Text(text)]


@pytest.mark.parametrize(
    "written", [CALL_FORMATS["hermes"], CALL_FORMATS["described"], CALL_FORMATS["mistral-list"]]
)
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
    text = CALL_FORMATS["described"].write([("clock", {}), ("weather", {"city": "Oslo"})])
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
    [call] = read(
        [CALL_FORMATS["qwen-xml"].write([("f", {"a": text})])],
        CALL_FORMATS["qwen-xml"],
        tools=tools,
    )
    assert json.loads(call.arguments) == {"a": value}


XML = CALL_FORMATS["qwen-xml"]
LONG = 'line "one"\n' * 9 + "é😀\\"


@EVERY_FORMAT
def test_long_arguments_come_while_they_are_written_and_add_up(written):
    text = written.write([("weather", {"city": LONG})])
    parser, fragments = ReplyFormat(None, written, TOOLS).parser(), []
    for character in text[: len(text) - len(written.last) - 20]:
        fragments += [event.arguments for event in parser.feed(character)]
    assert len("".join(fragments)) > len(LONG) / 2
    *deltas, call = events(text, written)
    assert json.loads(call.arguments) == {"city": LONG}
    assert "".join(delta.arguments for delta in deltas) == call.arguments


@EVERY_FORMAT
def test_the_fragments_of_a_call_that_was_cut_off_never_add_up_to_json(written):
    text = written.write([("weather", {"city": LONG})])
    for length in range(len(text) - 40, len(text)):
        found = events([text[:length]], written, cut_off=True)
        if not any(isinstance(event, ToolCall) for event in found):
            with pytest.raises(json.JSONDecodeError):
                json.loads("".join(e.arguments for e in found if isinstance(e, ToolCallDelta)))
            assert read([text[:length]], written, cut_off=True) == [Text(text[:length])]


@EVERY_FORMAT
def test_an_argument_may_hold_the_closing_tag(written):
    city = f"a {written.last} b"
    [call] = read(written.write([("weather", {"city": city})]), written)
    assert json.loads(call.arguments) == {"city": city}


def test_a_call_that_ends_a_thought_which_was_never_closed_is_a_call():
    call = XML.write([("weather", {"city": "Oslo"})])
    assert read(f"<think>Hm.\n{call}", XML) == [Reasoning("Hm."), OSLO]
    mentioned = f"I could write {call} but will not."
    assert read(f"<think>{mentioned}", XML) == [Reasoning(mentioned)]


def test_an_xml_call_may_lack_its_opening_tag():
    call = XML.write([("weather", {"city": "Oslo"})]).removeprefix("<tool_call>\n")
    assert read(f"Let me see.\n{call}", XML) == [Text("Let me see."), OSLO]
