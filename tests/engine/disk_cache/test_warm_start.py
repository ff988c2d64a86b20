"""A second start takes the model from `--cache-dir`, and is the same model."""

import json
import logging
import os
import shutil
import subprocess
import sys

import pytest
import torch

from tercet_engine import Chat, open_engine
from tercet_engine.checkpoints.checkpoint import Checkpoint
from tercet_engine.checkpoints.weights.safetensors import Weights
from tercet_engine.disk_cache import architectures
from tercet_engine.models import projections
from tercet_engine.models.families.registry import read_architecture
from tests.engine.checkpoints.gguf.test_blocks import mixed
from tests.engine.checkpoints.gguf.writing import write_gguf
from tests.engine.checkpoints.weights.test_quantization import write_quantized
from tests.engine.loading.test_loading import refusal
from tests.engine.models.families import FAMILIES, filled, rewrite, write_adapter, write_family
from tests.helpers import complete

CHAT = Chat([{"role": "user", "content": "the quick brown fox"}])
MODELS = {
    "GGUF": lambda folder: write_gguf(folder / "model.gguf", mixed),
    "permuted inputs": lambda folder: write_quantized(folder, "int4, asymmetric and shuffled")[0],
    "FP8": lambda folder: write_quantized(folder, "FP8 by channel")[0],
    "experts and latents": lambda folder: write_family(folder / "model", "deepseek_v3"),
    "biased experts": lambda folder: write_family(folder / "model", "gpt_oss"),
}


@pytest.fixture
def start(tmp_path, caplog):
    """Starts a model, and gives its reply and whether its weights came from the cache."""

    async def start(model, **options):
        caplog.clear()
        caplog.set_level(logging.INFO)
        async with open_engine(model, **{"cache_dir": tmp_path / "cache"} | options) as engine:
            adapter = next(iter(engine.adapters), None)
            reply = await complete(engine, CHAT, adapter=adapter, max_tokens=5, seed=1, logprobs=1)
        return reply.logprobs, "come from the cache" in caplog.text

    return start


@pytest.fixture
def model(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.mark.parametrize("name", MODELS)
async def test_a_second_start_packs_nothing_and_replies_alike(tmp_path, start, monkeypatch, name):
    reply, is_warm = await start(model := MODELS[name](tmp_path))
    assert not is_warm
    monkeypatch.delattr(projections.CheckpointLoader, "_read_modules")
    assert await start(model) == (reply, True)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_architecture_comes_back_from_json_as_it_was(tmp_path, family):
    arch = read_architecture(Checkpoint(str(write_family(tmp_path, family))).config)
    stored = json.loads(json.dumps(architectures.to_json(arch)))
    assert repr(architectures.from_json(stored)) == repr(arch)  # the weights' key hashes this


def test_an_entry_can_name_only_a_models_parts():
    with pytest.raises(KeyError):
        architectures.from_json(["Popen", {"args": "true"}])


async def test_whatever_changes_the_model_misses_the_cache(model, start, tmp_path):
    async def assert_fresh(**options):
        expected, _ = await start(model, cache_bytes=0, **options)
        assert (await start(model, **options))[0] == expected
        assert expected not in seen
        seen.append(expected)

    seen = []
    await assert_fresh()
    await assert_fresh(quantize="int4")
    await assert_fresh(
        lora={"a": write_adapter(tmp_path / "a", model, 1, target_modules=["q_proj"])}
    )
    # One byte, with the same size and modification time.
    before = (path := model / "model.safetensors").stat()
    tensor = Weights([path]).get("model.layers.0.mlp.down_proj.weight").view(-1).clone()
    at = path.read_bytes().index(tensor[:8].view(dtype=torch.uint8).numpy().tobytes())
    with path.open("r+b") as file:
        file.seek(at + 1)
        file.write(b"\x42")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    await assert_fresh()
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"rope_theta": 9.0}))
    await assert_fresh()
    (model / "chat_template.jinja").write_text("{{ messages[0].content }}")
    await assert_fresh()


async def test_a_damaged_small_or_unwritable_cache_costs_only_time(model, start, tmp_path, caplog):
    reply, _ = await start(model)
    for entry in (entries := [*tmp_path.glob("cache/*/*")]):
        content = entry.read_bytes()
        entry.write_bytes(content[:100] + bytes(100) + content[200:])
    assert len(entries) == 2
    assert [await start(model), await start(model)] == [(reply, False), (reply, True)]
    assert await start(model, cache_dir=model / "config.json" / "cache") == (reply, False)
    assert "it cannot be used" in caplog.text
    limit = sum(entry.stat().st_size for entry in entries) + 1000
    for quantize in "int8", "int4", None:
        await start(model, quantize=quantize, cache_bytes=limit)
        assert sum(entry.stat().st_size for entry in tmp_path.glob("cache/*/*")) <= limit


async def test_a_tokenizer_that_splits_special_tokens_still_does(model, start):
    settings = json.loads((path := model / "tokenizer_config.json").read_text())
    plain, _ = await start(model)
    path.write_text(json.dumps(settings | {"split_special_tokens": True}))
    assert plain != (await start(model))[0] == (await start(model))[0]


async def test_a_warning_is_given_at_every_start(model, start, caplog):
    rewrite(model, dual_chunk_attention_config={"chunk_size": 256, "local_size": 8})
    for was_started in False, True:
        assert (await start(model))[1] == was_started
        assert caplog.text.count("dual_chunk_attention_config is not supported") == 1


async def test_files_that_change_during_a_load_fail_it(model, monkeypatch):
    read = projections.CheckpointLoader.stack

    def rewriting(*arguments):
        rewrite(model, filled("lm_head", 1.0))
        return read(*arguments)

    write_family(model, "mixtral")
    monkeypatch.setattr(projections.CheckpointLoader, "stack", rewriting)
    assert "changed while they were being read" in await refusal(model)


async def test_a_warm_start_imports_no_config_class(model, start, tmp_path):
    await start(model)
    program = (
        "import sys, trio; from tercet_engine import open_engine\n"
        "async def main():\n"
        "    async with open_engine(sys.argv[1], cache_dir=sys.argv[2]): print(*sys.modules)\n"
        "trio.run(main)"
    )
    command = [sys.executable, "-c", program, model, tmp_path / "cache"]
    modules = subprocess.check_output(command, text=True).split()  # noqa: ASYNC221
    assert "transformers" in modules
    assert not {"sympy", "transformers.configuration_utils"}.intersection(modules)
