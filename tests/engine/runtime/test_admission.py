"""The queue's limit, which counts a request from its arrival."""

import threading
from contextlib import AsyncExitStack, ExitStack
from functools import partial

import pytest
import trio

from tercet_engine import IMAGE, Client, OverloadedError, Sampling, open_engine
from tercet_engine.inputs.processor import InputProcessor
from tercet_engine.runtime.admission import Admission
from tests.engine.vision.families import chat
from tests.helpers import complete, together, until
from tests.vision import picture

ENDLESS = Sampling(max_tokens=10**6, ignore_eos=True)


@pytest.mark.parametrize(
    ("held", "new", "displaced"),
    [
        ("a1 a1 a1 a1", "a1", None),
        ("a1 a1 a1 a1", "a2", 3),
        ("a1 a1 a1 a2", "b1", 2),
        ("a1 a1 b1 b1", "b1", None),
        ("a1 a1 a1 b1", "b1", 2),
        ("a1 a2 a3 a4", "a5", None),
        ("a1 a2 a3 a4", "b1", 3),
        ("a1 a1 b1 b2", "b3", None),
        ("H1 H1 H1 b1", "b1", None),
        ("H1 H1 b1 b1", "H1", 3),
    ],
)
async def test_a_full_queue_refuses_whoever_has_most(held, new, displaced):
    """Each is a tenant's letter and a user's number. H has the weight 3."""

    def admit(name):
        client = Client(tenant=name[0], user=name[1], weight=3 if name[0] == "H" else 1)
        return stack.enter_context(admission.admit(client, 1))

    admission = Admission(4)
    with ExitStack() as stack:
        tickets = [*map(admit, held.split())]
        if displaced is None:
            with pytest.raises(OverloadedError, match="the limit is 4"):
                admit(new)
        else:
            admit(new)
        assert [i for i, each in enumerate(tickets) if not each.replies] == [displaced] * bool(
            displaced
        )
        assert admission.taken == 4
    assert admission.taken == 0


async def test_a_newcomer_takes_the_room_of_the_newest_waiting_request(tiny):
    hog = partial(Client, user="hog")
    async with open_engine(tiny, max_running=1, max_waiting=2) as engine, AsyncExitStack() as stack:
        enter = stack.enter_async_context
        await anext(await enter(engine.generate("a", ENDLESS, client=hog())))
        _, newest = [await enter(engine.generate("a", ENDLESS, client=hog())) for _ in range(2)]
        await enter(engine.generate("b", ENDLESS, client=Client(user="new")))
        with pytest.raises(OverloadedError, match="more than its share"):
            await anext(newest)
        with pytest.raises(OverloadedError, match="the limit is 3"):
            await enter(engine.generate("a", ENDLESS, client=hog()))


async def test_prompts_count_before_they_are_tokenized_and_hold_up_no_short_one(tiny, monkeypatch):
    process, gate, held, outcomes = InputProcessor.process_prompt, threading.Event(), [], []

    def slow(inputs, prompt, *rest):
        if len(prompt) > 1000:
            held.append(prompt)
            gate.wait()
        return process(inputs, prompt[:10], *rest)

    async def long():
        try:
            async with engine.generate("x" * 100_000, client=Client(user="hog")):
                outcomes.append("admitted")
        except OverloadedError:
            outcomes.append("refused")

    monkeypatch.setattr(InputProcessor, "process_prompt", slow)
    async with open_engine(tiny, max_running=2, max_waiting=2) as engine:
        async with trio.open_nursery() as nursery:
            try:
                for _ in range(200):
                    nursery.start_soon(long)
                await until(lambda: len(outcomes) == 196 and len(held) == 2)
                assert (await complete(engine, "a", max_tokens=1)).token_ids
                assert len(held) == 2
            finally:
                gate.set()
    assert outcomes == ["refused"] * 197 + ["admitted"] * 3


async def test_a_bound_engine_hears_the_cost_before_any_step_and_may_refuse(tiny):
    def admit(ticket):
        raise RuntimeError(ticket.client.tenant, ticket.prompt_tokens, ticket.state)

    async with open_engine(tiny) as engine:
        bound = engine.bind(client=Client(tenant="a"), admit=admit)
        with pytest.raises(RuntimeError, match="'a', 5, 'waiting'"):
            async with bound.generate_batch([[5, 6, 7], [8, 9]], Sampling(n=2)):
                pass
        assert (engine._admission.taken, engine.statistics().steps) == (0, 0)
        await complete(engine, "a", max_tokens=1)  # the engine itself is not bound


async def test_the_limit_holds_for_images_with_many_replies(seeing):
    async def ask(seed):
        try:
            async with engine.generate(chat(IMAGE, picture(seed)), Sampling(n=128, max_tokens=1)):
                return True
        except OverloadedError:
            return False

    async with open_engine(seeing, max_running=4, max_waiting=300) as engine:
        assert sum(await together(*(partial(ask, seed) for seed in range(6)))) == 2


async def test_tenants_and_salts_share_no_prefixes_in_memory_or_on_disk(tiny, tmp_path):
    async def cached(**client):
        prompt, sampling = [5, 6, 7] * 40, Sampling(max_tokens=1)
        async with engine.generate(prompt, sampling, client=Client(**client)) as stream:
            await anext(stream)
            return stream.usage.cached_tokens

    apart = {}, {"tenant": "a"}, {"cache_salt": "a"}, {"tenant": "a", "cache_salt": "a"}
    options = {"cache_dir": tmp_path, "kv_disk_bytes": 10**8}
    async with open_engine(tiny, **options) as engine:
        assert [await cached(**each) for each in apart] == [0] * 4
        assert [await cached(**each, user="other") for each in apart] == [112] * 4
    async with open_engine(tiny, **options) as engine:
        assert [await cached(tenant=name) for name in "ab"] == [112, 0]
