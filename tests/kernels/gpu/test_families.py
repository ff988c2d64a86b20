"""Every family on the triton backend: its logits, its steps as graphs, and its replies."""

from functools import partial

import pytest
import torch
import triton
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from tercet_engine import IMAGE, open_engine
from tercet_engine.checkpoints.adapters import Adapter
from tercet_engine.checkpoints.sources import open_checkpoint
from tercet_engine.models.decoder import load_decoder
from tercet_engine.models.families.registry import read_architecture
from tercet_engine.types.options import EngineOptions
from tercet_kernels.gpu import programs
from tercet_kernels.gpu.backend import TritonBackend
from tercet_kernels.interface import Capacity
from tests.engine.audio import whispers
from tests.engine.models.families import FAMILIES, write_family, write_muse_glimmer
from tests.engine.models.logits import TOKENS, ReferenceLogits, our_logits
from tests.engine.vision import families as vision
from tests.helpers import complete, extended, together
from tests.vision import picture

SMALL = {"max_running": 4, "step_tokens": 32, "kv_cache_tokens": 1024}
# The interpreter takes long over each row, so it gets one family for each kind of layer.
KINDS = [
    *("qwen3_moe", "glm4", "ministral3", "qwen3_5_text", "qwen4_moe_text"),
    *("gemma4_text", "gpt_oss", "lfm2", "deepseek_v3"),
    *("gemma4_unified_text", "lfm2_moe", "lfm3", "minicpm5_moe", "mistral4", "nemotron_h"),
]


def pytest_generate_tests(metafunc):
    if "family" in metafunc.fixturenames:
        metafunc.parametrize("family", FAMILIES if torch.cuda.is_available() else KINDS)


def test_each_family_matches_transformers(tmp_path, device, family):
    model, tokens = write_family(tmp_path, family), TOKENS[: 19 if device == "cpu" else None]
    expected = ReferenceLogits(model, tokens)
    logits = our_logits(model, "triton", "float32", tokens, device)
    assert expected.error(logits) < expected.allowed["float32"]


def test_muse_glimmer_matches_transformers(tmp_path, device):
    model = write_muse_glimmer(tmp_path)
    expected = ReferenceLogits(model, TOKENS[:52], auto_class=AutoModelForImageTextToText)
    logits = our_logits(model, "triton", "float32", TOKENS[:52], device)
    assert expected.error(logits) < expected.allowed["float32"]


@pytest.mark.parametrize("dtype", [extended("float32"), "float16"])
def test_whisper_matches_transformers(tmp_path, tiny, device, dtype):
    folder = whispers.write_whisper(tmp_path, str(tiny), heads=1, layers=(1, 1))
    mel = whispers.features()
    logits = whispers.our_logits(folder, "triton", dtype, mel, device)
    error = whispers.error(logits, whispers.their_logits(folder, torch.float32, mel))
    assert error < (1e-4 if dtype == "float32" else 1e-2)


def test_an_adapters_own_embeddings_and_head_match_the_reference(tmp_path, tiny, device):
    pytest.importorskip("peft")
    from tests.engine.models.test_adapter_tables import BOTH, trained

    base = AutoModelForCausalLM.from_pretrained(tiny)
    trained(base, tmp_path, size := base.config.vocab_size + 3, BOTH)
    for index, token in (-1, 5), (0, size - 1):
        run = partial(our_logits, tiny, dtype="float32", tokens=[token, 9], adapter=index)
        expected = run("reference", adapters=[Adapter("a", str(tmp_path))])
        found = run("triton", device=device, adapters=[Adapter("a", str(tmp_path))])
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_step_reads_no_value_on_the_host_so_it_can_be_captured(tmp_path, monkeypatch, name):
    """Tensors on the meta device have no values to read."""
    on_host, backend = [], TritonBackend(torch.device("meta"), torch.bfloat16)
    backend.graphs = True
    monkeypatch.setattr(triton.KernelInterface, "__getitem__", lambda *_: lambda *_, **__: None)
    monkeypatch.setattr(programs, "run_at_once", on_host.append)
    monkeypatch.setattr(
        programs, "Capture", lambda device: lambda runs: [r(on_host.append) for r in runs]
    )
    checkpoint = open_checkpoint(str(write_family(tmp_path, name)), EngineOptions(), lambda: None)
    arch = read_architecture(checkpoint.config)
    decoder = load_decoder(arch, checkpoint.weights(arch.names), backend, 64)
    caches = backend.caches(backend.cache_layout(decoder.cache_specs), 9)
    backend.record(lambda ops: decoder.forward(ops, caches), Capacity(4, 1, 64))
    assert bool(on_host) == (name == "qwen4_moe_text")  # its n-gram table stays on the host


async def replies(engine, prompts, **sampling):
    ask = partial(complete, engine, max_tokens=3, ignore_eos=True, logprobs=0, seed=1, **sampling)
    found = await together(*(partial(ask, prompt) for prompt in prompts))
    return [(token.token_id, token.logprob) for reply in found for token in reply.logprobs]


@pytest.mark.parametrize(
    "name", ["qwen4_moe_text", "gemma4_text", "gpt_oss", "lfm2", "deepseek_v3"]
)
async def test_each_kind_of_layer_serves_the_references_replies(tmp_path, device, name):
    model, found = write_family(tmp_path, name), []
    for options in {"backend": "reference"}, {"backend": "triton", "device": device}:
        async with open_engine(model, dtype="float32", **SMALL, **options) as engine:
            assert engine.backend == options["backend"]
            found.append(await replies(engine, [TOKENS[:5], TOKENS[9:11]]))
    assert [*zip(*found[1], strict=True)] == [
        pytest.approx(x, abs=1e-3) for x in zip(*found[0], strict=True)
    ]


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"], ids=["M-RoPE, DeepStack", "bidirectional"])
async def test_an_image_gives_the_references_reply(tmp_path, device, name):
    model, found = vision.write_family(tmp_path, name), []
    for backend in "reference", "triton":
        options = {"backend": backend, "device": device, "dtype": "float32", **SMALL}
        async with open_engine(model, **options) as engine:
            found.append(await replies(engine, [vision.chat(IMAGE, picture(1, 20, 30))]))
    assert found[1] == [pytest.approx(pair, abs=1e-3) for pair in found[0]]


@pytest.mark.usefixtures("steady_dots")
@pytest.mark.parametrize("name", ["qwen3_5_moe_text", *KINDS[4:] * torch.cuda.is_available()])
async def test_an_exact_reply_is_the_same_in_a_crowd_and_in_other_chunks(tmp_path, device, name):
    model, dtype = write_family(tmp_path, name), "float16" if device == "cpu" else "auto"
    prompts = [TOKENS[:7], TOKENS[9:11]] if device == "cpu" else [TOKENS[n:] for n in range(40)]
    options = {"backend": "triton", "device": device, "dtype": dtype, "exact": True}
    async with open_engine(model, **options, **SMALL | {"step_tokens": 3}) as engine:
        alone = await replies(engine, prompts[:1])
    async with open_engine(model, **options, kv_cache_tokens=2**14) as engine:
        assert (await replies(engine, prompts))[:3] == alone
