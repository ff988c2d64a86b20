"""What transformers' modules make of the tensors in a checkpoint."""

import pytest
import torch

from tercet_engine import LoadError
from tercet_engine.checkpoints.checkpoint import Checkpoint
from tercet_engine.checkpoints.pretrained import load_pretrained
from tests.engine.models.families import rewrite, write_random


def load_with(folder, backend, names, auto_class="AutoModelForCausalLM", **settings):
    extra = {name: torch.ones(1) for name in names}
    rewrite(write_random(folder, "olmo2"), lambda stored: stored | extra, **settings)
    headless = auto_class == "AutoModel"
    return load_pretrained(auto_class, Checkpoint(str(folder)), backend, headless=headless)


@pytest.mark.parametrize(
    "name",
    [
        "score.weight",
        "model.layers.0.mlp.up_proj.weight_scale",
        "model.layers.1.self_attn.q_proj.bias",
        "model.layers.3.mlp.up_proj.weight",
    ],
)
def test_a_tensor_that_nothing_reads_is_refused_by_name(tmp_path, reference, name):
    with pytest.raises(LoadError, match=f"have {name}, which Olmo2ForCausalLM does not read"):
        load_with(tmp_path, reference, [name], num_nextn_predict_layers=1)


def test_buffers_towers_and_mtp_layers_may_go_unread(tmp_path, reference):
    names = ["model.layers.0.attn.masked_bias", "model.layers.0.self_attn.k_proj.k_scale"]
    names += ["model.layers.2.eh_proj.weight", "mtp.fc.weight", "model.vision_tower.norm.weight"]
    load_with(tmp_path, reference, names, num_nextn_predict_layers=1)


def test_an_embedder_may_leave_only_its_heads_unread(tmp_path, reference):
    load_with(tmp_path, reference, ["cls.predictions.bias", "pooler.dense.bias"], "AutoModel")
    with pytest.raises(LoadError, match=r"q_proj\.bias"):
        load_with(tmp_path, reference, ["model.layers.1.self_attn.q_proj.bias"], "AutoModel")


def test_a_stored_head_is_used_even_if_the_config_ties_it(tmp_path, reference):
    model = load_with(tmp_path, reference, [], tie_word_embeddings=True)
    assert not torch.equal(model.lm_head.weight, model.get_input_embeddings().weight)
