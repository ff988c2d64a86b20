"""Checkpoints as people save them, and change them."""

import json
import shutil

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tercet_engine import Chat, open_engine
from tercet_engine.checkpoints.checkpoint import Checkpoint
from tercet_engine.vision.towers import find_tower
from tests.engine.loading.test_loading import refusal
from tests.engine.models.families import write_family
from tests.helpers import complete, extended
from tests.support.tiny_model import TEMPLATE

KINDS = pytest.mark.parametrize("kind", ["decoder", "fallback", "embedder"])


@pytest.fixture(scope="module")
def originals(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("originals")
    base = shutil.copytree(tiny, folder / "base")
    settings = json.loads((base / "tokenizer_config.json").read_text()) | {"chat_template": None}
    (base / "tokenizer_config.json").write_text(json.dumps(settings))
    stack = [modules.Transformer(str(base)), modules.Pooling(64), modules.Dense(64, 8)]
    SentenceTransformer(modules=stack, device="cpu").float().save(str(folder / "embedder"))
    write_family(folder / "fallback", "olmo2")
    shutil.copytree(tiny, folder / "decoder")
    return folder


@pytest.fixture
def model(originals, tmp_path, kind):
    return shutil.copytree(originals / kind, tmp_path / "model")


async def output_of(engine):
    if engine.embeds:
        return [list(vector) for vector in (await engine.embed(["the fox"])).vectors]
    chat = Chat([{"role": "user", "content": "the fox"}])
    reply = await complete(engine, chat, max_tokens=3, temperature=0, logprobs=1)
    return reply.usage.prompt_tokens, reply.logprobs


async def output(model, **options):
    async with open_engine(model, **options) as engine:
        return await output_of(engine)


def pickled(model, change=lambda tensors: tensors):
    for path in model.rglob("model.safetensors"):
        torch.save(change(load_file(path)), path.with_name("pytorch_model.bin"))
        path.unlink()
    return model


@KINDS
@pytest.mark.parametrize("encoding", ["utf-8-sig", extended("utf-16")])
async def test_a_byte_order_mark_changes_nothing(model, encoding):
    expected = await output(model)
    (model / "chat_template.jinja").write_text(TEMPLATE)
    for path in *model.rglob("*.json"), model / "chat_template.jinja":
        path.write_text(path.read_text(), encoding)
    assert await output(model) == expected


def test_nor_does_one_in_an_image_processors_files(seeing, tmp_path):
    for path in shutil.copytree(seeing, marked := tmp_path / "model").glob("*.json"):
        path.write_text(path.read_text(), "utf-8-sig")
    image = Image.new("RGB", (40, 30), "red")
    (clean, text), (tiles, same) = (
        find_tower(Checkpoint(str(f))).tile(image) for f in (seeing, marked)
    )
    assert (text, [tile.x.tolist() for tile in clean]) == (same, [t.x.tolist() for t in tiles])


@KINDS
async def test_weights_that_are_ambiguous_or_cut_short_are_refused_on_a_warm_start(model):
    await output(model)
    (adapter := model / "adapter_config.json").write_text("{}")
    assert "has a PEFT adapter beside its weights" in await refusal(model)
    shard = adapter.rename(model / "model-00001-of-00001.safetensors")
    assert "two sets of weights" in await refusal(model)
    shard.unlink()
    whole = (path := model / "model.safetensors").read_bytes()
    path.write_bytes(whole[: len(whole) * 2 // 3].ljust(len(whole), b"\0"))
    assert "zeros in place of the matrix" in await refusal(model)


@pytest.mark.parametrize("setting", [{"partial_rotary_factor": 0.5}, {"rope_interleaved": True}])
@pytest.mark.parametrize("kind", ["embedder"])
async def test_a_setting_that_would_be_ignored_is_refused_for_an_embedder_too(model, setting):
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | setting))
    assert f"sets {next(iter(setting))}" in await refusal(model, backend="reference")


@pytest.mark.parametrize("name", ["chat_template", "additional_chat_templates/tool_use"])
@pytest.mark.parametrize("kind", ["decoder"])
async def test_a_checkpoints_template_that_does_not_parse_fails_the_load(model, name):
    (model / "additional_chat_templates").mkdir()
    (model / "chat_template.jinja").write_text(TEMPLATE)
    (model / f"{name}.jinja").write_text("a\n{% for m in %}")
    assert "error on line 2" in await refusal(model)
    assert await output(model, chat_template=TEMPLATE)


@KINDS
async def test_overwriting_the_weights_under_a_running_engine_changes_nothing(model):
    async with open_engine(model) as engine:
        expected = await output_of(engine)
        for path in model.rglob("*.safetensors"):
            with path.open("r+b") as file:
                file.write(bytes(path.stat().st_size))
        assert await output_of(engine) == expected


@KINDS
async def test_pickled_weights_load_only_with_the_flag(model):
    expected = await output(model)
    assert "--allow-pickle" in await refusal(pickled(model))
    assert await output(model, allow_pickle=True) == expected


class Trap:
    def __init__(self, path):
        self._path = path

    def __reduce__(self):
        return open, (str(self._path), "w")


@KINDS
async def test_no_code_in_a_pickle_is_run(model, tmp_path):
    pickled(model, lambda tensors: tensors | {"trap": Trap(tmp_path / "ran")})
    assert "holds more than tensors" in await refusal(model, allow_pickle=True)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kind", ["decoder"])
async def test_an_index_cannot_bring_in_a_pickle(model):
    index = {"weight_map": {"a": "pytorch_model.bin"}}
    (pickled(model) / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "does not list .safetensors files" in await refusal(model)


@pytest.mark.parametrize("kind", ["embedder"])
async def test_a_decoder_that_embeds_with_its_own_code_is_refused(model):
    assert "code of its own" in await refusal(with_own_code(model))


async def test_an_encoder_loads_without_code_that_it_does_not_need(minilm, tmp_path, caplog):
    expected = await output(minilm)
    model = shutil.copytree(Checkpoint(minilm).folder, tmp_path / "model")
    assert await output(with_own_code(model)) == expected
    assert "own code is not run" in caplog.text


def with_own_code(model):
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"auto_map": {"AutoModel": "x.Y"}}))
    return model


async def test_an_index_whose_weight_map_is_a_list_is_refused_in_one_line(tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")
    (model / "model.safetensors.index.json").write_text('{"weight_map": []}')
    assert (await refusal(model)).endswith("index.json does not list .safetensors files")
