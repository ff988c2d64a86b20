import json
import shutil
import threading
from functools import partial

import numpy as np
import pytest
import torch
import trio
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoTokenizer, BertConfig, BertModel

from tercet_engine import (
    Client,
    ContextLengthError,
    GenerationError,
    InvalidRequestError,
    LoadError,
    OverloadedError,
    open_engine,
)
from tercet_engine.checkpoints.checkpoint import Checkpoint
from tercet_engine.loading.encoder_modules import load_modules
from tercet_engine.runtime.encoder_runner import Encoder
from tests.helpers import complete, together, until

TEXTS = ["a cat", "", "  Ein Hund läuft. 犬 😀\n", "The sea was calm that night. " * 30, "[SEP] a"]


@pytest.fixture(scope="module")
def layered(tmp_path_factory, minilm):
    """A tiny random model with every pooling, a projection and a default prompt."""
    folder = tmp_path_factory.mktemp("layered")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
    BertModel(BertConfig(num_hidden_layers=1, **sizes)).save_pretrained(folder / "base")
    AutoTokenizer.from_pretrained(minilm).save_pretrained(folder / "base")
    stack = [
        modules.Transformer(str(folder / "base"), max_seq_length=300),
        modules.Pooling(16, modules.Pooling.POOLING_MODES),
        modules.Dense(96, 24),
    ]
    prompt = {"prompts": {"query": "find: "}, "default_prompt_name": "query"}
    SentenceTransformer(modules=stack, **prompt).save(
        str(folder / "model"), create_model_card=False
    )
    return folder / "model"


@pytest.mark.parametrize("name", ["minilm", "layered"])
async def test_vectors_match_sentence_transformers(name, minilm, layered):
    model, long = minilm if name == "minilm" else layered, "word " * 600
    theirs = SentenceTransformer(str(model), device="cpu")
    async with open_engine(model) as engine:
        assert engine.max_context == theirs.max_seq_length
        with pytest.raises(ContextLengthError, match=r"input\[1\] has 60\d tokens"):
            await engine.embed(["a", long])
        ours = np.array((await engine.embed([*TEXTS, long], truncate=10**6)).vectors)
        with pytest.raises(InvalidRequestError, match="cannot generate"):
            await complete(engine, "a")
    expected = theirs.encode([*TEXTS, long])
    assert theirs.similarity_pairwise(ours, expected).min() > 0.999
    np.testing.assert_allclose(ours, expected, atol=1e-4)


@pytest.fixture
def passes(monkeypatch):
    """The inputs of each pass. A pass waits while `gate` is clear, and fails on the token 666."""
    seen, gate, encode = [], threading.Event(), Encoder.encode
    gate.set()

    def watched(encoder, inputs):
        seen.append(inputs)
        gate.wait()
        if any(666 in each.token_ids for each in inputs):
            raise RuntimeError("a fault")
        return encode(encoder, inputs)

    monkeypatch.setattr(Encoder, "encode", watched)
    return seen, gate


async def test_requests_share_a_step_and_a_bad_one_fails_alone(layered, passes):
    seen, gate = passes

    async def bad():
        with pytest.raises(GenerationError, match="a fault"):
            await engine.embed([[101, 5, 5, 666, 102]])

    async def release():
        await until(lambda: len(engine._core.leases._leases) == 8)
        gate.set()

    async with open_engine(layered) as engine:
        [alone] = (await engine.embed(["cat"])).vectors
        gate.clear()
        *results, _, _ = await together(*[partial(engine.embed, ["cat"])] * 7, bad, release)
    assert max(map(len, seen)) >= 4
    for result in results:
        assert result.vectors[0] == pytest.approx(alone, abs=1e-5)


async def test_a_large_request_lets_others_in_and_stops_when_cancelled(layered, passes):
    seen, gate = passes
    async with open_engine(layered, step_tokens=12) as engine:
        gate.clear()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(engine.embed, ["cat"] * 2000)
            await until(lambda: len(seen) == 2)
            gate.set()
            await engine.embed(["dog"])
            nursery.cancel_scope.cancel()
        statistics = engine.statistics()
        assert (statistics.running, statistics.waiting) == (0, 0)
        assert sum(map(len, seen)) < 1000


