"""The Qwen and Gemma vision families, from an image's file to the logprobs."""

import shutil
from functools import partial

import pytest
import torch

from tercet_engine import IMAGE, Chat, InvalidRequestError, open_engine
from tests.engine.models.families import rewrite
from tests.engine.vision.families import FAMILIES, Reference, chat
from tests.helpers import complete, together
from tests.vision import picture

TEXT = f"the fox {IMAGE} and a dog{IMAGE}{' or a cat' * 6}"
PICTURES = picture(0), picture(1, 20, 50)
REPLY = {"max_tokens": 6, "ignore_eos": True, "temperature": 0, "logprobs": 0}


@pytest.mark.parametrize("family", FAMILIES)
async def test_a_chat_with_images_matches_transformers(folder_of, family):
    theirs = Reference(folder := folder_of(family))
    inputs, asked = theirs.inputs(TEXT, *PICTURES), chat(TEXT, *PICTURES)
    rounding = Reference(folder, torch.bfloat16)
    # transformers would take this token in the reply for a part of an image.
    longer = REPLY | {"max_tokens": 40, "logit_bias": {theirs.model.config.image_token_id: -100}}
    for backend, dtype in ("reference", "float32"), ("cpu", "auto"):
        # Steps this small cut through every image that may be cut.
        async with open_engine(folder, backend=backend, dtype=dtype, step_tokens=7) as engine:
            assert engine.backend.startswith(backend)
            assert await engine.tokenize(asked) == inputs["input_ids"][0].tolist()
            reply = await complete(engine, asked, **longer)
        ours = torch.tensor([token.logprob for token in reply.logprobs])
        exact, rounded = (m.logprobs(inputs, reply.token_ids)[-40:] for m in (theirs, rounding))
        allowed = 1e-4 * exact.norm() if dtype == "float32" else 2 * (rounded - exact).norm()
        assert (ours - exact).norm() < allowed, backend


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "gemma3", "gemma4"])
async def test_a_reply_to_images_is_the_same_alone_cached_and_in_a_crowd(folder_of, family):
    chats = [chat(TEXT, picture(n), picture(9, 20 + 9 * n, 50)) for n in range(3)]
    async with open_engine(folder_of(family), step_tokens=7) as engine:
        alone = [(await complete(engine, each, **REPLY)).logprobs for each in chats]
        cached = [await complete(engine, each, **REPLY) for each in chats]
    async with open_engine(folder_of(family)) as engine:
        crowd = await together(*(partial(complete, engine, each, **REPLY) for each in chats))
    assert [reply.logprobs for reply in cached] == [reply.logprobs for reply in crowd] == alone
    assert all(reply.usage.cached_tokens >= reply.usage.prompt_tokens - 32 for reply in cached)
    assert alone[0] != alone[1]


async def test_a_multi_token_head_drafts_after_images(folder_of, tmp_path):
    def with_head(stored):
        query = next(name for name in stored if "language_model" in name and "q_proj" in name)
        layer = query.partition("self_attn")[0]
        own = {n.replace(layer, "layers.0."): t for n, t in stored.items() if n.startswith(layer)}
        norm = own["layers.0.input_layernorm.weight"]
        own |= {
            f"{n}.weight": norm for n in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        }
        own["fc.weight"] = torch.eye(len(norm), dtype=norm.dtype).repeat(1, 2)
        return stored | {f"mtp.{name}": tensor for name, tensor in own.items()}

    folder, found = (
        rewrite(shutil.copytree(folder_of("qwen3_5"), tmp_path / "model"), with_head),
        [],
    )
    for speculate in "off", "mtp":
        async with open_engine(folder, speculate=speculate, step_tokens=7) as engine:
            found.append((await complete(engine, chat(TEXT, *PICTURES), **REPLY)).logprobs)
            assert bool(engine.statistics().drafted_tokens) == (speculate == "mtp")
    assert found[0] == found[1]


async def test_a_prompt_is_not_scored_if_a_step_has_no_logits_for_a_whole_image(folder_of):
    async with open_engine(folder_of("gemma3"), step_tokens=7) as engine:
        with pytest.raises(InvalidRequestError, match="logprobs are not available"):
            await complete(engine, chat(TEXT, *PICTURES), echo=True, **REPLY)
        assert engine.statistics().steps == 0


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
async def test_two_workers_see_an_image_as_one_process_does(folder_of, family, forked_workers):
    found = []
    for tp in 1, 2:
        async with open_engine(folder_of(family), dtype="float32", tp=tp) as engine:
            reply = await complete(engine, chat(TEXT, *PICTURES), **REPLY)
        found.append([token.logprob for token in reply.logprobs])
    assert found[1] == pytest.approx(found[0], abs=1e-3)


def _without_tower_weights(folder):
    rewrite(folder, lambda stored: {n: t for n, t in stored.items() if "visual" not in n})


def _without_processor(folder):
    (folder / "preprocessor_config.json").unlink()


@pytest.mark.parametrize("strip", [_without_tower_weights, _without_processor])
async def test_a_checkpoint_stripped_of_its_tower_serves_text(folder_of, tmp_path, caplog, strip):
    strip(stripped := shutil.copytree(folder_of("qwen3_5"), tmp_path / "stripped"))
    asked = Chat([{"role": "user", "content": "the fox"}])
    async with open_engine(folder_of("qwen3_5")) as engine:
        tokens, expected = await engine.tokenize(asked), await complete(engine, asked, **REPLY)
    async with open_engine(stripped) as engine:
        assert await engine.tokenize(asked) == tokens
        assert (await complete(engine, asked, **REPLY)).logprobs == expected.logprobs
        with pytest.raises(InvalidRequestError, match="this model takes none"):
            await complete(engine, chat(IMAGE, picture(0)))
    assert "will take no images" in caplog.text


async def test_a_tower_with_a_tensor_that_it_does_not_read_is_not_used(folder_of, tmp_path, caplog):
    name = "model.visual.merger.linear_fc1.weight_scale"
    model = shutil.copytree(folder_of("qwen3_5"), tmp_path / "scaled")
    async with open_engine(rewrite(model, lambda stored: stored | {name: torch.ones(1)})) as engine:
        with pytest.raises(InvalidRequestError, match="this model takes none"):
            await complete(engine, chat(IMAGE, picture(0)))
    assert name in caplog.text


async def test_random_weights_fill_a_towers_scalars_too(folder_of):
    async with open_engine(folder_of("gemma4"), random_weights=True) as engine:
        reply = await complete(engine, chat(IMAGE, picture(0)), max_tokens=2, ignore_eos=True)
    assert len(reply.token_ids) == 2
