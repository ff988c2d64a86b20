"""The whole engine on the triton backend. On a GPU, this is where graphs and overlap run."""

import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from tercet_engine import Chat, Sampling, open_engine
from tercet_engine.checkpoints.checkpoint import Checkpoint
from tercet_engine.checkpoints.weights.safetensors import Weights
from tercet_engine.loading.memory import sizing
from tercet_engine.models.decoder import load_decoder
from tercet_engine.models.families.registry import read_architecture
from tercet_kernels.interface import Capacity
from tests import forking
from tests.engine.checkpoints.gguf.test_blocks import mixed
from tests.engine.checkpoints.gguf.writing import write_gguf
from tests.engine.checkpoints.weights.test_quantization import write_quantized
from tests.engine.models.families import write_family
from tests.engine.models.logits import SHAPES, TOKENS, ReferenceLogits, our_logits
from tests.engine.models.packing import SCHEMES, pack_beside
from tests.engine.speculation import heads
from tests.helpers import complete, together
from tests.server.harness import answer, chat
from tests.support.launch import SERVE, launch
from tests.support.tiny_model import write_tiny_model

SMALL = {"max_running": 4, "step_tokens": 32, "kv_cache_tokens": 4096}


def test_logits_match_transformers(tmp_path, device, dtype):
    settings = SHAPES["odd sizes"] | SHAPES["tied, with biases"] | SHAPES["llama3 RoPE"]
    model = write_tiny_model(tmp_path, num_hidden_layers=1 if device == "cpu" else 3, **settings)
    expected = ReferenceLogits(model, TOKENS)
    logits = our_logits(model, "triton", dtype, TOKENS, device)
    assert expected.error(logits) < expected.allowed[dtype]


def test_a_packed_checkpoint_matches_its_dequantized_weights(tmp_path, device):
    floats = write_family(tmp_path / "floats", "qwen2", num_hidden_layers=1)
    model = pack_beside(floats, tmp_path / "packed", SCHEMES["gptq in the order of activation"])
    expected = ReferenceLogits(floats, TOKENS[:19])
    logits = our_logits(model, "triton", "float32", TOKENS[:19], device)
    assert expected.error(logits) < expected.allowed["float32"]


def test_gguf_and_fp8_files_match_their_dequantized_weights(tmp_path, device):
    pair = [write_gguf(tmp_path / f"{n}.gguf", mixed, dequantized=n) for n in (0, 1)]
    for model, floats in pair, write_quantized(tmp_path, "ModelOpt in blocks"):
        found = our_logits(model, "triton", "float32", TOKENS[:1], device)
        expected = our_logits(floats, "reference", "float32", TOKENS[:1])
        assert (found - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("overlap", [False, True])
async def test_a_crowd_gets_the_references_replies(tiny, device, overlap):
    styles = [
        {"temperature": 0},
        {"top_k": 9, "top_p": 0.9},
        {"frequency_penalty": 2, "min_p": 0.1},
    ]
    count = 3 if device == "cpu" else 12
    context = 24 if device == "cpu" else 48  # each reply runs into the last block of its table

    async def replies(**options):
        async with open_engine(tiny, dtype="float32", max_context=context, **options) as engine:
            assert engine.backend == options["backend"]
            ask = partial(complete, engine, ignore_eos=True, logprobs=1)
            return await together(
                *(partial(ask, [9 + n] * (17 + n), seed=n, **styles[n % 3]) for n in range(count))
            )

    expected = await replies(backend="reference", device="cpu")
    tight = SMALL | {"kv_cache_tokens": 128}
    actual = await replies(backend="triton", device=device, overlap=overlap, **tight)
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.token_ids, ours.end) == (theirs.token_ids, ("length", "context"))
        logprobs = [token.logprob for token in theirs.logprobs]
        assert [token.logprob for token in ours.logprobs] == pytest.approx(logprobs, abs=1e-3)


async def test_quantizing_and_speculation_give_the_references_reply(tiny, device):
    options = {"dtype": "float32", "quantize": "int4", "device": device, **SMALL}
    sampling = {"seed": 1, "logit_bias": {40: 99}, "logprobs": 0, "max_tokens": 12}
    async with open_engine(tiny, backend="reference", **options) as engine:
        expected = await complete(engine, [40] * 6, **sampling)
    async with open_engine(tiny, backend="triton", speculate="ngram", **options) as engine:
        actual = await complete(engine, [40] * 6, **sampling)
        assert engine.statistics().accepted_tokens > 3
    logprobs = [token.logprob for token in expected.logprobs]
    assert [token.logprob for token in actual.logprobs] == pytest.approx(logprobs, abs=1e-3)


