"""Which of a folder's files are its model."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from tercet_engine import LoadError
from tercet_engine.checkpoints.checkpoint import Checkpoint

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


@pytest.fixture
def model(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def save_shards(model, count):
    tensors, index = [*load_file(model / SINGLE).items()], {}
    shards = [f"model-{number + 1:05}-of-{count:05}.safetensors" for number in range(count)]
    for number, shard in enumerate(shards):
        save_file(its := dict(tensors[number::count]), model / shard)
        index |= dict.fromkeys(its, shard)
    (model / INDEX).write_text(json.dumps({"weight_map": index}))
    return shards


def weight_files(model):
    return [path.name for path in Checkpoint(str(model)).weight_files()]


def test_shards_beside_a_single_file_are_refused_until_either_is_deleted(model):
    shards = save_shards(model, 2)
    with pytest.raises(LoadError, match=f"two sets of weights, {SINGLE} and {shards[0]}"):
        weight_files(model)
    (model / SINGLE).rename(model / "old")
    assert weight_files(model) == shards
    (model / "old").rename(model / SINGLE)
    (model / INDEX).rename(model / "old")
    with pytest.raises(LoadError, match=f"two sets of weights, {shards[0]} and {SINGLE}"):
        weight_files(model)
    (model / "old").rename(model / INDEX)
    for shard in shards:
        (model / shard).unlink()
    assert weight_files(model) == [SINGLE]


def test_shards_that_the_index_does_not_list_are_refused(model):
    old, new = save_shards(model, 3), save_shards(model, 2)
    (model / SINGLE).unlink()
    with pytest.raises(LoadError, match=f"two sets of weights, {old[0]} and {new[0]}"):
        weight_files(model)


def test_an_index_may_list_the_single_file(model):
    (model / INDEX).write_text(json.dumps({"weight_map": {"a": SINGLE}}))
    assert weight_files(model) == [SINGLE]


def test_two_shards_may_share_a_tensor_only_if_they_agree(model):
    first, second = (model / shard for shard in save_shards(model, 2))
    (model / SINGLE).unlink()
    name, tensor = next(iter(load_file(first).items()))
    others = {key: value.clone() for key, value in load_file(second).items()}
    save_file(others | {name: tensor}, second)
    assert Checkpoint(str(model)).weights({}).get(name).equal(tensor)
    save_file(others | {name: -tensor}, second)
    with pytest.raises(LoadError, match=f"different values for {name}"):
        Checkpoint(str(model)).weights({})


def test_config_json_has_the_generation_settings_only_if_there_is_no_file_for_them(model):
    legacy = {"suppress_tokens": [5], "temperature": 0.5}
    defaults = {"do_sample": False, "top_k": 50, "max_length": 20, "num_beams": 1}
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | legacy | defaults))
    assert Checkpoint(str(model)).generation_config == legacy
    (model / "generation_config.json").write_text('{"top_k": 3}')
    assert Checkpoint(str(model)).generation_config == {"top_k": 3}
