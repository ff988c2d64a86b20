"""The served models share one memory budget."""

import pytest

from tercet_engine.loading.memory import sizing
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
