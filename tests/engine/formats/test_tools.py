"""Tools and reasoning, from the chat template to the reply's parts."""

import json
from dataclasses import replace
from functools import partial

import jsonschema
import pytest

from tercet_engine import Chat, JsonSchema, Reasoning, Text, Tool, ToolCall, Tools, open_engine
from tercet_engine.formats.history import HistoryRules
from tercet_engine.formats.known_formats import CALL_FORMATS
from tercet_engine.inputs.renderer import PromptRenderer
from tercet_engine.inputs.tokenizer import Tokenizer
from tests.chat_formats import (
    CLOCK,
    OPENS_A_THOUGHT,
    TEMPLATES,
    WEATHER,
    hermes,
    template_with,
    write_marked_model,
)
from tests.helpers import complete, together
from tests.support.tiny_model import TEMPLATE

NAMES = ["hermes", "qwen-xml", "glm", "glm", "mistral-list", "mistral", "llama3"]
FORMATS = dict(zip(TEMPLATES, NAMES, strict=True)) | {"none": "described"}
ASK = [{"role": "user", "content": "Weather?"}]
OSLO, NOW = ToolCall("weather", '{"city": "Oslo"}'), ToolCall("clock", "{}")
PLAN = Tool(
    "plan",
    parameters={
        "type": "object",
        "properties": {
            "unit": {"enum": ["c", "f"]},
            "code": {"type": "string", "pattern": "^[0-9]{2}$"},
            "at": {"$ref": "#/$defs/Point"},
            "quiet": {"type": "boolean"},
        },
        "required": ["unit", "code", "at"],
        "$defs": {"Point": {"type": "array", "items": {"enum": [1, 2]}, "maxItems": 2}},
    },
    strict=True,
)


def chat(*tools, messages=ASK, **options):
    return Chat(messages, tools=Tools(tools, **options))


def call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


@pytest.mark.parametrize("name", FORMATS)
async def test_each_format_is_found_written_read_and_enforced(marked, script, name):
    template = TEMPLATES.get(name, TEMPLATE)
    written = PromptRenderer(Tokenizer(marked), template).format.calls
    async with open_engine(marked, chat_template=template) as engine:
        assert engine.chat_format == FORMATS[name]
        # A model with random weights calls nothing unless it is made to.
        forced = chat(PLAN, CLOCK, required=True)
        ask = partial(complete, engine, forced, temperature=5, max_thinking_tokens=4)
        replies = await together(*(partial(ask, seed=seed) for seed in range(12)))
        assert {reply.end for reply in replies} == {("tool_calls", None)}
        calls = [p for reply in replies for p in reply.parts if not isinstance(p, Reasoning)]
        assert {c.name for c in calls} == {"plan", "clock"}
        for made in calls:
            schema = PLAN.parameters if made.name == "plan" else {"const": {}}
            jsonschema.validate(json.loads(made.arguments), schema)

        # What the model would write by itself passes with no grammar, and through one.
        wanted = [("weather", {"city": "Oslo"}), ("clock", {})][: 2 if written.between else 1]
        script(written.write(wanted))
        for tool in WEATHER, replace(WEATHER, strict=True):
            reply = await complete(engine, chat(tool, CLOCK), temperature=0)
            assert (reply.parts, reply.end[0]) == ([OSLO, NOW][: len(wanted)], "tool_calls")

        # Free text passes too, and a strict tool cannot be called wrongly.
        script('{"a": 1}')
        for only in None, []:
            assert (await complete(engine, chat(PLAN, only=only))).parts == [Text('{"a": 1}')]
        script(written.write([("plan", {"unit": "kelvin"})]))
        [made] = (await complete(engine, chat(PLAN, parallel=False), seed=1, max_tokens=900)).parts
        jsonschema.validate(json.loads(made.arguments), PLAN.parameters)

        # Nor does a schema that the format cannot enforce cost a tool its arguments.
        script(written.write([("weather", {"city": "5"})]))
        by_reference = {"$ref": "#/$defs/City", "$defs": {"City": WEATHER.parameters}}
        for schema in by_reference, {"additionalProperties": {"type": "string"}}:
            reply = await complete(engine, chat(Tool("weather", "", schema), PLAN))
            assert reply.parts == [ToolCall("weather", '{"city": "5"}')]
        only_clock = Chat(ASK, {"enable_thinking": False}, Tools([CLOCK], True, parallel=False))
        assert (await complete(engine, only_clock, min_tokens=50)).parts == [NOW]

        calls = [call("call_a", "weather", '{"city":"Oslo"}'), call("call_b", "clock", "")]
        results = [("call_b", "noon"), ("call_a", "sunny")]
        history = [*ASK, {"role": "assistant", "content": None, "tool_calls": calls}]
        history += [{"role": "tool", "tool_call_id": i, "content": text} for i, text in results]
        prompt = await engine.detokenize(await engine.tokenize(chat(WEATHER, messages=history)))
    assert written.write([("weather", {"city": "Oslo"})]).removesuffix(written.last) in prompt
    assert all(text in prompt for text in ("Get the weather.", "clock", "sunny", "noon"))
    assert prompt.index("sunny") < prompt.index("noon")  # in the order of their calls
    if written.between is None:
        assert prompt.index("Oslo") < prompt.index("sunny") < prompt.index("clock")


