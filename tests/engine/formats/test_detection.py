"""A template's own format is found, read and enforced, through a running engine."""

import json
import logging
from contextlib import asynccontextmanager
from functools import partial

import pytest

from tercet_engine import (
    Chat,
    JsonSchema,
    LoadError,
    Reasoning,
    Text,
    Tool,
    ToolCall,
    Tools,
    open_engine,
)
from tests.chat_formats import CITY, TEMPLATES, UNLISTED, WEATHER
from tests.helpers import complete
from tests.support.scripted import saying, write_model_for
from tests.support.template_checks import check
from tests.support.tiny_model import TEMPLATE

ASK = [{"role": "user", "content": "Weather?"}]
OSLO = ToolCall("weather", '{"city": "Oslo"}')


@pytest.fixture
def speaking(tmp_path):
    @asynccontextmanager
    async def open_for(template, **options):
        tokenizer = write_model_for(tmp_path, template)
        async with open_engine(tmp_path, **options) as engine:
            yield engine, partial(saying, tokenizer)

    return open_for


async def prompt_of(engine, chat):
    return await engine.detokenize(await engine.tokenize(chat))


@pytest.mark.parametrize("name", UNLISTED)
async def test_a_format_that_no_table_lists_is_spoken(name):
    assert await check(UNLISTED[name]) == ("harmony" if name == "channels" else "from-template", {})


async def test_the_report_names_what_is_wrong():
    forgetful = TEMPLATE.replace("in messages", "in messages[-1:]")
    assert "no 'Rule0'" in (await check(forgetful))[1]["history"]


@pytest.mark.parametrize("strict", [False, True])
async def test_gpt_oss_writes_a_call_otherwise_than_its_template(speaking, strict):
    message = "<|channel|>{}<|message|>{}".format
    turns = [
        message("analysis", "Hm."),
        message("commentary", "One moment."),
        message("commentary to=functions.weather <|constrain|>json", '{"city": "Oslo"}<|call|>'),
    ]
    tools = Tools([Tool("weather", "", CITY, strict)])
    async with speaking(UNLISTED["channels"]) as (engine, says):
        with says("<|end|><|start|>assistant".join(turns)):
            reply = await complete(engine, Chat(ASK, tools=tools))
        assert reply.parts == [Reasoning("Hm."), Text("One moment."), OSLO]
        with says(f"{turns[0]}<|end|><|start|>assistant{message('final', '7')}"):
            reply = await complete(engine, Chat(ASK), constraint=JsonSchema({"const": 7}))
        assert reply.parts == [Reasoning("Hm."), Text("7")]


@pytest.mark.parametrize(("switch", "off"), [("thinking", "false"), ("thinking_budget", "eq 0")])
async def test_thinking_is_turned_off_by_the_templates_own_variable(speaking, switch, off):
    template = TEMPLATE + f"<think>{{% if {switch} is {off} %}}</think>{{% endif %}}"
    async with speaking(template) as (engine, _):
        assert (await prompt_of(engine, Chat(ASK))).endswith("<think>")
        quiet = Chat(ASK, {"enable_thinking": False})
        assert (await prompt_of(engine, quiet)).endswith("<think></think>")


async def test_a_command_that_the_template_takes_out_stays_in_the_system_message(speaking):
    template = (
        "{% if messages[0].role == 'system' and '/quiet' in messages[0].content %}QUIET{% endif %}"
        + TEMPLATE.replace("message.content", "message.content.replace('/quiet', '')")
    )
    async with speaking(template) as (engine, _):
        chat = Chat([{"role": "system", "content": "Be brief. /quiet"}, *ASK])
        assert (await prompt_of(engine, chat)).startswith("QUIET<|im_start|>system\nBe brief.")


