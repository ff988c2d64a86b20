"""Prefixes on disk: a restarted engine finds them, and they never change a reply."""

import gc
import logging
import os
import signal
import stat
import threading
from functools import partial
from unittest.mock import AsyncMock

import pytest
import trio

from tercet_engine import open_engine
from tercet_engine.disk_cache import prefixes as disk_prefixes
from tercet_engine.disk_cache.cache_folder import CacheFolder
from tercet_engine.disk_cache.prefixes import DiskPrefixes
from tercet_engine.runtime.device import LocalDevice
from tercet_kernels.cpu.loading import cpu_variants
from tests.engine.distributed.workers import groups
from tests.engine.models.families import filled, rewrite, write_adapter, write_family
from tests.engine.test_cache_kinds import KINDS, random_tokens
from tests.helpers import complete, together, until

PROMPT = random_tokens(0, 700)


@pytest.fixture
def model(tmp_path):
    return write_family(tmp_path / "model", "llama", max_position_embeddings=4096)


@pytest.fixture
def opened(tmp_path):
    return partial(open_engine, cache_dir=tmp_path, cache_bytes=0, kv_disk_bytes=2**30)


async def ask(engine, prompt=PROMPT, adapter=None):
    reply = await complete(engine, prompt, adapter=adapter, max_tokens=6, seed=1, logprobs=1)
    return reply.usage.cached_tokens, reply.logprobs


@pytest.fixture
def restart(opened):
    async def restart(model, prompt=PROMPT, adapter=None, **options):
        async with opened(model, **options) as engine:
            answer = await ask(engine, prompt, adapter)
            assert engine.statistics().blocks_held == 0
        return answer

    return restart


def entries(tmp_path):
    return sorted(tmp_path.glob("kv-prefixes/*"), key=lambda path: -path.stat().st_mtime_ns)


@pytest.mark.parametrize("family", ["llama", *KINDS])
async def test_every_kind_of_cache_outlives_a_restart(tmp_path, restart, family):
    model = write_family(tmp_path / "model", family, max_position_embeddings=4096)
    cold, expected = await restart(model)
    cached, reply = await restart(model)
    assert (cold, reply) == (0, expected)
    assert cached >= len(PROMPT) - 32
    # Another question after the same preamble.
    other = PROMPT[:600] + random_tokens(1, 50)
    cached, reply = await restart(model, other)
    assert reply == (await restart(model, other, kv_disk_bytes=0))[1]
    assert cached >= 512
    assert {stat.S_IMODE(path.stat().st_mode) for path in entries(tmp_path)} == {0o600}


@pytest.mark.usefixtures("forked_workers")
@pytest.mark.parametrize("options", [{"tp": 2}, {"overlap": True}], ids=str)
async def test_it_works_with_workers_and_overlapped_steps(model, restart, options):
    _, expected = await restart(model, **options)
    assert await restart(model, **options) == (688, expected)


async def test_other_weights_adapters_and_kernels_do_not_hit(model, restart, tmp_path):
    lora = {"a": write_adapter(tmp_path / "a", model, 1, target_modules=["k_proj"])}
    others = [{"backend": name} for name in (*cpu_variants()[1:2], "reference")]
    for options in {}, {"quantize": "int8"}, *others, {"lora": lora, "adapter": "a"}:
        assert [(await restart(model, **options))[0] for _ in range(2)] == [0, 688]
    write_adapter(tmp_path / "a", model, 2, target_modules=["k_proj"])
    assert (await restart(model, lora=lora, adapter="a"))[0] == 0
    assert (await restart(model, lora=lora))[0] == 688
    assert (await restart(rewrite(model, filled("k_proj", 0.1))))[0] == 0


async def test_a_damaged_block_ends_the_hit_and_is_replaced(model, restart, tmp_path):
    _, expected = await restart(model)
    path = entries(tmp_path)[20]
    path.write_bytes(path.read_bytes()[:50] + bytes(50) + path.read_bytes()[100:])
    in_one_step = await restart(model, step_tokens=1024)  # or a later chunk would hit again
    assert [in_one_step, await restart(model)] == [(320, expected), (688, expected)]


