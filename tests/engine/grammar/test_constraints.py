import json
import re
from functools import partial

import jsonschema
import psutil
import pytest
import trio

from tercet_engine import Chat, InvalidRequestError, JsonSchema, OneOf, Regex, open_engine
from tercet_engine.grammar import compiler
from tercet_engine.runtime.runner import ModelRunner
from tests.helpers import complete, together, until

SHORT = {"type": "string", "maxLength": 6}
SCHEMAS = [
    {
        "type": "object",
        "properties": {"a": SHORT},
        "required": ["a"],
        "additionalProperties": False,
    },
    {"type": "array", "items": {"type": "integer", "minimum": -5, "maximum": 300}, "maxItems": 4},
    {"$schema": "http://json-schema.org/draft-07/schema#", "enum": ["é😀", None, {"k": [1.5]}]},
    {"anyOf": [{"type": "string", "format": "date"}, {"type": "string", "pattern": "^a/b{2}$"}]},
    {
        "$ref": "#/$defs/tree",
        "$defs": {"tree": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 1}},
    },
]
REPEATS = Regex("((the quick fox, ){3}[a-z]){4}")


async def test_every_reply_that_stops_validates(tiny):
    async with open_engine(tiny) as engine:
        for schema in SCHEMAS:
            ask = partial(complete, engine, "a", temperature=20, constraint=JsonSchema(schema))
            replies = await together(*(partial(ask, seed=seed) for seed in range(20)))
            assert {reply.end for reply in replies} == {("stop", None)}
            assert len({reply.text for reply in replies}) > 2
            for reply in replies:
                jsonschema.validate(json.loads(reply.text), schema)
        for seed in range(8):
            reply = await complete(engine, "a", seed=seed, constraint=Regex(r"\d{2}/[\n\\]é"))
            assert re.fullmatch(r"[0-9]{2}/[\n\\]é", reply.text)
            texts = ["yes", "yes, but", 'a "b"\x7f', "<|im_end|>"]
            assert (await complete(engine, "a", seed=seed, constraint=OneOf(texts))).text in texts


async def test_a_reply_is_the_same_with_neighbours_overlap_drafts_and_faults(
    tiny, loop, steps, monkeypatch
):
    def ask(engine):
        forms = [REPEATS, None, JsonSchema(SCHEMAS[1]), REPEATS, REPEATS]
        options = [
            {"seed": s, "constraint": form, "max_tokens": 90} for s, form in enumerate(forms)
        ]
        return [partial(complete, engine, "the fox", **its) for its in options]

    async with open_engine(tiny, overlap=False) as engine:
        alone = [(await reply()).token_ids for reply in ask(engine)]
    collect, counter = ModelRunner.collect, iter(range(10**6))

    def fails_now_and_then(runner):
        chunks, result = runner._in_flight[0].chunks, collect(runner)
        if next(counter) % 17 == 5 and len(chunks) > 1:  # after the grammars have moved on
            raise RuntimeError("a fault")
        return result

    monkeypatch.setattr(ModelRunner, "collect", fails_now_and_then)
    async with open_engine(tiny, speculate="ngram", kv_cache_tokens=96) as engine:
        assert [(await reply()).token_ids for reply in ask(engine)] == alone

        async def hold_until_all_are_in():
            with steps.held():
                await until(lambda: len(engine._core.leases._leases) == len(alone))

        _, *replies = await together(hold_until_all_are_in, *ask(engine))
        assert [reply.token_ids for reply in replies] == alone
        statistics = engine.statistics()
        assert statistics.preemptions > 0
        assert 0 < statistics.accepted_tokens < statistics.drafted_tokens
        await until(lambda: not engine._core.leases._loop._runner._matchers._matchers)