async def test_only_an_embedding_that_waits_gives_way_in_a_full_queue(layered, passes):
    (seen, gate), tickets, outcomes = passes, [], {}

    async def embed(name, user):
        try:
            await engine.bind(client=Client(user=user), admit=tickets.append).embed(["cat"] * 9)
            outcomes[name] = "done"
        except OverloadedError:
            outcomes[name] = "displaced"

    async with (
        open_engine(layered, max_running=1, max_waiting=1) as engine,
        trio.open_nursery() as nursery,
    ):
        try:
            seen.clear()
            gate.clear()
            nursery.start_soon(embed, "running", "hog")
            await until(lambda: seen and tickets[0].state == "running")
            nursery.start_soon(embed, "waiting", "hog")
            await until(lambda: len(tickets) == 2)
            assert [ticket.state for ticket in tickets] == ["running", "waiting"]
            nursery.start_soon(embed, "new", "other")
            await until(lambda: len(tickets) == 3)
        finally:
            gate.set()
        await until(lambda: len(outcomes) == 3)
    assert outcomes == {"running": "done", "waiting": "displaced", "new": "done"}
    assert [ticket.queue_seconds is None for ticket in tickets[::2]] == [False, False]


async def test_what_cannot_be_computed_is_refused_by_name(layered, tmp_path):
    for name, change, complaint in [
        ("modules.json", lambda m: [*m, {"type": "mine.Magic", "path": ""}], r"mine\.Magic"),
        ("1_Pooling/config.json", lambda c: c | {"pooling_mode": "median"}, "median"),
        (
            "config.json",
            lambda c: c | {"auto_map": {"AutoModel": "x.Y"}, "model_type": "mine"},
            "code of its own",
        ),
        (
            "config.json",
            lambda c: c | {"num_hidden_layers": 2},
            r"lack the tensor encoder\.layer\.1",
        ),
    ]:
        path = shutil.copytree(layered, tmp_path / "copy", dirs_exist_ok=True) / name
        path.write_text(json.dumps(change(json.loads(path.read_text()))))
        with pytest.raises(LoadError, match=complaint):
            async with open_engine(tmp_path / "copy"):
                pass


def update(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


async def test_saved_truncation_matches_sentence_transformers(layered, tmp_path):
    stack = [*SentenceTransformer(str(layered), device="cpu"), modules.Normalize()]
    SentenceTransformer(modules=stack, truncate_dim=10).save(str(tmp_path), create_model_card=False)
    update(tmp_path / "tokenizer_config.json", truncation_side="left")
    (tmp_path / "sentence_bert_config.json").unlink()
    (tmp_path / "sentence_roberta_config.json").write_text(
        '{"max_seq_length": 99, "tokenizer_args": {"model_max_length": 9}}'
    )
    async with open_engine(tmp_path) as engine:
        ours = np.array((await engine.embed(TEXTS, truncate=10**6)).vectors)
        with pytest.raises(InvalidRequestError, match="from 1 to 10"):
            await engine.embed(TEXTS, dimensions=11)
    expected = SentenceTransformer(str(tmp_path), device="cpu").encode(TEXTS)
    np.testing.assert_allclose(ours, expected, atol=1e-4)


HIDDEN = {"method": "forward", "method_output_name": "last_hidden_state"}
EARLIER_LAYER = HIDDEN | {"method_output_name": ["hidden_states", 0]}


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("sentence_bert_config.json", "modality_config", {"text": HIDDEN, "message": HIDDEN}),
        ("sentence_bert_config.json", "modality_config", {"text": EARLIER_LAYER}),
        ("sentence_bert_config.json", "transformer_task", "fill-mask"),
        ("sentence_bert_config.json", "processing_kwargs", {"text": {"add_special_tokens": False}}),
        ("sentence_bert_config.json", "config_args", {"is_causal": False}),
        ("config_sentence_transformers.json", "model_type", "SparseEncoder"),
        ("config_sentence_transformers.json", "truncate_dim", 0),
        ("1_Pooling/config.json", "pooling_mode_median_tokens", True),
        ("2_Dense/config.json", "module_input_name", "token_embeddings"),
        ("3_Normalize/config.json", "module_output_name", "unit_embedding"),
    ],
)
def test_a_saved_setting_that_we_do_not_apply_is_refused(layered, tmp_path, file, key, value):
    shutil.copytree(layered, tmp_path, dirs_exist_ok=True)
    normalize = {"type": "sentence_transformers.models.Normalize", "path": "3_Normalize"}
    listed = json.loads((tmp_path / "modules.json").read_text())
    (tmp_path / "modules.json").write_text(json.dumps([*listed, normalize]))
    (tmp_path / "3_Normalize").mkdir()
    modules.Normalize().save(str(tmp_path / "3_Normalize"))
    update(tmp_path / file, **{key: value})
    with pytest.raises(LoadError, match=key):
        load_modules(Checkpoint(str(tmp_path)), torch.device("cpu"))