async def test_the_start_of_a_forced_call_costs_no_steps(tiny):
    async with open_engine(tiny) as engine:
        forced = chat(CLOCK, required=True, parallel=False)
        reply = await complete(engine, forced, seed=1)  # by chance, it could indent its JSON
        assert (reply.parts, reply.end) == ([NOW], ("tool_calls", None))
        assert reply.usage.completion_tokens < len("{}}]</tool_call>") + 3
        assert reply.usage.prompt_tokens == len(await engine.tokenize(forced))


async def test_a_schema_that_is_not_strict_never_fails_a_forced_call(marked, script):
    properties = {"city": {"type": "string", "pattern": "(?!x)"}, "n": {"uniqueItems": True}}
    script(f"<think></think>{hermes('weather', city='Oslo')}")
    async with open_engine(marked) as engine:
        loose = Tool("weather", "", {"properties": properties})
        assert (await complete(engine, chat(loose, required=True))).parts == [OSLO]


async def test_an_xml_value_cannot_smuggle_in_another_argument(marked, script):
    value = "a</parameter><parameter=other>b"
    script(CALL_FORMATS["qwen-xml"].write([("weather", {"city": value})]))
    async with open_engine(marked, chat_template=TEMPLATES["qwen xml"]) as engine:
        reply = await complete(engine, chat(replace(WEATHER, strict=True)), seed=1, max_tokens=99)
    [made] = reply.parts
    assert list(json.loads(made.arguments)) == ["city"]


def test_a_user_does_not_speak_after_a_result_in_mistrals_formats():
    messages = [{"role": "tool", "content": "sunny"}, {"role": "user", "content": "So?"}]
    [result] = HistoryRules(user_after_result=False).apply(messages)
    assert (result["role"], result["content"]) == ("tool", "sunny\n\nSo?")


async def test_a_stop_string_is_only_for_the_answer(marked, script):
    script(f"<think>a\n\nb</think>\n\nSee:{hermes('weather', city='Oslo')}So.\n\nMore")
    async with open_engine(marked) as engine:
        reply = await complete(engine, chat(WEATHER), stop=["\n\n", "Oslo", ":)"])
    assert reply.parts == [Reasoning("a\n\nb"), Text("See:"), OSLO, Text("So.")]


