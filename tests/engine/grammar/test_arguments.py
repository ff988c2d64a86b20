"""A tool's arguments keep to as much of its schema, or its grammar, as can be enforced."""

import json
import re
from dataclasses import replace
from functools import partial

import jsonschema
import pytest

from tercet_engine import Chat, InvalidRequestError, JsonSchema, Tool, Tools, open_engine
from tercet_engine.inputs.renderer import PromptRenderer
from tercet_engine.inputs.tokenizer import Tokenizer
from tests.chat_formats import TEMPLATES, UNLISTED
from tests.helpers import complete, together
from tests.support.scripted import saying, write_model_for

SYNTAXES = {"JSON": TEMPLATES["hermes"], "XML": TEMPLATES["qwen xml"]}
SYNTAXES |= {name: UNLISTED[name] for name in ("Python", "bare keys")}
EACH_SYNTAX = pytest.mark.parametrize("template", SYNTAXES.values(), ids=SYNTAXES)
WORD = {"type": "string", "maxLength": 3}
PAIR = {"type": "array", "items": {"enum": [1, 2]}, "minItems": 2, "maxItems": 2}
ENFORCEABLE = {"properties": {"word": WORD, "pair": PAIR}, "required": ["word", "pair"]}
PATCH = r"""
start: "*** Begin" LF line~1..2 "*** \"End\"" LF?
?line: "+" /.{0,4}/ LF -> added  // a comment with a " in it
%import common.LF
"""


def forcing(tool):
    messages = [{"role": "user", "content": "Go"}]
    return Chat(messages, {"enable_thinking": False}, Tools([tool], required=True, parallel=False))


async def arguments_of(engine, tool, seeds=6):
    ask = partial(complete, engine, forcing(tool), temperature=3, max_tokens=400)
    replies = await together(*(partial(ask, seed=seed) for seed in range(seeds)))
    return [json.loads(reply.parts[0].arguments) for reply in replies]


@EACH_SYNTAX
async def test_only_the_keywords_that_cannot_be_enforced_are_left_out(tmp_path, template, caplog):
    write_model_for(tmp_path, template)
    harder = {"word": WORD | {"pattern": "^(?!x)"}, "pair": PAIR | {"uniqueItems": True}}
    tool = Tool("note", "", ENFORCEABLE | {"properties": harder})
    async with open_engine(tmp_path) as engine:
        for arguments in await arguments_of(engine, tool):
            jsonschema.validate(arguments, ENFORCEABLE)
        with pytest.raises(
            InvalidRequestError, match=r"pattern at properties\.word in the tool note"
        ):
            await complete(engine, forcing(replace(tool, strict=True)))
    [line] = [line for line in caplog.messages if "does not enforce" in line]
    assert "pattern at properties.word" in line
    assert "uniqueItems at properties.pair" in line


async def test_a_response_format_is_relaxed_only_if_it_asks(tiny):
    schema = {"oneOf": [WORD, WORD | {"minLength": 2}], "not": {"const": "x"}}
    async with open_engine(tiny) as engine:
        with pytest.raises(InvalidRequestError, match="oneOf"):
            await complete(engine, "a", constraint=JsonSchema(schema))
        reply = await complete(engine, "a", constraint=JsonSchema(schema, strict=False), seed=1)
    jsonschema.validate(json.loads(reply.text), WORD)


@EACH_SYNTAX
async def test_an_argument_follows_its_tools_grammar(tmp_path, template):
    tokenizer = write_model_for(tmp_path, template)
    schema = {"properties": {"input": {"type": "string"}}, "required": ["input"]}
    tool, patch = Tool("patch", "", schema, grammar=PATCH), '*** Begin\n+a"\\\t\n+b\n*** "End"'
    own_way = PromptRenderer(Tokenizer(tmp_path)).format.calls.write([("patch", {"input": patch})])
    async with open_engine(tmp_path) as engine:
        for arguments in await arguments_of(engine, tool):
            assert re.fullmatch(r'\*{3} Begin\n(\+.{0,4}\n){1,2}\*{3} "End"\n?', arguments["input"])
        with saying(tokenizer, own_way):
            assert await arguments_of(engine, tool, seeds=1) == [{"input": patch}]
        with pytest.raises(InvalidRequestError, match="tools cannot be enforced"):
            await complete(engine, forcing(replace(tool, grammar="start: missing")))


async def test_a_recursive_grammar_is_followed_within_a_json_string(tmp_path):
    write_model_for(tmp_path, SYNTAXES["JSON"])
    schema = {"properties": {"input": {"type": "string"}}}
    tool = Tool("nest", "", schema, grammar=r'start: "(" start ")" | "\"" /[0-9]/ "\n"')
    async with open_engine(tmp_path) as engine:
        found = [arguments["input"] for arguments in await arguments_of(engine, tool)]
    assert all(re.fullmatch(r'\(*"\d\n\)*', t) and t.count("(") == t.count(")") for t in found)
    assert any("(" in text for text in found)


TEXT, NULL = {"type": "string"}, {"type": "null"}
POINT = {"type": "object", "properties": {"x": TEXT, "y": {"type": "boolean"}}}
COMMON = {
    "a": ({"anyOf": [{"type": "string", "enum": ["x", "y"]}, NULL]}, "y"),
    "b": ({"type": ["integer", "null"]}, None),
    "c": ({"allOf": [{"$ref": "#/$defs/Text"}]}, "123"),
    "d": (
        {"type": "array", "items": {"$ref": "#/$defs/Point"}, "minItems": 1},
        [{"x": "1", "y": True}],
    ),
    "e": ({}, [1, "a"]),
    "f": (TEXT | {"minLength": 1}, '"use strict"'),
    "g": ({"$ref": "#/properties/b"}, 2),
    "h": (TEXT, "a</parameter>b"),
}


@EACH_SYNTAX
async def test_a_strict_tool_admits_the_formats_own_spelling_of_common_schemas(tmp_path, template):
    tokenizer = write_model_for(tmp_path, template)
    properties, values = ({key: both[i] for key, both in COMMON.items()} for i in (0, 1))
    schema = {"properties": properties, "$defs": {"Text": TEXT, "Point": POINT}}
    own_way = PromptRenderer(Tokenizer(tmp_path)).format.calls.write([("f", values)])
    async with open_engine(tmp_path) as engine:
        with saying(tokenizer, own_way):
            assert await arguments_of(engine, Tool("f", "", schema, True), seeds=1) == [values]


@EACH_SYNTAX
async def test_one_tools_grammar_leaves_anothers_arguments_free(tmp_path, template):
    tokenizer = write_model_for(tmp_path, template)
    patch = Tool("patch", "", {"properties": {"input": TEXT}}, grammar=PATCH)
    shell = Tool("shell", "", {"properties": {"folder": TEXT, "command": TEXT}})
    values = {"command": "ls", "folder": "/x", "more": [{"x": "1"}]}
    own_way = PromptRenderer(Tokenizer(tmp_path)).format.calls.write([("shell", values)])
    chat = replace(forcing(shell), tools=Tools([patch, shell]))
    async with open_engine(tmp_path) as engine:
        with saying(tokenizer, own_way):
            assert json.loads((await complete(engine, chat)).parts[0].arguments) == values
