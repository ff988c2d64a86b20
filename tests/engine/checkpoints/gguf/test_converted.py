"""Every family, from the files that llama.cpp's converter makes."""

import re
import shutil

import numpy as np
import pytest

from tercet_engine import Chat, open_engine
from tests.engine.checkpoints.gguf.converted import CASES, convert, write_converted
from tests.engine.checkpoints.gguf.writing import read_whole, write_whole
from tests.engine.models.families import write_adapter
from tests.engine.models.logits import BACKENDS, TOKENS, ReferenceLogits, our_logits
from tests.helpers import complete

EXACT = {"backend": "reference", "dtype": "float32"}


@pytest.fixture(scope="module")
def converted(tmp_path_factory, llama_cpp):
    return write_converted(tmp_path_factory.mktemp("converted"), llama_cpp)


@pytest.mark.parametrize("name", CASES)
def test_it_matches_transformers_on_the_original(converted, name):
    expected = ReferenceLogits(converted / name / "original", TOKENS)
    found = our_logits(converted / name / "gguf", *BACKENDS[0], TOKENS)
    assert expected.error(found) < expected.allowed["float32"]


def test_ollamas_gpt_oss_has_the_same_logits(converted, tmp_path):
    metadata, tensors = read_whole(model := converted / "gpt_oss/gguf/model.gguf")
    metadata = {key.replace("gpt-oss", "gptoss"): value for key, value in metadata.items()}
    metadata |= {"general.architecture": "gptoss", "tokenizer.ggml.pre": "default"}
    metadata = {
        k: v for k, v in metadata.items() if not re.search(r"yarn|scaling\.type|expert_feed", k)
    }
    names = {"attn_output": "attn_out", "sinks.weight": "sinks", "post_attention": "ffn"}
    for name in [name for name in tensors if "ffn_gate_exps" in name]:  # gate and up alternate
        both = np.stack([tensors.pop(name), tensors.pop(name.replace("gate", "up"))], 2)
        tensors[name.replace("gate", "gate_up")] = both.reshape(len(both), -1, *both.shape[3:])
    tensors = {re.sub("|".join(names), lambda m: names[m[0]], n): t for n, t in tensors.items()}
    ollamas = write_whole(tmp_path / "model.gguf", metadata, tensors)
    assert our_logits(ollamas, *BACKENDS[0], TOKENS).equal(our_logits(model, *BACKENDS[0], TOKENS))


@pytest.mark.usefixtures("forked_workers")
@pytest.mark.parametrize("name", ["qwen3_5_text", "llama, split", "deepseek_v3"])
async def test_two_ranks_with_an_adapter_match_the_original(converted, tmp_path, name):
    original, found = converted / name / "original", []
    targets = ["q_proj", "o_proj", "in_proj_z", "out_proj"]
    lora = {"a": write_adapter(tmp_path, original, 1, target_modules=targets)}
    for model, ranks in (original, 1), (converted / name / "gguf", 2):
        async with open_engine(model, tp=ranks, lora=lora, **EXACT) as engine:
            reply = await complete(engine, TOKENS, echo=True, logprobs=0, max_tokens=0, adapter="a")
        found.append(np.array([token.logprob for token in reply.logprobs[1:]]))
    assert np.abs(found[0] - found[1]).max() < 1e-3


async def test_a_real_model_has_the_same_prompt_and_reply(smol_folder, llama_cpp, tmp_path):
    path, seen = tmp_path / "model.gguf", []
    convert(llama_cpp, [[smol_folder, "--outfile", path, "--outtype", "q8_0"]], real=True)
    chat = Chat(
        [{"role": "user", "content": "What is the capital of France?  It's 2025, née 東京"}]
    )
    for model in smol_folder, path:
        async with open_engine(model) as engine:
            if model == path:
                shutil.copy(__file__, path)  # a running engine no longer needs its file
            reply = await complete(engine, "The capital of France is", temperature=0, max_tokens=2)
            seen.append((await engine.tokenize(chat), reply.text))
    assert seen[0] == seen[1]
    assert "Paris" in seen[1][1]
