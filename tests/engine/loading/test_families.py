"""Opening each family: wrapped with a tower, on a GPU, and with no weights."""

import pytest
import torch
import transformers

from tercet_engine import IMAGE, Chat, InvalidRequestError, open_engine
from tests.engine.models.families import BEYOND_LLAMA, randomize, write_family
from tests.engine.models.logits import TOKENS
from tests.helpers import complete
from tests.vision import picture, saved

_PIXTRAL = {"model_type": "pixtral", "hidden_size": 32, "intermediate_size": 32, "head_dim": 16}
_PIXTRAL |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
_QWEN = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
_QWEN |= {"out_hidden_size": 64, "num_position_embeddings": 4}


@pytest.mark.parametrize(
    ("wrapper", "family", "tower"),
    [
        ("mistral3", "ministral3", _PIXTRAL),
        ("mistral3", "mistral", _PIXTRAL),
        ("qwen4", "qwen4_text", _QWEN),
        ("qwen4_moe", "qwen4_moe_text", _QWEN),
    ],
)
async def test_a_model_whose_tower_we_lack_serves_text(tmp_path, wrapper, family, tower):
    text = transformers.AutoConfig.from_pretrained(write_family(tmp_path, family)).to_dict()
    config = transformers.AutoConfig.for_model(wrapper, text_config=text, vision_config=dict(tower))
    theirs = randomize(transformers.AutoModelForImageTextToText.from_config(config)).eval()
    theirs.save_pretrained(tmp_path)
    async with open_engine(tmp_path, dtype="float32") as engine:
        reply = await complete(engine, TOKENS, max_tokens=5, ignore_eos=True, logprobs=0, seed=0)
        with pytest.raises(InvalidRequestError, match="this model takes none"):
            await complete(
                engine, Chat([{"role": "user", "content": IMAGE}], images=[saved(picture(0))])
            )
    with torch.inference_mode():
        rows = theirs(torch.tensor([TOKENS + reply.token_ids])).logits[0, -6:-1].log_softmax(-1)
    expected = rows[range(5), reply.token_ids].tolist()
    assert [token.logprob for token in reply.logprobs] == pytest.approx(expected, rel=1e-4)
    async with open_engine(tmp_path) as engine:
        assert engine.backend.startswith("cpu")


@pytest.mark.parametrize("family", BEYOND_LLAMA)
async def test_each_family_runs_on_random_weights(tmp_path, family):
    (write_family(tmp_path, family) / "model.safetensors").unlink()
    async with open_engine(tmp_path, random_weights=True) as engine:
        assert engine.backend.startswith("cpu")
        reply = await complete(engine, TOKENS, max_tokens=3, ignore_eos=True)
    assert reply.usage.completion_tokens == 3