async def test_the_described_format_adds_no_instruction_to_a_result(speaking):
    call = {"id": "a", "function": {"name": "weather", "arguments": OSLO.arguments}}
    result = {"role": "tool", "tool_call_id": "a", "content": "sunny"}
    chat = Chat([*ASK, {"role": "assistant", "tool_calls": [call]}, result], tools=Tools([WEATHER]))
    async with speaking(TEMPLATE) as (engine, _):
        assert engine.chat_format == "described"
        assert "returned: sunny<|im_end|>" in await prompt_of(engine, chat)


async def test_a_flag_overrides_the_format_and_the_log_names_it(speaking, caplog):
    caplog.set_level(logging.INFO, "tercet_engine")
    call = "<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>"
    chat = Chat(ASK, tools=Tools([WEATHER]))
    async with speaking(TEMPLATES["hermes"], chat_format="qwen-xml") as (engine, says):
        assert "<function=tool_name>" in await prompt_of(engine, chat)
        with says(f"<tool_call>\n{call}\n</tool_call>"):
            assert (await complete(engine, chat)).parts == [OSLO]
    assert "chat format: qwen-xml" in caplog.text
    with pytest.raises(LoadError, match=r"no chat format 'hermez'.* hermes"):
        async with speaking(TEMPLATE, chat_format="hermez"):
            pass


async def test_tools_are_described_if_the_template_fails_on_their_schema(speaking):
    picky = "{{ raise_exception('no') if 'city' in tools | string }}"
    async with speaking(picky + TEMPLATES["hermes"]) as (engine, _):
        prompt = await prompt_of(engine, Chat(ASK, tools=Tools([WEATHER])))
    assert "You can call functions" in prompt
    assert json.dumps(CITY) in prompt


STRICT = """
{% set ns = namespace(open=0, last='assistant') %}
{% for m in messages if m.role != 'system' %}
{% set unpaired = (m.role == 'tool') != (ns.open > 0) %}
{% set odd = m.role == 'assistant' and (ns.last == m.role or not (m.content or m.tool_calls)) %}
{{ raise_exception('untidy') if unpaired or odd }}
{% set ns.open = ns.open - 1 if m.role == 'tool' else m.tool_calls | default([]) | length %}
{% set ns.last = m.role %}
{% endfor %}
"""


@pytest.mark.parametrize("history", ["ur", "uar", "ucu", "au", "ueu", "uacr", "ucsr", "cr"])
async def test_a_trimmed_or_interrupted_history_reaches_a_strict_template(speaking, history):
    roles = {"u": "user", "s": "system", "r": "tool"}
    messages = [
        {"role": roles.get(kind, "assistant"), "content": f"text{index}" * (kind != "e")}
        | ({"tool_calls": [{"id": "a", "function": {"name": "weather"}}]} if kind == "c" else {})
        for index, kind in enumerate(history)
    ]
    async with speaking(STRICT + TEMPLATES["hermes"]) as (engine, _):
        prompt = await prompt_of(engine, Chat(messages, tools=Tools([WEATHER])))
    assert all(message["content"] in prompt for message in messages)


async def test_no_header_is_left_in_a_reply_wherever_it_is_cut_off(speaking):
    text = "<|channel|>analysis<|message|>1<|end|><|start|>assistant<|channel|>final<|message|>2"
    async with speaking(UNLISTED["channels"]) as (engine, says):
        with says(text):
            for limit in range(1, len(await engine.tokenize(text)) + 1):
                parts = (await complete(engine, Chat(ASK), max_tokens=limit)).parts
                assert parts == [Reasoning("1"), Text("2")][: len(parts)]
    assert len(parts) == 2


async def test_an_answer_that_was_begun_loses_its_closing_tag(speaking):
    wrapped = "{{ '<|say_start|>%s<|say_end|>' % message.content if message.role == 'assistant'"
    template = TEMPLATE.replace("{{ message.content", f"{wrapped} else message.content")
    begun = Chat([*ASK, {"role": "assistant", "content": "Su"}], {"continue_final_message": True})
    async with speaking(template) as (engine, says):
        with says("nny.<|say_end|>"):
            assert (await complete(engine, begun)).text == "nny."
