import re
import runpy
import sys
from pathlib import Path

import pytest

from tests import forking
from tests.server.harness import answer, chat

ROOT = Path(__file__).parent.parent
ANSWER = "The capital of France is Paris."


@pytest.fixture
def python(monkeypatch, capsys):
    """Runs a script in this process, which has done its imports, and returns its output."""

    def python(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        runpy.run_path(str(ROOT / script), run_name="__main__")
        return capsys.readouterr().out

    return python


def test_the_openai_client(python, smol_server):
    url = f"http://127.0.0.1:{smol_server.port}/v1"
    assert python("examples/openai_client.py", url) == ANSWER + "\n"


def test_the_websocket_chat(python, smol_server):
    output = python("examples/websocket_chat.py", f"ws://127.0.0.1:{smol_server.port}/v1/chat/ws")
    assert f"capital (stop): {ANSWER}\n" in output
    assert "story (cancelled): " in output


def test_the_tool_agent(python, smol_server):
    url = f"http://127.0.0.1:{smol_server.port}/v1"
    output = python("examples/tool_agent.py", "How many plums are in stock?", url)
    assert re.match(r'count_stock\({"fruit": "\w+"}\) -> \d+ \w+\n.', output)


def test_the_engine_as_a_library(smol):
    output = forking.output_of("examples/engine_library.py", smol, cwd=ROOT)
    assert ANSWER in output
    assert re.search(r"Stopped after \d+ tokens", output)
    assert output.endswith("KV blocks still held: 0\n")


def test_a_reply_survives_its_server(python, smol, monkeypatch):
    monkeypatch.setitem(sys.modules, "subprocess", forking.stand_in())
    output = python("examples/resume.py", smol)
    assert re.search(r"\S.* \[killed after \d+ tokens\] .*\S.*\n.*: True\n$", output, re.DOTALL)


async def test_the_hypercorn_config(tiny):
    command = [sys.executable, "-m", "hypercorn", "--config", ROOT / "examples/hypercorn.toml"]
    command += ["--bind", "127.0.0.1:0", "tercet_server:app"]
    with forking.launch(command, {"TERCET_MODEL": str(tiny)}) as server:
        await answer(server.port, chat())
