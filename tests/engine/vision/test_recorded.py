"""The SigLIP and Qwen towers on the `cpu` kernels."""

import json
import re
import shutil

import psutil
import pytest
import torch
import transformers
from PIL import Image

from tercet_engine import IMAGE, LoadError, open_engine
from tercet_engine.checkpoints import transformers_internals
from tercet_engine.checkpoints.checkpoint import Checkpoint
from tercet_engine.checkpoints.weights.dummy_weights import RandomWeights
from tercet_engine.checkpoints.weights.safetensors import Weights
from tercet_engine.vision.towers import find_tower, recorded
from tercet_kernels.cpu.loading import cpu_backend
from tercet_kernels.cpu.recorder import Recorder
from tests.engine.models.families import rewrite
from tests.engine.vision.families import Reference, chat, write_family
from tests.engine.vision.test_towers import encode, error
from tests.helpers import complete
from tests.vision import picture

RECORDED = ["idefics3", "smolvlm", "gemma3", "qwen3_vl", "qwen3_5", "qwen4_moe"]
PICTURES = picture(0), picture(1, 20, 90), picture(2, 50, 3), picture(3, 1, 1)
FLOAT32 = 1e-5  # the two forms of GELU differ by little more than 1e-4


def on_cpu(folder, dtype=torch.bfloat16, threads=2):
    tower = find_tower(checkpoint := Checkpoint(str(folder)))
    tower.load(Weights(checkpoint.weight_files()), cpu_backend(None, threads, dtype))
    return tower


def eager_matrices(tower):
    """Those that PyTorch multiplies by, and not those that it only looks up rows of."""
    tensors = (each for part in tower._parts.values() for each in part.named_parameters())
    return [name for name, t in tensors if t.ndim > 1 and not re.search(r"pos\w*_embed", name)]


@torch.inference_mode()
def their_features(folder, dtype=torch.float32):
    if transformers.AutoConfig.from_pretrained(folder).model_type not in ("idefics3", "smolvlm"):
        theirs = Reference(folder, dtype)
        return theirs.features(theirs.inputs(IMAGE * len(PICTURES), *PICTURES))
    processor = transformers_internals.find("Idefics3ImageProcessorPil").from_pretrained(folder)
    pixels = processor(images=[list(PICTURES)], return_tensors="pt")["pixel_values"]
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)
    return torch.cat([*model.model.get_image_features(pixels).pooler_output]).flatten(0, -2)


def with_tower(folder, copy, **settings):
    vision = json.loads((folder / "config.json").read_text())["vision_config"]
    return rewrite(shutil.copytree(folder, copy), vision_config=vision | settings)


@pytest.mark.parametrize("family", RECORDED)
def test_a_recorded_tower_matches_transformers(folder_of, family):
    tower = on_cpu(folder := folder_of(family))
    assert not eager_matrices(tower)
    exact, rounded = their_features(folder), their_features(folder, torch.bfloat16)
    assert FLOAT32 < error(encode(tower, *PICTURES), exact) < 2 * error(rounded, exact)
    assert error(encode(on_cpu(folder, torch.float32), *PICTURES), exact) < FLOAT32


@pytest.mark.parametrize(
    ("family", "tower"),
    [
        # As in SigLIP so400m: heads of 72, and patches that leave a margin of the image over.
        ("gemma3", {"hidden_size": 144, "intermediate_size": 67, "patch_size": 7}),
        ("qwen3_vl", {"hidden_size": 144, "intermediate_size": 67}),
    ],
)
def test_sizes_that_fill_no_whole_vector_match(tmp_path, family, tower):
    ours = on_cpu(folder := write_family(tmp_path, family, tower))
    assert not eager_matrices(ours)
    exact, rounded = their_features(folder), their_features(folder, torch.bfloat16)
    assert error(encode(ours, *PICTURES), exact) < 2 * error(rounded, exact)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
@pytest.mark.parametrize("hidden_act", [*recorded.ACTIVATIONS, "quick_gelu"])
def test_the_configs_activation_is_computed_or_else_the_tower_is_eager(
    folder_of, tmp_path, family, hidden_act
):
    folder = with_tower(folder_of(family), tmp_path / "copy", hidden_act=hidden_act)
    tower = on_cpu(folder, torch.float32)
    assert bool(eager_matrices(tower)) == (hidden_act == "quick_gelu")
    assert error(encode(tower, *PICTURES), their_features(folder)) < FLOAT32