async def test_the_limit_holds_and_a_prefix_outlives_its_end(model, restart, tmp_path):
    _, expected = await restart(model)
    size = entries(tmp_path)[0].stat().st_size
    assert await restart(model, kv_disk_bytes=30 * size) == (480, expected)
    await restart(model, random_tokens(1, 160), kv_disk_bytes=30 * size)
    assert len(entries(tmp_path)) == 30
    assert await restart(model, kv_disk_bytes=30 * size) == (320, expected)


async def test_a_crowd_in_a_small_pool_replies_as_it_would_alone(model, opened):
    prompts = [PROMPT[: 100 * (n % 3)] + random_tokens(n, 200) for n in range(1, 9)]
    async with opened(model) as engine:
        expected = [(await ask(engine, prompt))[1] for prompt in prompts]
    async with opened(model, kv_cache_tokens=800) as engine:
        answers = await together(*(partial(ask, engine, prompt) for prompt in prompts))
        assert engine.statistics().blocks_held == 0
    assert [reply for _, reply in answers] == expected
    assert any(cached >= 288 for cached, _ in answers)


async def test_a_disk_that_hangs_holds_up_no_step_and_no_cancel(
    model, opened, restart, monkeypatch
):
    await restart(model)
    reached, released, read = threading.Event(), threading.Event(), CacheFolder.read

    def hanging(*arguments):
        reached.set()
        released.wait()
        return read(*arguments)

    monkeypatch.setattr(CacheFolder, "read", hanging)
    async with opened(model) as engine:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(ask, engine)
            await until(reached.is_set)
            assert len((await ask(engine, random_tokens(1, 40)))[1]) == 6
            nursery.cancel_scope.cancel()
        assert engine.statistics().blocks_held == 0
        released.set()


async def test_a_folder_that_cannot_be_made_costs_only_time(model, restart, caplog):
    answers = [await restart(model, cache_dir=model / "config.json") for _ in range(2)]
    assert answers[0] == answers[1]
    assert "it cannot be used" in caplog.text


async def test_after_a_disk_has_hung_requests_do_not_wait_for_it(
    model, opened, restart, monkeypatch
):
    _, expected = await restart(model)
    reads, released = [], threading.Event()
    monkeypatch.setattr(CacheFolder, "__contains__", lambda *_: reads.append(1) or released.wait())
    monkeypatch.setattr(disk_prefixes, "_RESTORE_SECONDS", 0.5)
    monkeypatch.setattr(DiskPrefixes, "_save", AsyncMock())
    async with opened(model) as engine:
        assert [await ask(engine), await ask(engine)] == [(0, expected), (688, expected)]
        assert len(reads) == 1
        released.set()


@pytest.mark.usefixtures("forked_workers")
async def test_workers_save_their_prefixes_when_the_engine_is_cancelled(model, opened, restart):
    with trio.CancelScope() as scope:
        async with opened(model, isolate=True) as engine:
            _, expected = await ask(engine)
            scope.cancel()
    assert await restart(model, isolate=True) == (688, expected)


@pytest.mark.usefixtures("forked_workers")
async def test_new_workers_with_a_changed_adapter_get_no_old_blocks(
    model, opened, restart, tmp_path, caplog
):
    caplog.set_level(logging.INFO, "tercet_engine")
    lora = {"a": write_adapter(tmp_path / "a", model, 1, target_modules=["k_proj"])}
    async with opened(model, isolate=True, lora=lora) as engine:
        await ask(engine, adapter="a")
        await engine.flush()
        write_adapter(tmp_path / "a", model, 2, target_modules=["k_proj"])
        os.kill(groups(caplog.text)[0][0], signal.SIGKILL)
        await until(lambda: "recovered" in caplog.text)
        answer = await ask(engine, adapter="a")
    assert answer == await restart(model, adapter="a", lora=lora, kv_disk_bytes=0)


async def test_a_closed_engine_does_not_keep_its_model(model, opened):
    def devices():
        gc.collect()
        return sum(type(each) is LocalDevice for each in gc.get_objects())

    before = devices()
    async with opened(model) as engine:
        await ask(engine)
        assert devices() == before + 1
    assert devices() == before
