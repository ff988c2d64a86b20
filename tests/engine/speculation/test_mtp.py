"""A multi-token head computes what transformers' does, and changes no reply."""

from functools import partial

import pytest
import torch

from tercet_engine import LoadError, Sampling, open_engine
from tercet_engine.loading.memory import sizing
from tercet_engine.speculation.mtp import MtpDrafter
from tercet_engine.types.errors import NotEnoughMemoryError
from tests.engine.checkpoints.gguf.converted import CASES, convert
from tests.engine.models.families import filled, rewrite, write_adapter, write_family
from tests.engine.models.logits import TOKENS
from tests.engine.models.packing import SCHEMES, pack_beside
from tests.engine.speculation.heads import PROMPT, Head, draft, error, watch_passes
from tests.helpers import complete, together

FAMILIES = [
    *("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "qwen4_text", "qwen4_moe_text"),
    *("glm4_moe", "glm4_moe_lite", "deepseek_v3"),
]
EXACT = {"backend": "reference", "dtype": "float32"}
# In bfloat16, one variant's rounding may choose another expert. The float32 tests cover the choice.
ALL_EXPERTS = {"n_group": 1, "topk_group": 1, "n_routed_experts": 4, "num_experts_per_tok": 4}


@pytest.fixture(scope="module")
def heads(tmp_path_factory):
    made = {}

    def head(family, **own):
        if (key := (family, *own.items())) not in made:
            settings = CASES.get(family, (family, {}))[1] | own
            settings = settings | ({"ple_layer_ids": [1]} if family == "qwen4_moe_text" else {})
            made[key] = Head(tmp_path_factory.mktemp(family), family, **settings)
        return made[key]

    return head


@pytest.fixture
def passes(monkeypatch):
    return watch_passes(monkeypatch)


@pytest.mark.parametrize("family", FAMILIES)
async def test_its_logits_match_transformers(heads, passes, family):
    await draft(heads(family).folder, **EXACT)
    assert error(heads(family), passes) < 1e-4


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen4_text", "deepseek_v3"])
async def test_they_match_on_cpu(heads, passes, family, loop):
    head = heads(family, **(ALL_EXPERTS if family == "deepseek_v3" else {}))
    await draft(head.folder, backend="cpu")
    rounded = [head.logits(tokens, drafts, torch.bfloat16) for tokens, drafts, _ in passes]
    assert error(head, passes) < 2 * error(head, passes, rounded)


async def test_they_match_from_gguf(heads, passes, llama_cpp, tmp_path):
    files = {name: tmp_path / f"{name}.gguf" for name in FAMILIES if name in CASES}
    del files["deepseek_v3"]  # the converter drops its head
    jobs = [[heads(name).folder, "--outfile", to, "--outtype", "f32"] for name, to in files.items()]
    convert(llama_cpp, jobs)
    for name, file in files.items():
        passes.clear()
        await draft(file, **EXACT)
        assert error(heads(name), passes) < 1e-4, name


@pytest.fixture(scope="module", params=["qwen3_5_text", "glm4_moe"])
def model(request, heads):
    return heads(request.param).folder


# With few tokens to choose from, even a random head is often right.
FEW = {"logit_bias": {40: 30, 41: 30}, "logprobs": 1, "max_tokens": 60}


async def replies(model, adapter=None, **options):
    async with open_engine(model, **options) as engine:
        calls = [partial(complete, engine, TOKENS[: 9 + 20 * n], seed=n, **FEW) for n in range(3)]
        calls += [partial(complete, engine, PROMPT, seed=3, echo=True, adapter=adapter, **FEW)]
        found = await together(*calls)
        return [(reply.token_ids, reply.logprobs) for reply in found], engine.statistics()


@pytest.mark.parametrize("options", [{}, {"kv_cache_tokens": 160, "step_tokens": 7}], ids=str)
async def test_replies_are_the_same_with_and_without(model, loop, options):
    expected, _ = await replies(model, speculate="off", **options)
    ours, statistics = await replies(model, speculate="mtp", **options)
    assert ours == expected
    assert statistics.drafted_tokens > statistics.accepted_tokens > (5 if options else 30)
    assert statistics.blocks_held == 0


@pytest.mark.usefixtures("forked_workers")
async def test_two_ranks_with_an_adapter_draft_as_one_does(model, passes, tmp_path):
    options = {"lora": {"a": write_adapter(tmp_path, model, 1, target_modules=["o_proj"])}}
    drafts = []
    for ranks in 1, 2:
        passes.clear()
        async with open_engine(model, speculate="mtp", tp=ranks, **EXACT, **options) as engine:
            await complete(engine, PROMPT, seed=1, max_tokens=12, ignore_eos=True, adapter="a")
        drafts.append([its for _, its, _ in passes if its])
    assert drafts[0] == drafts[1] != []


async def test_by_default_it_drafts_until_its_drafts_fail(model, caplog, monkeypatch):
    runs, run, never = [], MtpDrafter._run, 40

    def wrong(*args):
        runs.append(1)
        return [sample._replace(token_id=never) for sample in run(*args)]

    monkeypatch.setattr(MtpDrafter, "_run", wrong)
    async with open_engine(model) as engine:
        sampling = {"seed": 1, "max_tokens": 300, "ignore_eos": True, "logit_bias": {never: -100}}
        await complete(engine, PROMPT, **sampling)
    assert 0 < len(runs) < 30


async def test_a_cancelled_request_has_freed_its_blocks(model):
    async with open_engine(model, speculate="mtp") as engine:
        async with engine.generate(PROMPT, Sampling(ignore_eos=True)) as stream:
            while not engine.statistics().drafted_tokens:
                await anext(stream)
        assert engine.statistics().blocks_held == 0


@pytest.mark.usefixtures("forked_workers")
async def test_a_missing_or_damaged_head_fails_a_load_only_if_it_was_asked_for(tmp_path, caplog):
    plain = write_family(tmp_path / "plain", "qwen3_5_text", mtp_num_hidden_layers=1)
    damaged = rewrite(
        Head(tmp_path, "qwen3_5_text").folder,
        lambda stored: {
            name: each
            for name, each in stored.items()
            if "0.mlp.up" not in name or "mtp" not in name
        },
    )
    for folder, problem in (plain, "has none"), (damaged, "lack the tensor mtp.layers.0.mlp.up"):
        with pytest.raises(LoadError, match=problem):
            async with open_engine(folder, speculate="mtp"):
                pass
        expected, _ = await replies(folder, speculate="off")
        for _ in "cold", "warm":
            assert (await replies(folder))[0] == expected
    assert (await replies(damaged, isolate=True))[0] == expected
    assert caplog.text.count("drafts go without the multi-token head") == 3


async def test_it_takes_no_room_that_the_model_had_without_it(model, monkeypatch, caplog):
    async def blocks(**options):
        async with open_engine(model, **options) as engine:
            return engine.statistics().blocks_total

    monkeypatch.setattr(sizing, "_CPU_CACHE_BYTES", 2**22)
    assert await blocks() == await blocks(speculate="off")
    assert "without" not in caplog.text
    monkeypatch.setattr(sizing, "available_memory", lambda: 0)
    with pytest.raises(NotEnoughMemoryError) as refused:
        await blocks(speculate="off")
    monkeypatch.setattr(sizing, "available_memory", lambda: refused.value.shortfall + 2**22)
    with pytest.raises(NotEnoughMemoryError) as too_many:
        await blocks(speculate="off", kv_cache_tokens=2**20)
    most = int(str(too_many.value).rpartition(" ")[2])
    assert await blocks(kv_cache_tokens=most)
    assert "without the multi-token head: not enough memory" in caplog.text


async def test_it_may_stay_in_floats_beside_a_quantized_model(tmp_path, passes):
    head, scheme = Head(tmp_path, "qwen3_5_text"), SCHEMES["gptq in the order of activation"]
    packed = pack_beside(head.folder, tmp_path / "packed", scheme, r"^model.*mlp.*_proj\.weight")
    found = []
    for folder in head.folder, packed:  # the first now has the dequantized weights
        passes.clear()
        await draft(folder, **EXACT)
        found.append({(*tokens, None, *drafts): logits for tokens, drafts, logits in passes})
    # Which steps have drafts depends on when the second reply arrives.
    both = [*found[0].keys() & found[1].keys()]
    expected, ours = (torch.stack([each[key] for key in both]) for each in found)
    assert (ours - expected).norm() < 1e-4 * expected.norm()


async def test_its_cache_comes_back_from_disk(heads, passes, tmp_path):
    head, options = heads("glm4_moe"), {"kv_disk_bytes": 2**24, "cache_dir": tmp_path}
    for _ in "computed", "restored":
        passes.clear()
        async with open_engine(head.folder, speculate="mtp", **EXACT, **options) as engine:
            reply = await complete(engine, TOKENS, max_tokens=4, ignore_eos=True, temperature=0)
    assert reply.usage.cached_tokens > 100
    assert error(head, passes) < 1e-4


async def test_a_head_that_gives_nan_gives_no_drafts(tmp_path):
    folder = rewrite(Head(tmp_path, "qwen3_5_text").folder, filled("mtp.fc", torch.nan))
    ours, statistics = await replies(folder, speculate="mtp")
    assert ours == (await replies(folder, speculate="off"))[0]
    assert statistics.drafted_tokens == 0
