"""The Qwen and Gemma towers alone, with no decoder."""

import re
import shutil
from unittest import mock

import pytest
import torch
from PIL import Image

from tercet_engine import IMAGE
from tercet_engine.checkpoints.checkpoint import Checkpoint
from tercet_engine.checkpoints.weights.safetensors import Weights
from tercet_engine.vision.towers import base, find_tower, qwen3_vl
from tercet_kernels.reference.backend import ReferenceBackend
from tests.engine.models.families import rewrite
from tests.engine.vision.families import FAMILIES, Reference, write_family
from tests.vision import picture


def loaded(folder, dtype=torch.float32):
    tower = find_tower(checkpoint := Checkpoint(str(folder)))
    with mock.patch.object(base, "_eager_dtype", return_value=dtype):
        tower.load(Weights(checkpoint.weight_files()), ReferenceBackend(torch.device("cpu"), dtype))
    return tower


def encode(tower, *images):
    """The images' stages interleave, as they do when requests arrive together."""
    tiles = [tile for image in images for tile in tower.tile(image)[0]]
    for stage in range(tower.stages):
        tiles = [tower.run_stage(stage, tile) for tile in tiles]
    return torch.cat([tile.x[0] for tile in tiles])


def error(ours, theirs):
    return float((ours.float() - theirs).norm() / theirs.norm())


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tower_gives_the_features_and_the_placeholder_that_transformers_does(folder_of, family):
    folder = folder_of(family)
    tower, theirs = loaded(folder), Reference(folder)
    # Three pixels or one along a side could be taken for the channels.
    images = [picture(0), picture(1, 20, 90), picture(2, 50, 3), picture(3, 1, 1)]
    inputs = theirs.inputs(IMAGE * 4, *images)
    assert error(encode(tower, *images), theirs.features(inputs)) < 1e-5
    placeholders = "".join(tower.tile(image)[1] for image in images)
    assert f"user\n{placeholders}<|im_end|>" in theirs.processor.decode(inputs["input_ids"][0])
    assert error(encode(loaded(folder, torch.bfloat16), *images), theirs.features(inputs)) < 0.1


def test_gemma3_follows_a_config_that_turns_on_pan_and_scan(tmp_path):
    folder, wide = write_family(tmp_path, "gemma3", do_pan_and_scan=True), picture(0, 800, 260)
    tower, theirs = loaded(folder), Reference(folder)
    inputs = theirs.inputs(IMAGE, wide, do_pan_and_scan=True)
    tiles, placeholder = tower.tile(wide)
    assert len(tiles) == 4
    assert f"user\n{placeholder}<|im_end|>" in theirs.processor.decode(inputs["input_ids"][0])
    assert error(encode(tower, wide), theirs.features(inputs)) < 1e-5


def test_gemma3_also_loads_with_the_names_of_transformers_modules(folder_of, tmp_path):
    def renamed(tensors):
        pattern = r"^(model\.)?(vision_tower\.|multi_modal_projector\.)(vision_model\.)?"
        return {re.sub(pattern, r"model.\2", name): tensor for name, tensor in tensors.items()}

    copy = rewrite(shutil.copytree(folder_of("gemma3"), tmp_path / "copy"), renamed)
    assert encode(loaded(copy), picture(0)).equal(encode(loaded(folder_of("gemma3")), picture(0)))


def test_only_bidirectional_families_ask_for_room_in_a_step(folder_of):
    families = "gemma3", "gemma4", "gemma4 with per-layer inputs", "qwen3_vl"
    towers = [find_tower(Checkpoint(str(folder_of(family)))) for family in families]
    assert [tower.bidirectional_tokens for tower in towers] == [16, 70, 0, 0]


@pytest.mark.parametrize("size", [(1500, 1000), (4000, 20)])
def test_qwen_scales_a_large_image_down_to_its_limit(folder_of, size):
    tower = find_tower(Checkpoint(str(folder_of("qwen3_5"))))
    [tile], placeholder = tower.tile(Image.new("RGB", size))
    height, width = tower.rope_grid(tile)
    assert 1000 <= height * width == placeholder.count(tower.token) <= qwen3_vl.MAX_TOKENS


def test_gemma4_takes_an_image_of_any_aspect_ratio(folder_of):
    tower = loaded(folder_of("gemma4"))
    assert len(encode(tower, Image.new("RGB", (1, 5000)))) == tower.bidirectional_tokens
