import gc
import mmap
import sys
import weakref

import pytest
import trio

from bench.client import fetch, open_request
from bench.launch import launch
from bench.transports import CHAT
from tercet_server.cli.garbage_collection import collect_as_memory_grows
from tests.server.harness import HYPERCORN, endless, post


class Refused:
    def __init__(self, mebibytes):
        # Mapped, as malloc could reuse what other tests freed, and then memory would not grow.
        self.body = mmap.mmap(-1, mebibytes * 2**20, mmap.MAP_PRIVATE)
        for page in range(0, len(self.body), mmap.PAGESIZE):
            self.body[page] = 1
        self.cycle = self


@pytest.mark.parametrize(
    ("idle", "mebibytes", "freed"), [(True, 40, True), (False, 40, False), (False, 100, True)]
)
async def test_a_large_cycle_is_freed_though_python_sees_few_objects(
    autojump_clock, nursery, request, idle, mebibytes, freed
):
    gc.collect()
    gc.disable()
    request.addfinalizer(gc.enable)
    nursery.start_soon(collect_as_memory_grows, lambda: idle)
    await trio.sleep(0.1)
    garbage = weakref.ref(Refused(mebibytes))
    await trio.sleep(1)
    assert (garbage() is None) == freed


# Frozen objects are those that `gc.get_objects` leaves out.
REPORTS_FROZEN_REQUESTS = """
import gc, json
from tercet_server.cli import main
from tercet_server.models.manager import ModelManager
from tercet_server.requests.scope import RequestScope
from tercet_server.api.common.state import server_state

def reporting(method):
    async def wrapped(manager, model):
        try:
            await method(manager, model)
        finally:
            live = server_state().requests.working()
            visible = [thing for thing in gc.get_objects() if type(thing) is RequestScope]
            frozen = [scope for scope in live if scope not in visible]
            report = {"live": len(live), "frozen": len(frozen), "others": gc.get_freeze_count()}
            print(json.dumps({"event": "collector", **report}), flush=True)
    return wrapped

ModelManager.load, ModelManager.unload = map(reporting, [ModelManager.load, ModelManager.unload])
main()
"""


async def test_the_libraries_are_frozen_but_never_a_live_request(tiny, tmp_path):
    command = [sys.executable, "-c", REPORTS_FROZEN_REQUESTS, "serve", tiny, "--port", "0"]
    key = {"authorization": "Bearer admin"}
    with launch([*command, "--admin-key", "admin"]) as server:
        async with open_request(server.port, CHAT, endless(stream=True)) as response:
            await anext(response)
            for model, status in (tmp_path, 400), (tiny, 200):
                body = {"model": str(model), "served_name": "later"}
                assert (await post(server.port, body, "/admin/models", key))[0] == status
            assert (await fetch(server.port, "DELETE /admin/models/later", None, key)).status == 200
        reports = server.events("collector")
    assert [(report["live"], report["frozen"]) for report in reports] == [(1, 0)] * 3
    assert all(report["others"] > 100_000 for report in reports)


def test_a_library_that_cannot_be_imported_fails_the_load_and_ends_the_process(tiny, tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('libcudart.so is missing')")
    variables = {"TERCET_MODEL": str(tiny), "PYTHONPATH": str(tmp_path)}
    command = [*HYPERCORN, "--workers", "0", "--bind", "127.0.0.1:0"]
    with launch(command, variables, until="libcudart.so is missing") as server:
        assert server.process.wait(30) == 1