@pytest.mark.parametrize("family", ["idefics3", "gemma3", "qwen3_5"])
@pytest.mark.parametrize("only", ["gelu", "gelu_erf"])
def test_the_wrong_form_of_gelu_would_be_seen(folder_of, monkeypatch, family, only):
    activate = Recorder.activate
    monkeypatch.setattr(Recorder, "activate", lambda ops, x, _: activate(ops, x, only))
    ours = encode(on_cpu(folder_of(family), torch.float32), *PICTURES)
    # Qwen has one form in its layers, and the other in its merger.
    is_right = only == "gelu" and family != "qwen3_5"
    assert (error(ours, their_features(folder_of(family))) < FLOAT32) == is_right


def test_leaving_out_rope_or_misplacing_deepstack_would_be_seen(folder_of, tmp_path, monkeypatch):
    exact = their_features(folder := folder_of("qwen3_vl"))
    allowed = 2 * error(their_features(folder, torch.bfloat16), exact)
    later = with_tower(folder, tmp_path / "copy", deepstack_visual_indexes=[0, 2])
    assert error(encode(on_cpu(later), *PICTURES), exact) > allowed
    monkeypatch.setattr(Recorder, "rope", lambda ops, x, rotations: x)
    assert error(encode(on_cpu(folder), *PICTURES), exact) > allowed


@pytest.mark.parametrize("family", ["idefics3", "gemma3", "qwen3_vl"])
def test_features_depend_on_neither_other_images_nor_threads(folder_of, family):
    tower = on_cpu(folder_of(family), threads=1)
    alone = torch.cat([encode(tower, image) for image in PICTURES])
    assert encode(on_cpu(folder_of(family), threads=3), *PICTURES).equal(alone)


@pytest.mark.parametrize("family", ["idefics3", "gemma3", "qwen3_vl"])
def test_a_layers_missing_or_unknown_tensor_is_refused(folder_of, tmp_path, family):
    stored = Weights(Checkpoint(str(folder_of(family))).weight_files())
    [bias] = (name for name in stored if re.search(r"\.1\.mlp\.\w*fc1\.bias", name))
    changes = {
        r"lack the tensor .*fc1\.bias": lambda old: {n: t for n, t in old.items() if n != bias},
        r"fc1\.bias_scale": lambda old: old | {f"{bias}_scale": torch.ones(1)},
    }
    for number, (message, change) in enumerate(changes.items()):
        with pytest.raises(LoadError, match=message):
            on_cpu(rewrite(shutil.copytree(folder_of(family), tmp_path / str(number)), change))


@pytest.mark.parametrize("edges", [(256, 4096), (4096, 4096), (8192, 1024)])
def test_qwen_has_room_for_an_image_that_is_rounded_up_past_its_limit(tmp_path, edges):
    size = dict(zip(("shortest_edge", "longest_edge"), edges, strict=True))
    tower = on_cpu(write_family(tmp_path, "qwen3_5", size=size))
    shapes = [(w * n, h * n) for w, h in [(200, 1), (1, 63), (63, 1), (5, 4)] for n in (1, 5, 30)]
    assert max(len(encode(tower, Image.new("RGB", shape))) for shape in shapes) > edges[1] // 64


def test_the_layers_share_their_buffers(folder_of, tmp_path):
    sizes = {"depth": 24, "hidden_size": 128, "intermediate_size": 1024}
    tower = find_tower(Checkpoint(str(with_tower(folder_of("qwen3_5"), tmp_path / "c", **sizes))))
    backend = cpu_backend(None, 2)
    estimate, before = tower.weight_bytes(backend), psutil.Process().memory_info().rss
    tower.load(RandomWeights(backend.device, lambda: None), backend)
    assert len(encode(tower, picture(0, 192, 192))) == 48 * 48 // 4
    # A set for each layer would take over 500 MB.
    assert psutil.Process().memory_info().rss - before < estimate < 250e6


@pytest.mark.parametrize(("backend", "is_recorded"), [("cpu", True), ("reference", False)])
async def test_an_engine_records_its_tower_only_on_cpu(seeing, monkeypatch, backend, is_recorded):
    replays, replay = [], recorded.Recorded.replay
    monkeypatch.setattr(
        recorded.Recorded, "replay", lambda *arguments: replays.append(1) or replay(*arguments)
    )
    async with open_engine(seeing, backend=backend) as engine:
        await complete(engine, chat(IMAGE, picture(0)), max_tokens=1)
    assert bool(replays) == is_recorded


async def test_workers_run_a_recorded_tower_as_one_process_does(folder_of, forked_workers):
    found = []
    for options in {}, {"isolate": True}, {"tp": 2}:
        async with open_engine(folder_of("qwen3_vl"), backend="cpu", **options) as engine:
            asked = chat(IMAGE * 2, *PICTURES[:2])
            reply = await complete(engine, asked, max_tokens=0, echo=True, logprobs=0)
        found.append(torch.tensor([token.logprob for token in reply.logprobs[1:]]))
    assert found[1].equal(found[0])
    assert error(found[2], found[0]) < 2**-8  # the ranks' sums round otherwise
