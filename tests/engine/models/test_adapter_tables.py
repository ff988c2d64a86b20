"""Adapters with embeddings or an LM head of their own, against PEFT."""

import json
import warnings
from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from tercet_engine import Chat, InvalidRequestError, Regex, open_engine
from tercet_engine.checkpoints.adapters import Adapter
from tests.engine.models.families import write_family
from tests.engine.models.logits import BACKENDS, TOKENS, ReferenceLogits, our_logits
from tests.helpers import complete, together

BOTH = {"modules_to_save": ["embed_tokens", "lm_head"]}
WAYS = {
    "both": BOTH,
    "the head": {"modules_to_save": ["lm_head"]},
    "the embeddings": {"modules_to_save": ["embed_tokens"]},
    "some tokens": {"trainable_token_indices": [TOKENS[0], 7]},
    "LoRA": {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
    "neither": {},
}


def trained(model, folder, size, settings):
    """Saves the adapter, and returns PEFT's model."""
    torch.manual_seed(0)
    model.resize_token_embeddings(size, mean_resizing=False)
    with warnings.catch_warnings(action="ignore"):  # of tied weights, and of saving tables
        adapted = get_peft_model(model, LoraConfig(**{"target_modules": ["q_proj"]} | settings))
        for tensor in (each for each in adapted.parameters() if each.requires_grad):
            tensor.data = (
                tensor.float().add(torch.randn(tensor.shape), alpha=0.1).bfloat16().to(tensor)
            )
        adapted.save_pretrained(folder)
    return adapted


@pytest.mark.parametrize("added", [0, 3])
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("way", WAYS)
def test_each_way_to_train_them_matches_peft(tmp_path, way, tied, added):
    model = write_family(tmp_path / "base", "qwen3", tie_word_embeddings=tied)
    size = json.loads((model / "config.json").read_text())["vocab_size"] + added
    tokens, folders = [*TOKENS[:50], size - 1], iter([tmp_path / "float32", tmp_path / "bfloat16"])

    def adapt(base):  # in float32 either way, so that both get the same random values
        return trained(base.float(), next(folders), size, WAYS[way]).to(dtypes.pop(0))

    dtypes = [torch.float32, torch.bfloat16]
    expected = ReferenceLogits(model, tokens, adapt)
    for backend, dtype in BACKENDS[0], BACKENDS[2]:
        adapters = [Adapter("a", str(tmp_path / "float32"))]
        logits = our_logits(model, backend, dtype, tokens, adapters=adapters, adapter=0)
        assert expected.error(logits) < expected.allowed[dtype], backend


@pytest.fixture(scope="module")
def lora(tiny, tmp_path_factory):
    """One has a new tag in its chats, and one has a smaller vocabulary than its base."""
    root, tokenizer = tmp_path_factory.mktemp("tables"), AutoTokenizer.from_pretrained(tiny)
    load = partial(AutoModelForCausalLM.from_pretrained, tiny)
    size = load().config.vocab_size
    trained(load(), root / "fewer", size - 5, BOTH)
    tokenizer.add_tokens([f"<new{n}>" for n in range(size + 40 - len(tokenizer))])
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|turn|>"]})
    tokenizer.chat_template = "{% for m in messages %}<|turn|>{{ m.content }}{% endfor %}<|turn|>"
    trained(load(), root / "more", len(tokenizer), BOTH)
    tokenizer.save_pretrained(root / "more")
    return {name: root / name for name in ("more", "fewer")}


async def test_added_tokens_are_the_adapters_alone(tiny, lora):
    async with open_engine(tiny, lora=lora) as engine:
        chat = Chat([{"role": "user", "content": "the"}])
        turn, *_ = await engine.tokenize(chat, adapter="more")
        assert await engine.detokenize([turn], adapter="more") == "<|turn|>"
        assert turn not in await engine.tokenize("<|turn|>")
        forced = {"logit_bias": {turn - 1: 100}, "max_tokens": 1}
        assert (await complete(engine, chat, adapter="more", **forced)).text.startswith("<new")
        for adapter in None, "fewer":
            with pytest.raises(InvalidRequestError, match="logit_bias"):
                await complete(engine, chat, adapter=adapter, **forced)
        for adapter in None, *lora:
            reply = await complete(engine, chat, adapter=adapter, constraint=Regex("(ab){3}"))
            assert reply.text == "ababab"


@pytest.mark.usefixtures("forked_workers")
async def test_each_reply_in_a_mixed_batch_is_as_it_is_alone(tiny, lora, loop):
    async def tokens(engine, adapter):
        hot = {"max_tokens": 200, "ignore_eos": True, "seed": 1, "temperature": 5, "top_k": 0}
        return (await complete(engine, TOKENS[:20], adapter=adapter, **hot)).token_ids

    alone = []
    for name in None, *lora:
        async with open_engine(tiny, lora={name: lora[name]} if name else None) as engine:
            alone.append(await tokens(engine, name))
    assert max(alone[2]) < max(alone[1]) > max(alone[0])
    async with open_engine(tiny, lora=lora) as engine:
        assert await together(*(partial(tokens, engine, name) for name in (None, *lora))) == alone


@pytest.mark.usefixtures("forked_workers")
async def test_two_ranks_agree_with_one(tiny, lora):
    found = []
    for tp in 1, 2:
        async with open_engine(tiny, lora=lora, tp=tp, dtype="float32") as engine:
            prompt = await engine.tokenize("<|turn|>the<new1> fox", adapter="more")
            reply = await complete(
                engine, prompt, adapter="more", echo=True, logprobs=0, max_tokens=0
            )
        found.append([token.logprob for token in reply.logprobs[1:]])
    assert found[1] == pytest.approx(found[0], abs=1e-4)
