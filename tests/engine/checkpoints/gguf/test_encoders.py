"""Embedders and rerankers from llama.cpp's converter, against sentence-transformers."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from sentence_transformers import CrossEncoder, SentenceTransformer

from tercet_engine import open_engine
from tercet_engine.checkpoints.checkpoint import Checkpoint
from tests.engine.checkpoints.gguf.converted import convert
from tests.engine.checkpoints.gguf.writing import read_whole, write_whole
from tests.engine.loading.test_loading import refusal
from tests.engine.tasks import models
from tests.engine.tasks.models import FAMILIES, texts, update

TEXTS = texts(3, 40, 1, 17)
_ROBERTA = FAMILIES["roberta"] | {"hidden_act": "gelu", "type_vocab_size": 1}
EMBEDDERS = {
    "bert": (FAMILIES["bert"], "cls"),
    "roberta": (_ROBERTA, "mean"),
    "modernbert": (FAMILIES["modernbert"] | {"global_attn_every_n_layers": 3}, "mean"),
    "qwen3": (FAMILIES["qwen3"], "lasttoken"),
    "embeddinggemma": (FAMILIES["embeddinggemma"] | {"query_pre_attn_scalar": 16}, "mean"),
}
RERANKERS = {
    "roberta": _ROBERTA,
    "modernbert": EMBEDDERS["modernbert"][0] | {"classifier_pooling": "mean"},
    "bert": FAMILIES["bert"],
}


def with_dense_layers(folder):
    listed = json.loads((folder / "modules.json").read_text())
    for name, (outputs, inputs) in {"2_Dense": (64, 48), "3_Dense": (48, 64)}.items():
        (folder / name).mkdir()
        save_file(
            {"linear.weight": torch.randn(outputs, inputs)}, folder / name / "model.safetensors"
        )
        config = {"in_features": inputs, "out_features": outputs, "bias": False}
        config["activation_function"] = "torch.nn.modules.linear.Identity"
        (folder / name / "config.json").write_text(json.dumps(config))
        listed.append({"name": name, "type": "sentence_transformers.models.Dense", "path": name})
    (folder / "modules.json").write_text(json.dumps(listed))
    update(folder / "config.json", layer_types=None, sliding_window=6)


@pytest.fixture(scope="module")
def converted(tmp_path_factory, llama_cpp):
    """Each model's folder has a GGUF file of the same name beside it."""
    root = tmp_path_factory.mktemp("encoders")
    for name, (settings, pooling) in EMBEDDERS.items():
        models.write_embedder(root / name, settings, pooling)
        update(root / name / "1_Pooling/config.json", pooling_mode=pooling)
    with_dense_layers(root / "embeddinggemma")
    for name, settings in RERANKERS.items():
        models.write_transformer(
            root / f"{name} ranks", "AutoModelForSequenceClassification", settings
        )
    models.write_qwen3(root / "qwen3-reranker", "AutoModelForCausalLM")
    for folder in root.iterdir():
        if "reranker" not in folder.name:
            update(folder / "tokenizer_config.json", bos_token="<s>")
    flags = ["--outtype", "f32", "--sentence-transformers-dense-modules"]
    convert(llama_cpp, [[each, "--outfile", f"{each}.gguf", *flags] for each in root.iterdir()])
    return root


async def vectors(model, inputs=TEXTS, **options):
    async with open_engine(model, **options) as engine:
        return np.array((await engine.embed(inputs)).vectors)


async def scores(model, **options):
    async with open_engine(model, **options) as engine:
        return (await engine.rerank("the dog", TEXTS)).scores


@pytest.mark.parametrize("name", EMBEDDERS)
async def test_an_embedder_matches_sentence_transformers(converted, name):
    expected = SentenceTransformer(str(converted / name)).encode(TEXTS, normalize_embeddings=True)
    for backend in "cpu", "reference":
        found = await vectors(converted / f"{name}.gguf", backend=backend)
        np.testing.assert_allclose(found, expected, atol=2e-5)


@pytest.mark.parametrize("name", ["roberta ranks", "modernbert ranks"])
async def test_a_reranker_matches_sentence_transformers(converted, name):
    theirs = CrossEncoder(str(converted / name))
    theirs.tokenizer.model_input_names = ["input_ids", "attention_mask"]
    expected = theirs.predict([("the dog", text) for text in TEXTS])
    for backend in "cpu", "reference":
        found = await scores(converted / f"{name}.gguf", backend=backend)
        np.testing.assert_allclose(found, expected, atol=2e-5)


async def test_qwen3s_reranker_scores_as_its_original(converted):
    expected = await scores(converted / "qwen3-reranker", backend="reference", dtype="float32")
    np.testing.assert_allclose(await scores(converted / "qwen3-reranker.gguf"), expected, atol=2e-5)


async def test_a_reranker_whose_pooler_was_dropped_is_refused(converted):
    assert "left out this BERT reranker's pooler" in await refusal(converted / "bert ranks.gguf")


async def test_ollamas_embeddinggemma_gives_the_same_vectors(converted, tmp_path):
    metadata, tensors = read_whole(model := converted / "embeddinggemma.gguf")
    metadata = {key.replace("gemma-embedding", "gemma3"): value for key, value in metadata.items()}
    metadata["general.architecture"] = "gemma3"
    for ours, theirs in ("dense_2", "dense.0"), ("dense_3", "dense.1"), ("output_norm", "norm"):
        tensors[f"{theirs}.weight"] = tensors.pop(f"{ours}.weight")
    ollamas = write_whole(tmp_path / "model.gguf", metadata, tensors)
    np.testing.assert_array_equal(await vectors(ollamas), await vectors(model))


async def test_a_real_embedder_matches_in_floats_and_nearly_in_8_bits(minilm, llama_cpp, tmp_path):
    checkpoint = Checkpoint(minilm)
    checkpoint.weight_files(), checkpoint.read("1_Pooling/config.json")
    jobs = [[checkpoint.folder, "--outfile", tmp_path / t, "--outtype", t] for t in ("f32", "q8_0")]
    convert(llama_cpp, jobs, real=True)
    inputs = ["Héllo, WORLD! [unused3] ##ing", "東京 is in Japan.\n\tIt's 2,025 km…", *TEXTS]
    expected = SentenceTransformer(str(checkpoint.folder)).encode(inputs)
    np.testing.assert_allclose(await vectors(tmp_path / "f32", inputs), expected, atol=2e-6)
    assert (await vectors(tmp_path / "q8_0", inputs) * expected).sum(1).min() > 0.999
