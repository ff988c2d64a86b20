"""The served models share one memory budget."""

import shutil

import pytest
import trio
from safetensors.torch import load_file, save_file

from tercet_engine import Client
from tercet_engine.loading.memory import sizing
from tercet_server.cli.serve import create_application
from tercet_server.cli.settings import read_settings
from tercet_server.models import served
from tests.helpers import until
from tests.server.harness import answer, bearer, chat, post, serving

MIB = 2**20
TOKENS_PER_MIB = 4096  # in the tiny model's cache


@pytest.fixture(autouse=True)
def room(monkeypatch):
    """300 MiB beside the working memory. A cache that has not been written takes none of it."""
    monkeypatch.setattr(sizing, "available_memory", lambda: sizing._WORKING_BYTES + 300 * MIB)


@pytest.fixture
def config(tiny, tmp_path):
    def write(**tables):
        text = "".join(f'[models.{n}]\nmodel = "{tiny}"\n{more}\n' for n, more in tables.items())
        (path := tmp_path / "tercet.toml").write_text(text)
        return path

    return write


def cache_of(mib, on_demand=False):
    return f"kv_cache_tokens = {mib * TOKENS_PER_MIB}\non_demand = {str(on_demand).lower()}"


def caches(server):
    return [m.engine and round(m.engine.kv_cache_bytes / MIB) for m in server.manager]


async def test_full_caches_fit_together_however_the_models_were_loaded(tiny, config):
    path = config(a="", b="", c="on_demand = true")
    async with serving(config=path, admin_key="root", store_bytes=0) as server:
        await answer(server.port, chat(model="c"))
        body = {"model": str(tiny), "served_name": "d"}
        assert (await post(server.port, body, "/admin/models", bearer("root")))[0] == 200
        assert (min(caches(server)) > 40, sum(caches(server)) < 300) == (True, True)


@pytest.mark.parametrize("on_demand", [False, True])
async def test_the_first_model_leaves_room_for_a_second_that_needs_most(config, on_demand):
    async with serving(config=config(a="", b=cache_of(200, on_demand)), store_bytes=0) as server:
        await answer(server.port, chat(model="b"))
        assert caches(server) == [(300 - 200 - 64) / 2, 200]


async def test_a_default_cache_leaves_room_for_the_bytes_in_flight(tiny):
    async with serving(tiny, max_inflight_bytes=500 * MIB, store_bytes=0) as server:
        assert caches(server) == [256 + 300 - 500]


@pytest.mark.parametrize("more", ["", "draft_model = '{tiny}'"])
async def test_one_that_can_never_fit_is_refused_and_unloads_nothing(tiny, config, more):
    big = f"{cache_of(1024, on_demand=True)}\n{more.format(tiny=tiny)}"
    async with serving(config=config(a=cache_of(295, on_demand=True), big=big)) as server:
        await answer(server.port, chat(model="a"))
        engine = server.manager.resolve("a").model.engine
        for _ in range(2):
            status, reply = await post(server.port, chat(model="big"))
            assert (status, reply["error"]["code"]) == (400, "model_too_large")
        sizes = "needs 1.06 GiB" if more else "need 1.25 GiB", "and 0.25 GiB is free"
        assert all(size in reply["error"]["message"] for size in sizes), reply
        assert server.manager.resolve("a").model.engine is engine
        status, health = await post(server.port, None, "/health?model=big")
        assert (status, health["status"]) == (503, "failed")


async def test_one_that_can_never_fit_takes_nothing_from_the_first(config):
    async with serving(config=config(a="", big=cache_of(1024, on_demand=True))) as server:
        assert caches(server) == [150, None]


async def test_retrying_a_broken_model_unloads_no_other(tiny, config, tmp_path, monkeypatch):
    weights = shutil.copytree(tiny, tmp_path / "broken") / "model.safetensors"
    save_file({k: v for k, v in load_file(weights).items() if "norm" not in k}, weights)
    path = config(good=cache_of(200, on_demand=True))
    path.write_text(f'{path.read_text()}[models."{weights.parent}"]\n{cache_of(200)}')
    monkeypatch.setattr(served, "_FIRST_PAUSE", 0.01)
    monkeypatch.setattr(served, "_LONGEST_PAUSE", 0.01)
    models = create_application(read_settings(config=path), exposed=False).server.models
    (good, broken), choose, retries = models, models.next_to_unload, []
    models.next_to_unload = lambda error: retries.append(error) or choose(error)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(models.run)
        await broken.settled.wait()
        async with good.use(Client(), lambda: None) as engine:
            pass
        await until(lambda: len(retries) >= 3 or good.engine is not engine)
        assert (good.engine is engine, broken.state) == (True, "failed")
        nursery.cancel_scope.cancel()