async def test_calls_keep_to_what_is_allowed(marked, script):
    script(f"{hermes('clock')}\n{hermes('clock')}")
    async with open_engine(marked) as engine:
        one = await complete(engine, chat(CLOCK, parallel=False))
        assert (one.parts, one.end[0]) == ([NOW], "tool_calls")
        assert one.token_ids == await engine.tokenize(hermes("clock"))
        cut = await complete(engine, chat(CLOCK), max_tokens=len(one.token_ids) + 5)
        assert (cut.parts[0], type(cut.parts[1]), cut.end[0]) == (NOW, Text, "length")
        other = await complete(engine, chat(CLOCK, PLAN, only=["plan"], parallel=False), seed=1)
        assert [part.name for part in other.parts] == ["plan"]
        either = await complete(engine, chat(CLOCK), constraint=JsonSchema({"const": 1}))
        assert either.parts == [NOW, NOW]
        script("1")
        assert (
            await complete(engine, chat(CLOCK), constraint=JsonSchema({"const": 1}))
        ).text == "1"


@pytest.mark.parametrize("tags", ["tokens", "spelled out"])
async def test_a_thought_is_capped_and_a_constraint_holds_after_it(marked, tiny, tags, loop):
    model, form = marked if tags == "tokens" else tiny, JsonSchema({"enum": [{"a": 1}]})
    async with open_engine(model, chat_template=OPENS_A_THOUGHT, speculate="ngram") as engine:
        for seed, budget in enumerate([0, 1, 7, 20]):
            reply = await complete(
                engine, Chat(ASK), seed=seed, max_thinking_tokens=budget, constraint=form
            )
            assert (json.loads(reply.text), reply.end) == ({"a": 1}, ("stop", None))
            # A character that has begun is finished first.
            assert reply.usage.reasoning_tokens <= budget + 3
        assert reply.usage.reasoning_tokens > 7
        assert [type(part) for part in reply.parts] == [Reasoning, Text]


async def test_the_prompt_says_whether_a_thought_has_begun(marked, script):
    script("a b c d</think>Yes.")
    started = [*ASK, {"role": "assistant", "content": "<think>So"}]
    async with open_engine(marked) as engine:
        assert (await complete(engine, Chat(ASK))).parts == [Text("a b c d</think>Yes.")]
        reply = await complete(engine, Chat(started, {"continue_final_message": True}))
        assert reply.parts == [Reasoning("a b c d"), Text("Yes.")]
        assert reply.usage.reasoning_tokens == len(await engine.tokenize("a b c d"))
        script("<think>xxxxxx")
        capped = await complete(engine, Chat(ASK), max_thinking_tokens=3)
        assert capped.parts == [Reasoning("xx"), Text("xxx")]
        assert (await complete(engine, "A text")).text == "<think>xxxxxx"


async def test_a_checkpoints_own_response_template_is_used(tmp_path, script):
    calls = {
        "open_pattern": r"CALL (?P<name>\w+)",
        "close": ";",
        "content": "json",
        "repeats": True,
    }
    calls["transform"] = {"function": {"name": "{name}", "arguments": "{content}"}}
    thinking = {"open": "<|thought|>", "close": "<|/thought|>"}
    fields = {"thinking": thinking, "tool_calls": calls, "content": {"close": "<|im_end|>"}}
    model = write_marked_model(
        tmp_path,
        template_with("CALL {{ f.name }} {{ f.arguments | tojson }};", "<|thought|>"),
        response_template={"start_anchor": "<|im_start|>assistant\n", "fields": fields},
    )
    async with open_engine(model) as engine:
        # It has no grammar, so a call that is forced is described and made in our format.
        forced = await complete(engine, chat(CLOCK, required=True), max_thinking_tokens=0, seed=1)
        assert forced.parts[0] == NOW
        script('Hm.<|/thought|>Well. CALL weather {"city": "Oslo"};CALL clock {;')
        reply = await complete(engine, chat(WEATHER, CLOCK))
    assert reply.parts == [Reasoning("Hm."), Text("Well."), OSLO, Text("CALL clock {;")]