async def test_a_multi_token_head_matches_transformers(tmp_path, device, monkeypatch):
    head, passes = heads.Head(tmp_path, "glm4_moe"), heads.watch_passes(monkeypatch)
    options = {"backend": "triton", "dtype": "float32", "device": device, "max_running": 2}
    await heads.draft(head.folder, kv_cache_tokens=256, **options)
    assert heads.error(head, passes) < 1e-4


async def test_with_exact_it_drafts_by_default(tiny, device):
    for exact in False, True:
        async with open_engine(
            tiny, backend="triton", device=device, exact=exact, **SMALL
        ) as engine:
            await complete(engine, [40] * 6, logit_bias={40: 99}, max_tokens=4)
            assert bool(engine.statistics().accepted_tokens) == exact


async def test_blocks_are_back_when_a_request_leaves_with_steps_in_flight(tiny, device):
    async with open_engine(tiny, backend="triton", device=device, **SMALL) as engine:
        async with engine.generate("a", Sampling(ignore_eos=True)) as stream:
            await anext(stream)
        assert engine.statistics().blocks_held == 0


async def test_the_server_serves(tiny, device):
    command = [*SERVE, tiny, "--backend", "triton", "--dtype", "float32", "--device", device]
    body = chat(max_tokens=5, return_token_ids=True)
    start = forking.launch if device == "cpu" else launch  # CUDA may not survive a fork
    with start([*command, "--kv-cache-tokens", "4096"]) as server:
        assert server.wait_for("ready")["backend"] == "triton"
        [choice], _ = await answer(server.port, body)
    async with open_engine(tiny, device="cpu", dtype="float32") as engine:
        expected = await complete(engine, Chat(body["messages"]), seed=1, max_tokens=5)
    assert choice["token_ids"] == expected.token_ids


@pytest.mark.parametrize("dtype", ["float16"])
def test_the_caches_room_is_measured_after_the_largest_step(tiny, triton, steps, monkeypatch):
    triton.graphs = triton.device.type == "cuda"
    checkpoint = Checkpoint(str(tiny))
    architecture = read_architecture(checkpoint.config)
    decoder = load_decoder(architecture, Weights(checkpoint.weight_files()), triton, 64)
    reserved = []

    def free_memory(device):
        shapes = [[(chunk.start, len(chunk.token_ids)) for chunk in plan] for plan in steps.plans]
        assert shapes == [[(0, 17), (0, 18)], [(29, 35)]]
        reserved.append(torch.cuda.memory_reserved())
        return 1000

    monkeypatch.setattr(sizing, "free_memory", free_memory)
    assert sizing.measured_room(decoder, triton, Capacity(35, 2, 64)) == 900
    if triton.device.type == "cuda":  # the trial's graphs and buffers have been given back
        assert torch.cuda.memory_reserved() < reserved[0]


async def test_an_fp8_cache_gives_nearly_the_same_logprobs(tiny, device):
    found = []
    for kind in "auto", "fp8":
        options = {"backend": "triton", "device": device, "kv_cache_dtype": kind, **SMALL}
        async with open_engine(tiny, **options) as engine:
            reply = await complete(engine, TOKENS[:20], echo=True, logprobs=0, max_tokens=0)
        found.append(torch.tensor([token.logprob for token in reply.logprobs[1:]]))
    assert 0 < (found[0] - found[1]).abs().mean() < 0.1


async def test_a_checkpoints_scales_keep_an_fp8_cache_from_saturating(tiny, tmp_path, device):
    async def logprobs(model, kind):
        options = {"backend": "triton", "device": device, "kv_cache_dtype": kind, **SMALL}
        async with open_engine(model, dtype="float16", **options) as engine:
            reply = await complete(engine, TOKENS[:12], echo=True, logprobs=0, max_tokens=0)
        return torch.tensor([token.logprob for token in reply.logprobs[1:]])

    # The same model, but its keys and values are in the thousands.
    weights, scales = load_file(tiny / "model.safetensors"), {}
    for name, factor in ("q", 2**-10), ("k", 2**10), ("v", 2**11), ("o", 2**-11):
        for key in [key for key in weights if key.endswith(f"{name}_proj.weight")]:
            weights[key] = weights[key] * factor
            if name in "kv":
                scales[key.replace("weight", f"{name}_scale")] = torch.tensor(float(factor))
    errors, expected = [], await logprobs(tiny, "auto")
    for own in {}, scales:
        shutil.copytree(tiny, folder := tmp_path / str(len(own)))
        save_file(weights | own, folder / "model.safetensors")
        errors.append(float((await logprobs(folder, "fp8") - expected).abs().mean()))
    assert errors[1] < 0.1 < errors[0]
