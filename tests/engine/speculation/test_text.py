"""Drafts change how many steps a reply takes, and nothing else."""

import random
from functools import partial

import pytest

from tercet_engine import Chat, Client, JsonSchema, Sampling, open_engine
from tercet_engine.formats.tools import Tool, Tools
from tercet_engine.grammar import compiler
from tercet_engine.scheduler.cost_model import CostModel
from tercet_engine.scheduler.draft_budget import DraftBudget
from tercet_engine.speculation import history
from tercet_engine.speculation.lookup import as_text
from tercet_engine.speculation.text import TextDrafter
from tercet_engine.types.constraints import Regex
from tercet_engine.types.plan import Decode, Grammar
from tests.chat_formats import TEMPLATES, write_marked_model
from tests.engine.scheduler.fake_runner import make_request
from tests.helpers import complete, together

COST = CostModel(overhead=0, per_row=1, read_dense=4)
_FIELDS = {"is_open": {"type": "boolean"}, "colour": {"enum": ["red", "grey"]}}
RECORDS = {
    "type": "array",
    "minItems": 2,
    "items": {
        "properties": _FIELDS,
        "required": [*_FIELDS],
        "type": "object",
        "additionalProperties": False,
    },
}
PASSAGE = (
    "The ferry leaves the north harbour at six, calls at both islands when the tide allows, "
    "and carries bicycles, sheep and the morning's post for no extra fare."
)


def drafter_for(prompt):
    drafter, request, budget = TextDrafter(None), make_request(0, prompt, 1), DraftBudget(COST)

    def propose(output):
        decode = Decode(request, output, 31)
        [count] = budget.allot([decode], [drafter.offer(decode, 1)], 31).counts
        return drafter.propose([decode._replace(max_drafts=count)])[0]

    return propose


def speedup(drafter, output, tokens):
    """Add these tokens to the output, in steps that take as long as `COST` says."""
    time = at = 0
    while at < len(tokens):
        drafts = drafter(output)
        taken = next((i for i, d in enumerate(drafts) if tokens[at + i : at + i + 1] != [d]), None)
        taken = len(drafts) if taken is None else taken
        output += tokens[at : at + taken + 1]
        time, at = time + COST.decode(1 + len(drafts)), at + taken + 1
    return len(tokens) * COST.decode(1) / time


def test_a_copy_is_drafted_and_found_again_after_each_edit():
    source = random.Random(0).choices(range(5000), k=400)
    edited = [9999 if index % 80 == 40 else token for index, token in enumerate(source)]
    assert speedup(drafter_for(source), [], edited) > 2.8


def test_the_longest_match_wins_and_drafts_further():
    drafter = partial(drafter_for, [*range(100), 500, 58, 59, 600, 601])
    short, long = drafter()([999, 58, 59]), drafter()([999, *range(30, 60)])
    assert short[:1] == [600]
    assert len(short) < 4
    assert long[:5] == [*range(60, 65)]


def test_a_copy_goes_on_where_it_left_off():
    drafter = drafter_for([*range(100), 500, 41, 600])
    drafter(output := [*range(40)])
    assert drafter([*output, 998, 999, 41])[:2] == [42, 43]


def test_a_repetition_is_drafted_past_its_own_end():
    assert drafter_for([5])([1, 2] * 20)[:6] == [1, 2] * 3