async def test_stop_means_that_the_form_is_complete(tiny):
    async with open_engine(tiny) as engine:
        ask = partial(complete, engine, "a", seed=1, constraint=JsonSchema({"const": [1, 2]}))
        whole = await ask()
        exact = await ask(max_tokens=len(whole.token_ids))
        assert (exact.text, exact.end) == (whole.text, ("stop", None))
        assert (await ask(max_tokens=len(whole.token_ids) - 1)).end == ("length", None)
        assert (await ask(ignore_eos=True, min_tokens=50)).text == whole.text
        assert (await ask(stop="2")).end == ("length", "2")
        assert (await ask(stop_token_ids=whole.token_ids[-1:])).end[0] == "length"


async def test_text_that_spells_a_token_and_a_very_wide_object_can_be_enforced(marked):
    chat = Chat([{"role": "user", "content": "a"}])
    keys = {f"k{i}": {"const": 1} for i in range(600)}
    wide = {
        "properties": keys,
        "required": ["k599"],
        "additionalProperties": False,
        "type": "object",
    }
    async with open_engine(marked) as engine:
        for text in "see <tool_call> and [ARGS] or <|im_start|>", "<think>a</think>b":
            for form in OneOf([text]), Regex(re.escape(text).replace("\\ ", " ")):
                reply = await complete(engine, chat, constraint=form, max_thinking_tokens=0)
                assert (reply.text, reply.end) == (text, ("stop", None))
        reply = await complete(engine, "a", constraint=JsonSchema(wide), seed=1)
        jsonschema.validate(json.loads(reply.text), wide)
        begun = Chat([{"role": "assistant", "content": "{"}], {"continue_final_message": True})
        with pytest.raises(InvalidRequestError, match="has begun"):
            await complete(engine, begun, constraint=JsonSchema({}))


async def test_whitespace_cannot_run_away(tiny):
    async with open_engine(tiny) as engine:
        spaces = dict.fromkeys([(await engine.tokenize(space))[0] for space in " \n\t\r"], 100)
        schema = {"const": {"a": [1]}, "x-guidance": {"whitespace_flexible": True}}
        for form in JsonSchema(schema), JsonSchema(SCHEMAS[4] | {"maxItems": 0}):
            reply = await complete(engine, "a", constraint=form, logit_bias=spaces, max_tokens=200)
            assert reply.end == ("stop", None)
            assert reply.text == reply.text.strip() != "".join(reply.text.split())


async def test_a_grammar_is_compiled_once(tiny, monkeypatch):
    compiled, build = [], compiler.GrammarCompiler._build
    monkeypatch.setattr(
        compiler.GrammarCompiler, "_build", lambda *a: compiled.append(1) or build(*a)
    )
    monkeypatch.setattr(compiler, "_CACHED", 1)
    async with open_engine(tiny) as engine:
        ask = partial(complete, engine, Chat([{"role": "user", "content": "a"}]))
        await together(*[partial(ask, constraint=OneOf(["a"]))] * 5)
        await ask(constraint=OneOf(["a"]))
        assert len(compiled) == 1
        await ask(constraint=OneOf(["b"]))
        await ask(constraint=OneOf(["a"]))
        assert len(compiled) == 3


def trials():
    return [p for p in psutil.Process().children() if "compile_check.py" in " ".join(p.cmdline())]


async def test_a_grammar_that_would_crash_or_hang_the_compiler_is_only_refused(tiny, monkeypatch):
    chain = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(10_000)} | {"d10000": {}}
    endless = Regex("a?" * 100_000)
    async with open_engine(tiny) as engine:
        with pytest.raises(InvalidRequestError, match="nested too deeply"):
            await complete(
                engine, "a", constraint=JsonSchema({"$ref": "#/$defs/d0", "$defs": chain})
            )
        with pytest.raises(InvalidRequestError, match="over 524288 characters"):
            await complete(engine, "a", constraint=OneOf(["a" * 2**19]))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(partial(complete, engine, "a", constraint=endless))
            await until(trials)
            assert (await complete(engine, "a", constraint=OneOf(["b"]))).text == "b"
            nursery.cancel_scope.cancel()
        assert not trials()
        monkeypatch.setattr(compiler, "MAX_SECONDS", 0.3)
        with pytest.raises(InvalidRequestError, match=r"over 0\.3 s"):
            await complete(engine, "a", constraint=endless)
        assert not trials()
