"""AWQ and GPTQ checkpoints against their dequantized weights."""

import pytest

from tercet_engine.checkpoints.checkpoint import Checkpoint
from tercet_engine.checkpoints.weights.safetensors import Weights
from tercet_engine.models.decoder import load_decoder
from tercet_engine.models.families.registry import read_architecture
from tests.engine.models.families import write_family
from tests.engine.models.logits import BACKENDS, TOKENS, ReferenceLogits, our_logits
from tests.engine.models.packing import SCHEMES, pack_beside


def write_packed(folder, family, scheme):
    floats = write_family(folder / "floats", family)
    return pack_beside(floats, folder / "packed", scheme), floats


@pytest.mark.parametrize(
    ("family", "scheme"), [*(("qwen2", s) for s in SCHEMES), ("glm4", "awq"), ("qwen3_moe", "gptq")]
)
def test_a_packed_checkpoint_matches_its_dequantized_weights(tmp_path, family, scheme):
    model, floats = write_packed(tmp_path, family, SCHEMES[scheme])
    # int8 activations come close to the bound, and one prompt's nine rows measure both too roughly.
    prompts = [TOKENS[start:] + TOKENS[:start] for start in range(0, len(TOKENS), 30)]
    expected = [ReferenceLogits(floats, tokens) for tokens in prompts]
    for backend, dtype in BACKENDS:
        found = (our_logits(model, backend, dtype, tokens) for tokens in prompts)
        error = sum(map(ReferenceLogits.error, expected, found))
        assert error < sum(each.allowed[dtype] for each in expected), (backend, dtype)


def test_it_stays_at_four_bits(tmp_path, reference, monkeypatch):
    checkpoint = Checkpoint(str(write_packed(tmp_path, "qwen2", SCHEMES["awq"])[0]))
    shape, loaded = read_architecture(checkpoint.config), []
    monkeypatch.setattr(reference, "matrix", lambda weight, bias: loaded.append(weight))
    load_decoder(shape, Weights(checkpoint.weight_files()), reference, 16)
    _embeddings, *layers = loaded
    assert {weight.bits for weight in layers} == {4}
    assert sum(weight.codes.nbytes for weight in layers) == 2 * 64 * (128 + 64 + 3 * 96) // 2
