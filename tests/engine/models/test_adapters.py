import json
from functools import partial

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.utils import transformers_weight_conversion
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from tercet_engine import InvalidRequestError, LoadError, Sampling, open_engine
from tercet_engine.checkpoints.adapters import Adapter
from tests.engine.models.families import BEYOND_LLAMA, write_adapter, write_family
from tests.engine.models.logits import BACKENDS, TOKENS, ReferenceLogits, our_logits
from tests.helpers import together, until
from tests.server.harness import answer, chat, post, serving
from tests.support.client import fetch

WIDE = {"target_modules": "all-linear", "r": 5, "rank_pattern": {"o_proj": 9}, "use_rslora": True}
NARROW = {"target_modules": ["v_proj", "down_proj"], "r": 3, "alpha_pattern": {r"1\.mlp.*": 40}}


@pytest.fixture(scope="module")
def lora(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return {
        n: write_adapter(folder / n, tiny, len(n), **s)
        for n, s in [("wide", WIDE), ("narrow", NARROW)]
    }


@pytest.mark.parametrize("family", ["qwen3", "glm4"])
def test_each_adapter_matches_peft(tmp_path, family):
    model = write_family(tmp_path / "base", family)
    folders = [
        write_adapter(tmp_path / str(i), model, i, **s) for i, s in enumerate([WIDE, NARROW])
    ]
    plain = ReferenceLogits(model, TOKENS)
    sticks = [
        ReferenceLogits(model, TOKENS, partial(PeftModel.from_pretrained, model_id=f))
        for f in folders
    ]
    for index, expected in enumerate([plain, *sticks], start=-1):
        assert index < 0 or plain.error(expected.exact) > 5 * plain.allowed["bfloat16"]
        for backend, dtype in BACKENDS:
            adapters = [Adapter("a", str(folder)) for folder in folders]
            logits = our_logits(model, backend, dtype, TOKENS, adapters=adapters, adapter=index)
            assert expected.error(logits) < expected.allowed[dtype], (index, backend, dtype)


@pytest.mark.parametrize("family", BEYOND_LLAMA)
def test_every_dense_projection_of_each_family_may_be_adapted(tmp_path, family, monkeypatch):
    model = write_family(tmp_path / "base", family)
    linear = [
        name
        for name, module in AutoModelForCausalLM.from_pretrained(model).named_modules()
        if type(module) is torch.nn.Linear and name != "lm_head"
    ]
    if family.startswith("nemotron_h"):  # PEFT refuses Mamba's
        linear = [name for name in linear if not name.endswith("out_proj")]
    # Or PEFT would take a name such as `gate_proj` to mean the routed experts too.
    monkeypatch.setattr(transformers_weight_conversion, "_MOE_TARGET_MODULE_MAPPING", {})
    folder = write_adapter(tmp_path / "adapter", model, 0, target_modules=linear, lora_alpha=4)
    expected = ReferenceLogits(model, TOKENS, partial(PeftModel.from_pretrained, model_id=folder))
    assert expected.error(our_logits(model, *BACKENDS[0], TOKENS)) > expected.allowed["bfloat16"]
    for backend, dtype in BACKENDS[0], BACKENDS[2]:
        adapters = [Adapter("a", str(folder))]
        logits = our_logits(model, backend, dtype, TOKENS, adapters=adapters, adapter=0)
        assert expected.error(logits) < expected.allowed[dtype], backend


async def reply(engine, adapter):
    sampling = Sampling(max_tokens=30, ignore_eos=True, seed=1)
    async with engine.generate(TOKENS, sampling, adapter=adapter) as stream:
        return tuple([token async for piece in stream for token in piece.token_ids])


async def test_adapters_share_a_batch_with_their_base_but_not_its_prefixes(tiny, lora, loop, steps):
    alone = []
    for name in None, *lora:
        async with open_engine(tiny, lora={name: lora[name]} if name else None) as engine:
            alone.append(await reply(engine, name))
    assert len(set(alone)) == 3
    async with open_engine(tiny, lora=lora, speculate="ngram") as engine:

        async def hold_until_all_are_in():
            with steps.held():
                await until(lambda: len(engine._core.leases._leases) == 3)

        asked = [partial(reply, engine, name) for name in (None, *lora)]
        for _ in "from nothing", "from the cache":
            assert (await together(hold_until_all_are_in, *asked))[1:] == alone
        assert engine.statistics().cached_tokens == 3 * 144
        with pytest.raises(InvalidRequestError, match="no adapter 'other'"):
            await reply(engine, "other")
    assert any(len({chunk.request.adapter for chunk in plan}) == 3 for plan in steps.plans)


async def test_a_server_chooses_the_adapter_by_model(tiny, lora):
    async with serving(tiny, lora=[f"{name}={path}" for name, path in lora.items()]) as server:
        cards = (await (await fetch(server.port, "/v1/models")).json())["data"]
        assert [(c["id"], c.get("parent")) for c in cards] == [
            ("tiny", None),
            ("wide", "tiny"),
            ("narrow", "tiny"),
        ]
        replies = [(await post(server.port, chat(model=card["id"])))[1] for card in cards]
        assert [reply["model"] for reply in replies] == ["tiny", "wide", "narrow"]
        assert len({str(reply["choices"]) for reply in replies}) == 3
        assert (await answer(server.port, chat()))[0] == replies[0]["choices"]


@pytest.mark.parametrize(
    ("settings", "edit", "complaint"),
    [
        ({"use_dora": True}, {}, "use_dora"),
        ({"modules_to_save": ["input_layernorm"]}, {}, "the tensor base_model.model.model.layers"),
        ({}, {"peft_type": "IA3"}, "IA3"),
        ({}, {"r": 4}, "is it for another model"),
        ({}, {"init_lora_weights": "pissa"}, "changes the base model"),
        ({}, {"init_lora_weights": "astra"}, "'astra' changes the base model"),
        ({}, {"init_lora_weights": "OLoRA"}, "'OLoRA' changes the base model"),
        ({}, {"kasa_config": {"beta": 0.1}}, "kasa_config"),
        ({}, {"use_next_years_lora": True}, "use_next_years_lora"),
    ],
)
async def test_an_adapter_that_we_cannot_compute_is_refused(
    tiny, tmp_path, settings, edit, complaint
):
    path = write_adapter(tmp_path, tiny, 0, **NARROW | settings) / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | edit))
    with pytest.raises(LoadError, match=f"adapter mine: .*{complaint}"):
        async with open_engine(tiny, lora={"mine": tmp_path}):
            pass


def test_an_adapter_with_no_tensors_is_refused(tiny, tmp_path):
    save_file({}, write_adapter(tmp_path, tiny, 0, **NARROW) / "adapter_model.safetensors")
    with pytest.raises(LoadError, match="holds no tensors"):
        Adapter("mine", str(tmp_path))


@pytest.mark.parametrize("init", ["gaussian", "orthogonal", "mica", "nora"])
def test_an_initialization_that_is_accepted_leaves_the_base_weights_alone(tiny, tmp_path, init):
    model = AutoModelForCausalLM.from_pretrained(tiny)
    projection = model.model.layers[0].self_attn.v_proj
    before = projection.weight.clone()
    config = LoraConfig(target_modules=["v_proj"], init_lora_weights=init)
    get_peft_model(model, config).save_pretrained(tmp_path, save_embedding_layers=False)
    assert Adapter("mine", str(tmp_path)).take("model.layers.0.self_attn.v_proj", *before.shape)
    assert projection.weight.equal(before)
