"""`tercet pull`, `list`, `rm` and `serve --all`."""

import json
import shutil

import huggingface_hub
import pytest
from typer.testing import CliRunner

from tercet_engine import BlockingEngine
from tercet_server.cli import commands
from tests.engine.checkpoints.gguf.writing import write_gguf
from tests.engine.checkpoints.ollama.store import add_model
from tests.local_hub import COMMITS, MODEL, local_hub
from tests.server.harness import answer, chat, post, serving


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("TERCET_CACHE_DIR", str(tmp_path / "prepared"))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    monkeypatch.setattr(commands, "configure_logging", lambda level: None)
    monkeypatch.setattr(commands, "fail", lambda message: print(f"error: {message}"))
    with local_hub(tiny, tmp_path / "hub", monkeypatch) as server:
        yield server


def tercet(*words, typed=""):
    return CliRunner().invoke(commands.command, words, typed, catch_exceptions=False).output


def rows():
    lines = (line.split("  ") for line in tercet("list").splitlines()[1:] if "  " in line)
    return {name: [cell.strip() for cell in cells if cell] for name, *cells in lines}


def test_a_pulled_model_is_listed_runs_offline_and_is_removed_with_its_prepared_copy(
    hub, tiny, tmp_path
):
    assert f"{MODEL} is downloaded" in tercet("pull", MODEL)
    assert rows()[MODEL][1:] == ["-", "yes: chat"]
    hub.requests.clear()
    BlockingEngine(tiny).close()
    others = {*tmp_path.glob("prepared/*/*")}
    BlockingEngine(MODEL).close()
    assert (rows()[MODEL][1].endswith("kB"), hub.requests) == (True, [])
    for typed in "", "n\n":
        assert "nothing was removed" in tercet("rm", MODEL, typed=typed)
    assert "has not been downloaded" in tercet("rm", "us/tin", "--yes")
    assert MODEL in rows()
    assert tercet("rm", MODEL, typed="y\n").endswith("removed\n")
    assert (rows(), {*tmp_path.glob("prepared/*/*")}) == ({}, others)
    assert not [*tmp_path.glob("hub/models--*")]


def test_pull_updates_a_model_unless_the_new_commit_cannot_be_run(hub, monkeypatch):
    tercet("pull", MODEL)
    good = hub.commits[COMMITS["old"]]
    hub.commits["c" * 40] = good | {"config.json": json.dumps({"model_type": "unheard"}).encode()}
    for commit, branch, said in ("c" * 40, "main", "error"), (COMMITS["old"], "old", "downloaded"):
        monkeypatch.setitem(COMMITS, "main", commit)
        assert said in tercet("pull", MODEL)
        with BlockingEngine(MODEL) as engine:
            assert engine.info.chat_template.startswith(branch)


def test_each_gguf_file_is_a_model_of_its_own(hub, tmp_path):
    hub.commits[COMMITS["main"]] = quantizations(tmp_path, "Q4_K_M", "Q8_0")
    tercet("pull", MODEL, f"hf.co/{MODEL}:Q8_0")
    assert {name: row[2] for name, row in rows().items()} == {
        f"{MODEL}:{tag}": "yes: chat" for tag in ("Q4_K_M", "Q8_0")
    }
    tercet("rm", f"{MODEL}:q4_k_m", "--yes")
    assert [*rows()] == [f"{MODEL}:Q8_0"]
    assert len([*tmp_path.glob("hub/*/blobs/*")]) == 1


async def test_all_offers_what_can_run_and_ollamas_store_is_left_alone(hub, tmp_path):
    huggingface_hub.snapshot_download(MODEL)
    shutil.copytree(
        tmp_path / "hub/models--us--tiny", cut := tmp_path / "hub/models--us--cut", symlinks=True
    )
    next(cut.glob("snapshots/*/model.safetensors")).unlink()
    (store := tmp_path / "ollama").mkdir()
    add_model(store, "registry.ollama.ai/library/own/latest", model=write_gguf(tmp_path / "m.gguf"))
    assert rows()["us/cut"][2] == "no: us/cut has no model.safetensors"
    assert "`ollama rm own:latest`" in tercet("rm", "own", "--yes")
    async with serving(all=True, max_context=40) as server:
        health = (await post(server.port, None, "/health"))[1]["models"]
        assert health == {name: {"state": "unloaded"} for name in ("own:latest", MODEL)}
        shown = (await post(server.port, {"model": f"hf.co/{MODEL.upper()}"}, "/api/show"))[1]
        assert "num_ctx 40" in shown["parameters"].splitlines()
        for name in "own", MODEL:
            await answer(server.port, chat(model=name))


def quantizations(tmp_path, *tags):
    written = (write_gguf(tmp_path / f"{tag}.gguf", metadata={"general.name": tag}) for tag in tags)
    return {f"m-{path.name}": path.read_bytes() for path in written}


@pytest.mark.parametrize("has_changed", [False, True])
def test_a_quantization_outlives_a_new_commit_and_anothers_removal(
    hub, tmp_path, monkeypatch, has_changed
):
    hub.commits[COMMITS["main"]] = files = quantizations(tmp_path, "Q4_K_M", "Q8_0")
    tercet("pull", f"{MODEL}:Q4_K_M")
    hub.commits["c" * 40] = files | ({"m-Q4_K_M.gguf": b"other"} if has_changed else {})
    monkeypatch.setitem(COMMITS, "main", "c" * 40)
    tercet("pull", f"{MODEL}:Q8_0")
    tercet("rm", f"{MODEL}:Q8_0", "--yes")
    [(name, (_, _, runs))] = rows().items()
    assert name == f"{MODEL}:Q4_K_M"
    assert runs.startswith("no: only another revision" if has_changed else "yes")


def test_removing_a_quantization_spares_another_programs_files(hub, tmp_path):
    hub.commits[COMMITS["main"]] = quantizations(tmp_path, "Q8_0") | {"model.onnx": b"weights"}
    huggingface_hub.snapshot_download(MODEL)
    tercet("rm", f"{MODEL}:Q8_0", "--yes")
    assert [path.name for path in tmp_path.glob("hub/*/snapshots/*/*")] == ["model.onnx"]


def test_a_repository_that_has_lost_a_file_is_listed_and_can_be_removed(hub, tmp_path):
    tercet("pull", MODEL)
    next(tmp_path.glob("hub/*/snapshots/*/model.safetensors")).resolve().unlink()
    assert rows()[MODEL][2].startswith("no: ")
    tercet("rm", MODEL, "--yes")
    assert not [*tmp_path.glob("hub/models--*")]
