import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tercet_engine import ContextLengthError, LoadError, open_engine
from tests.engine.tasks.models import FAMILIES, texts, update, write_embedder

TEXTS = [*texts(3, 40, 1, 150, 17), "a <pad> fox"]
POOLINGS = {"mean": lambda x: x.mean(0), "cls": lambda x: x[0], "lasttoken": lambda x: x[-1]}


async def embedded(folder, **options):
    """The backend's family, the inputs' tokens, and their vectors."""
    async with open_engine(folder, **options) as engine:
        vectors = np.array((await engine.embed(TEXTS)).vectors)
        if engine.backend != "reference":
            alone = [(await engine.embed([text])).vectors[0] for text in TEXTS]
            np.testing.assert_array_equal(vectors, alone)
        inputs = [await engine.tokenize(text) for text in TEXTS]
        return engine.backend.partition("-")[0], inputs, vectors


@torch.inference_mode()
def expected(model, inputs, pooling="mean"):
    states = (model(torch.tensor([ids])).last_hidden_state[0].float() for ids in inputs)
    return torch.stack([*map(POOLINGS[pooling], states)]).numpy()


def error(ours, theirs):
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


@pytest.mark.parametrize("family", FAMILIES)
async def test_a_family_matches_transformers_whatever_its_batch(tmp_path, family):
    model = write_embedder(tmp_path, FAMILIES[family], "mean")
    backend, inputs, ours = await embedded(tmp_path)
    exact = expected(model, inputs)
    assert backend == "cpu"
    assert max(map(error, ours, exact)) < 1e-4
    backend, _, ours = await embedded(tmp_path, dtype="bfloat16")
    assert backend == "cpu"
    assert 1e-4 < error(ours, exact) < 2 * error(expected(model.bfloat16(), inputs), exact)


@pytest.mark.parametrize("pooling", ["cls", "lasttoken"])
@pytest.mark.parametrize("family", ["roberta", "modernbert", "qwen3"])
async def test_a_pooled_token_matches_in_steps_shorter_than_an_input(tmp_path, family, pooling):
    model = write_embedder(tmp_path, FAMILIES[family], pooling)
    backend, inputs, ours = await embedded(tmp_path, step_tokens=64)
    assert backend == "cpu"
    assert max(map(error, ours, expected(model, inputs, pooling))) < 1e-4


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        (FAMILIES["bert"], {"backend": "reference"}),
        (FAMILIES["bert"] | {"hidden_act": "relu"}, {}),
        (FAMILIES["bert"] | {"is_decoder": True}, {}),
        (FAMILIES["llama"] | {"hidden_act": "gelu"}, {"backend": "cpu"}),
        ({"model_type": "mpnet"}, {}),
    ],
)
async def test_what_our_layers_lack_runs_on_transformers_modules(tmp_path, settings, options):
    model = write_embedder(tmp_path, settings, "mean")
    backend, inputs, ours = await embedded(tmp_path, **options)
    assert backend == "reference"
    assert error(ours, expected(model, inputs)) < 1e-4


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
async def test_by_default_no_stored_weight_is_rounded(tmp_path, stored):
    model = write_embedder(tmp_path, FAMILIES["qwen3"], "mean")
    model.to(stored).save_pretrained(tmp_path)
    dtype = "bfloat16" if stored == torch.bfloat16 else "float32"
    np.testing.assert_array_equal(
        (await embedded(tmp_path))[2], (await embedded(tmp_path, dtype=dtype))[2]
    )


@pytest.mark.parametrize("backend", ["cpu", "reference"])
async def test_robertas_context_leaves_out_the_positions_before_its_first(tmp_path, backend):
    write_embedder(tmp_path, FAMILIES["roberta"], "mean")
    async with open_engine(tmp_path, backend=backend) as engine:
        assert (await engine.embed([[0, *[9] * 196, 2]])).prompt_tokens == 198
        with pytest.raises(ContextLengthError):
            await engine.embed([[0, *[9] * 197, 2]])


async def test_every_tensor_is_read_or_harmless(tmp_path):
    write_embedder(tmp_path, FAMILIES["bert"], "mean")
    before, path = (await embedded(tmp_path))[2], tmp_path / "model.safetensors"
    tensors = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x
        for name, x in load_file(path).items()
    }
    save_file(tensors | {"cls.predictions.bias": torch.ones(3)}, path)
    np.testing.assert_array_equal((await embedded(tmp_path))[2], before)
    update(tmp_path / "config.json", num_hidden_layers=1)
    with pytest.raises(LoadError, match=r"have the tensor bert\.encoder\.layer\.1"):
        await embedded(tmp_path)
