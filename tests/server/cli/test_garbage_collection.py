import sys

from tests.server.harness import HYPERCORN, endless, post
from tests.support.client import fetch, open_request
from tests.support.launch import launch
from tests.support.transports import CHAT

# Frozen objects are those that `gc.get_objects` leaves out.
REPORTS_FROZEN_REQUESTS = """
import gc, json, os
from tercet_server.cli import main
from tercet_server.models.manager import ModelManager
from tercet_server.requests.scope import RequestScope
from tercet_server.api.common.dialect import request_scope

def reporting(method):
    async def wrapped(manager, model):
        try:
            await method(manager, model)
        finally:
            live = request_scope().server.working()
            visible = [thing for thing in gc.get_objects() if type(thing) is RequestScope]
            frozen = [scope for scope in live if scope not in visible]
            report = {"live": len(live), "frozen": len(frozen), "others": gc.get_freeze_count()}
            # In one write, or the log's thread could come between the text and its line break.
            os.write(1, json.dumps({"event": "collector", **report}).encode() + b"\\n")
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
