"""`open_engine`: its options, its errors, and a load that is cancelled."""

import threading

import huggingface_hub
import pytest
import trio
import trio.testing

from tercet_engine import EngineStoppedError, open_engine
from tercet_engine.checkpoints.weights.safetensors import Weights
from tercet_engine.types.errors import DeviceLostError
from tests.helpers import complete, until


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"threads": 0}, ValueError),
        ({"max_waiting": -1}, ValueError),
        ({"step_timeout": float("nan")}, ValueError),
        ({"quantize": "int3"}, ValueError),
        ({"speculate": "eagle"}, ValueError),
        ({"max_model_len": 5}, TypeError),
    ],
    ids=str,
)
async def test_a_bad_option_is_named_in_one_line(tiny, options, error):
    with pytest.raises(error, match=rf"\A.*{min(options)}.*\Z"):
        async with open_engine(tiny, **options):
            pass


@pytest.fixture
def device_is_lost(steps):
    def fail(plan):
        raise DeviceLostError("illegal memory access")

    steps.before = fail


@pytest.mark.usefixtures("device_is_lost")
async def test_an_error_of_the_block_is_raised_beside_that_of_the_engine(tiny):
    async def block():
        async with open_engine(tiny) as engine:
            try:
                await complete(engine, "a")
            finally:
                raise KeyError("a fault in cleaning up")

    with pytest.RaisesGroup(EngineStoppedError, KeyError):
        await block()


@pytest.mark.usefixtures("device_is_lost")
async def test_an_engine_failure_is_raised_once_however_many_requests_saw_it(tiny):
    async def request(engine):
        with trio.CancelScope(shield=True):
            await complete(engine, "a")

    async def block():
        async with open_engine(tiny) as engine, trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(request, engine)

    with pytest.raises(EngineStoppedError, match="illegal memory access"):
        await block()


async def test_an_error_of_a_block_that_is_being_cancelled_comes_out_by_itself(tiny):
    async def block():
        with trio.CancelScope() as scope:
            async with open_engine(tiny, isolate=True):
                scope.cancel()
                await trio.lowlevel.cancel_shielded_checkpoint()
                raise KeyError

    with pytest.raises(KeyError):
        await block()


async def test_a_cancelled_load_stops_at_the_next_tensor_before_the_block_exits(tiny, monkeypatch):
    read, reads, gate, exited = Weights.read, [], threading.Event(), trio.Event()

    def held(*arguments, **options):
        reads.append(read(*arguments, **options))
        gate.wait()
        return reads[-1]

    async def load(task_status):
        with trio.CancelScope() as scope:
            task_status.started(scope)
            async with open_engine(tiny):
                pytest.fail("it was cancelled")
        exited.set()

    monkeypatch.setattr(Weights, "read", held)
    async with trio.open_nursery() as nursery:
        scope = await nursery.start(load)
        await until(lambda: reads)
        scope.cancel()
        await trio.testing.wait_all_tasks_blocked(0.05)
        exited_early = exited.is_set()
        gate.set()
    assert (exited_early, len(reads)) == (False, 1)


@pytest.mark.parametrize("what", ["model", "adapter"])
async def test_a_cancelled_load_does_not_wait_for_a_download(tiny, monkeypatch, request, what):
    begun, gate = threading.Event(), threading.Event()
    request.addfinalizer(gate.set)
    for name in "list_repo_files", "hf_hub_download":
        monkeypatch.setattr(huggingface_hub, name, lambda *_, **__: begun.set() or gate.wait())
    model, lora = ("nobody/slow", None) if what == "model" else (tiny, {"a": "nobody/slow"})

    async def load():
        async with open_engine(model, lora=lora):
            pytest.fail("it was cancelled")

    async with trio.open_nursery() as nursery:
        nursery.start_soon(load)
        await until(begun.is_set)
        nursery.cancel_scope.cancel()
    assert not gate.is_set()
