import inspect
import json
import random

import pytest

from tercet_engine import open_engine
from tercet_engine.checkpoints.checkpoint import Checkpoint
from tercet_engine.inputs.tokenizer import Tokenizer
from tercet_engine.outputs.repetition import LoopDetector
from tercet_engine.scheduler import scheduler
from tests.helpers import complete


def cut_at(token_ids):
    detector = LoopDetector()
    return next((n for n, token in enumerate(token_ids, 1) if detector.add(token)), None)


@pytest.mark.parametrize("unit", [1, 2, 3, 7, 50, 127, 128, 239, 240])
@pytest.mark.parametrize("start", [0, 1, 333, 9001])
def test_a_loop_ends_within_512_tokens_of_its_start(unit, start):
    pick = random.Random(unit)
    preamble, loop = (pick.choices(range(150_000), k=count) for count in (start, unit))
    assert start + 400 < cut_at(preamble + loop * 600) <= start + 512


@pytest.mark.parametrize("unit", [241, 700, 2048])
def test_a_long_passage_may_come_three_times_but_not_for_ever(unit):
    passage = random.Random(unit).choices(range(150_000), k=unit)
    assert 3 * unit < cut_at(passage * 9) <= 4 * unit + 8


ORDINARY = {
    "a table": "".join(f"| {row} | yes | no | n/a | n/a | n/a |\n" for row in range(400)),
    "a table with like rows": "| item | count |\n" + "| none | 0 |\n" * 40 + "That is all.",
    "a list": "".join(f"{n}. I will not repeat myself in class.\n" for n in range(400)),
    "counting": ", ".join(map(str, range(2000))),
    "a matrix": "\n".join(str([int(r == c) for c in range(24)]) for r in range(24)),
    "records": json.dumps([{"id": n, "tags": [], "ok": True} for n in range(300)], indent=2),
    "code": inspect.getsource(scheduler),
    "code, quoted twice": inspect.getsource(scheduler.Scheduler.plan) * 2,
    "a song": "".join(f"Verse {n}\n" + "Row, row, gently down the stream\n" * 12 for n in range(9)),
}


@pytest.fixture(scope="module")
def tokenizer(smol):
    return Tokenizer(Checkpoint(smol).folder)


@pytest.mark.parametrize("kind", ORDINARY)
def test_tables_code_and_lists_are_left_alone(tokenizer, kind):
    assert cut_at(tokenizer.encode(ORDINARY[kind], add_special_tokens=False)) is None


async def test_only_a_request_that_chose_no_length_is_cut(tiny):
    stuck = {"logit_bias": {70: 100}}
    async with open_engine(tiny, default_max_tokens=900) as engine:
        for settings, length, reason in [
            ({}, 496, "repetition"),
            ({"min_tokens": 600}, 600, "repetition"),
            ({"max_tokens": 700}, 700, None),
            ({"ignore_eos": True}, 900, "default_max_tokens"),
        ]:
            reply = await complete(engine, "a", **stuck, **settings)
            assert (len(reply.token_ids), reply.end) == (length, ("length", reason))