@pytest.mark.parametrize("run", [1, 2, 3, 6, 20])
def test_matches_that_always_mislead_cost_little_and_are_not_held_against_a_copy(run):
    """The reply takes so many tokens from one place in the prompt, and then goes elsewhere."""
    pick, source = random.Random(0), [*range(20_000)]
    starts = pick.sample(range(0, 19_000, 25), 400 // run)
    drafter, output = drafter_for(source), []
    assert speedup(drafter, output, [start + n for start in starts for n in range(run)]) > 0.97
    assert speedup(drafter, output, source[-400:]) > 2.5


def test_drafting_resumes_after_a_time_in_a_full_batch():
    drafter = drafter_for(range(1000))
    assert drafter([*range(2000, 2100), *range(500, 510)])[:2] == [510, 511]


def test_each_key_has_a_bounded_history_that_others_cannot_change():
    store, ours = history.ReplyHistory(), Client(tenant="a")
    store.add(ours, [1, 2, 3])
    store.add(Client(tenant="a", cache_salt="x"), [4])
    for token in range(9):
        store.add(Client(tenant="b"), [token] * (history.MAX_TOKENS // 2))
    assert store.text_for(ours) == as_text([1, 2, 3])
    assert set(store.text_for(Client(tenant="b"))) == set(as_text([7, 8]))
    store.add(ours, [5] * (2 * history.MAX_TOKENS))
    assert store.text_for(ours) == as_text([5] * history.MAX_TOKENS)


async def test_an_earlier_reply_drafts_only_for_its_own_key_and_salt(tiny):
    async def steps(**whose):
        before, sampling = (
            engine.statistics().steps,
            Sampling(seed=1, ignore_eos=True, max_tokens=99),
        )
        async with engine.generate([7, 8], sampling, client=Client(**whose)) as stream:
            [piece async for piece in stream]
        return engine.statistics().steps - before

    async with open_engine(tiny) as engine:
        first = await steps(tenant="a")
        assert await steps(tenant="b") == await steps(tenant="a", cache_salt="x") == first
        assert await steps(tenant="a", user="another") < first / 4


async def test_what_a_grammar_forces_takes_few_steps(tiny):
    text = "Sphinx of black quartz, judge my vow; how vexingly quick daft zebras jump"
    async with open_engine(tiny) as engine:
        reply = await complete(engine, [7], constraint=Regex(f"[0-9]{text}[0-9]"), seed=0)
        statistics = engine.statistics()
    assert reply.text[1:-1] == text
    assert statistics.steps < 8 < len(reply.token_ids) / 4


@pytest.mark.parametrize("is_foreseen", [True, False])
async def test_a_grammar_that_drafts_would_break_gives_the_same_reply(
    tmp_path, loop, is_foreseen, monkeypatch
):
    """llguidance cannot roll these back. Unforeseen, that stands in for any error in a draft."""
    if not is_foreseen:
        monkeypatch.setattr(compiler, "Grammar", lambda *fields: Grammar(*fields[:-1]))
    model, found = write_marked_model(tmp_path, TEMPLATES["qwen xml"]), {}
    schema = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
    for speculate in "off", "auto":
        found[speculate] = []
        async with open_engine(model, speculate=speculate) as engine:
            for limit, required in ('stop=";"', False), ("max_tokens=5", True):
                tool = Tool("run", "", schema, grammar=f'start: a "!"\na[{limit}]: /[a-z]{{0,9}}/')
                chat = Chat(
                    [{"role": "user", "content": "hi"}],
                    {"enable_thinking": False},
                    tools=Tools([tool], required=required),
                )
                reply = await complete(engine, chat, seed=1, max_tokens=60, logit_bias={40: 3})
                found[speculate] += outcomes([reply])
            drafted = engine.statistics().drafted_tokens
    assert found["auto"] == found["off"]
    assert bool(drafted) != is_foreseen


@pytest.mark.parametrize(
    ("options", "drafts"),
    [({}, True), ({"speculate": "off"}, False), ({"backend": "reference"}, False)],
    ids=str,
)
async def test_by_default_it_drafts_only_where_replies_cannot_change(tiny, options, drafts):
    async with open_engine(tiny, **options) as engine:
        await complete(engine, [40] * 6, logit_bias={40: 99}, max_tokens=12)
        assert bool(engine.statistics().drafted_tokens) == drafts


def outcomes(replies):
    return [(reply.text, reply.token_ids, reply.logprobs, reply.end) for reply in replies]


@pytest.mark.parametrize(
    "options", [{}, {"kv_cache_tokens": 208, "step_tokens": 7}, {"max_running": 1}], ids=str
)
async def test_replies_are_the_same_with_and_without(tiny, loop, options):
    # A strong bias leaves few tokens, so that matches are many, and some are wrong.
    few = {"logit_bias": {40: 30, 41: 27, 42: 25}, "logprobs": 2, "max_tokens": 150}
    requests = [
        {"temperature": 0, "ignore_eos": True, "logprobs": 1, "max_tokens": 149},
        {"seed": 1, **few},
        {"seed": 2, "frequency_penalty": 0.1, "repetition_penalty": 1.1, "top_k": 2, **few},
        {"seed": 3, "stop_token_ids": [42], "min_tokens": 60, **few},
        {"seed": 4, "constraint": JsonSchema(RECORDS), "logprobs": 1, "max_tokens": 150},
        {"seed": 5, "constraint": Regex("(red|green|grey), (and then|or else) [ab]{3}")},
    ]
    found = {}
    for speculate in "off", "auto":
        async with open_engine(tiny, speculate=speculate, **options) as engine:
            calls = [partial(complete, engine, [7, 8, 9 + n], **s) for n, s in enumerate(requests)]
            found[speculate] = outcomes([*await together(*calls), await calls[1]()])
            statistics = engine.statistics()
    assert found["auto"] == found["off"]
    assert statistics.drafted_tokens > statistics.accepted_tokens > 20
    assert statistics.blocks_held == 0


async def test_a_real_model_copies_in_far_fewer_steps(smol):
    chat = Chat([{"role": "user", "content": f"Repeat this exactly: {PASSAGE}"}])
    found, steps = {}, {}
    for speculate in "off", "ngram":
        async with open_engine(smol, speculate=speculate) as engine:
            reply = await complete(engine, chat, temperature=0, logprobs=0, stop="morning")
            found[speculate], steps[speculate] = outcomes([reply]), engine.statistics().steps
    assert found["ngram"] == found["off"]
    assert steps["ngram"] < steps["off"] / 2
