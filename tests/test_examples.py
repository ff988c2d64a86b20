import re
import subprocess
import sys
from pathlib import Path

import pytest

from bench.launch import launch
from tests.server.harness import answer, chat

ROOT = Path(__file__).parent.parent
ANSWER = "The capital of France is Paris."


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_openai_client(smol_server):
    url = f"http://127.0.0.1:{smol_server.port}/v1"
    assert python("examples/openai_client.py", url) == ANSWER + "\n"


def test_the_websocket_chat(smol_server):
    output = python("examples/websocket_chat.py", f"ws://127.0.0.1:{smol_server.port}/v1/chat/ws")
    assert f"capital (stop): {ANSWER}\n" in output
    assert "story (cancelled): " in output


def test_the_engine_as_a_library():
    output = python("examples/engine_library.py")
    assert ANSWER in output
    assert re.search(r"Stopped after \d+ tokens", output)
    assert output.endswith("KV blocks still held: 0\n")


async def test_the_hypercorn_config(tiny):
    command = [sys.executable, "-m", "hypercorn", "--config", ROOT / "examples/hypercorn.toml"]
    command += ["--bind", "127.0.0.1:0", "tercet_server:app"]
    with launch(command, {"TERCET_MODEL": str(tiny)}) as server:
        await answer(server.port, chat())


def test_the_benchmark_runs(tiny):
    output = python("-m", "bench.speed", "--model", tiny, "--rounds", "1")
    assert re.search(r"64 streams\W+[\d.]+\W+Python API", output)


def test_a_short_soak():
    assert '"broken": []' in python("-m", "bench.soak", "--requests", "1000", "--hang-ups", "0")


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux only")
def test_the_gpu_benchmark_can_be_rehearsed():
    assert re.search(r"batch 64 / transformers\W+[\d.]+", python("-m", "bench.gpu", "--rehearse"))
