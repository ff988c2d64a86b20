import pytest
import trio
import trio.testing

from tercet_engine import Client, JsonSchema, Sampling, open_engine
from tercet_engine.fair_limiter import FairLimiter, on_behalf_of
from tercet_engine.grammar import compiler


@pytest.mark.parametrize("newcomer", [Client(user="new"), Client(tenant="new")])
async def test_a_newcomer_is_next_however_long_the_backlog(autojump_clock, newcomer):
    limiter, order = FairLimiter(2), []

    async def work(client):
        with on_behalf_of(client):
            async with limiter:
                order.append(client)
                await trio.sleep(1)

    async with trio.open_nursery() as nursery:
        for _ in range(50):
            nursery.start_soon(work, Client(user="hog"))
        await trio.sleep(2.5)
        nursery.start_soon(work, newcomer)
    assert order.index(newcomer) in (6, 7)
    assert trio.current_time() == pytest.approx(26)  # no place was ever left empty
    assert not limiter._limiters


async def test_a_new_schema_does_not_wait_behind_another_clients(tiny, monkeypatch):
    compiled, permits = [], trio.Semaphore(0)

    async def check(task, text):
        compiled.append("bystander" in text)
        await permits.acquire()
        return b""

    async def ask(user, number):
        sampling = Sampling(constraint=JsonSchema({"enum": [f"{user} {number}"]}))
        async with engine.generate("a", sampling, client=Client(user=user)):
            pass

    monkeypatch.setattr(compiler, "_run_script", check)
    async with open_engine(tiny) as engine, trio.open_nursery() as nursery:
        for number in range(40):
            nursery.start_soon(ask, "hog", number)
        await trio.testing.wait_all_tasks_blocked(0.3)
        nursery.start_soon(ask, "bystander", 0)
        await trio.testing.wait_all_tasks_blocked(0.3)
        for _ in range(41):
            permits.release()
    assert compiled.index(True) <= 3
