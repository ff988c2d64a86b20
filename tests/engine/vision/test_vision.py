import io
import json
import re
import shutil
import threading
from functools import partial

import matplotlib.cbook
import numpy as np
import peft
import pytest
import torch
import transformers
import trio
from PIL import Image
from sklearn.datasets import load_sample_image
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from tercet_engine import (
    IMAGE,
    Chat,
    Client,
    InvalidRequestError,
    LoadError,
    OverloadedError,
    Sampling,
    open_engine,
)
from tercet_engine.checkpoints.checkpoint import Checkpoint
from tercet_engine.vision import decoding, towers
from tercet_engine.vision import encoder as image_encoder
from tests.engine.models.families import rewrite
from tests.engine.models.packing import SCHEMES, pack_beside
from tests.helpers import complete, together, until
from tests.hub import first_served
from tests.support.tiny_model import TEMPLATE
from tests.vision import IMAGENET, VISION, picture, saved, write_idefics3, write_internvl

PICTURES = [picture(0), picture(1, 30, 30)]
SHORT = {"max_tokens": 6, "ignore_eos": True, "temperature": 0}


def chat(text, *images):
    files = [image if isinstance(image, bytes) else saved(image) for image in images]
    return Chat([{"role": "user", "content": text}], images=files)


async def scored(model, **options):
    """The tokens and logprobs of a chat with two images, in chunks that cut through them."""
    async with open_engine(model, step_tokens=7, **options) as engine:
        asked = chat(f"a{IMAGE}the fox{IMAGE}", *PICTURES)
        reply = await complete(engine, asked, echo=True, logprobs=0, **SHORT)
    return [t.token_id for t in reply.logprobs], [t.logprob for t in reply.logprobs[1:]]


@torch.inference_mode()
def their_logprobs(model, tokens, **inputs):
    theirs = transformers.AutoModelForImageTextToText.from_pretrained(model)
    rows = theirs(input_ids=torch.tensor([tokens]), **inputs).logits[0, :-1].log_softmax(-1)
    return rows[range(len(rows)), tokens[1:]].tolist()


@pytest.mark.parametrize("family", ["Idefics3", "SmolVLM"])
async def test_idefics3_matches_transformers(tmp_path, family, loop):
    seeing = write_idefics3(tmp_path, family)
    tokenizer = transformers.AutoTokenizer.from_pretrained(seeing)
    images = Idefics3ImageProcessorPil.from_pretrained(seeing)
    processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=4)
    text = "<|im_start|>user\na<image>the fox<image><|im_end|><|im_start|>assistant\n"
    inputs = processor(text=[text], images=[PICTURES], return_tensors="pt")
    tokens, logprobs = await scored(seeing, dtype="float32")
    assert tokens[:-6] == inputs["input_ids"][0].tolist()
    expected = their_logprobs(seeing, tokens, pixel_values=inputs["pixel_values"])
    assert logprobs == pytest.approx(expected, abs=1e-3)
    _, on_cpu = await scored(seeing)
    assert on_cpu[:-6] == pytest.approx(expected[:-6], abs=0.25)


async def test_an_awq_internvl_matches_its_dequantized_weights(tmp_path):
    floats = write_makers(write_internvl(tmp_path / "hf"), tmp_path / "floats")
    packed = pack_beside(floats, tmp_path / "packed", SCHEMES["awq"], r"^language.*_proj\.weight")
    options = {"dtype": "float32", "chat_template": TEMPLATE}
    (tokens, ours), (expected, theirs) = [await scored(m, **options) for m in (packed, floats)]
    assert (tokens, ours) == (expected, pytest.approx(theirs, abs=1e-3))


def in_the_makers_format(tensors):
    names = {
        r"^(model\.)?vision_tower": "vision_model",
        r"encoder\.layer\.": "encoder.layers.",
        "cls_token": "class_embedding",
        "position_embeddings": "position_embedding",
        "patch_embeddings.projection": "patch_embedding",
        "lambda_": "ls",
        "attention.projection_layer": "attn.proj",
        r"attention\.(._norm)": r"attn.\1",
        "layernorm_before": "norm1",
        "layernorm_after$|layernorm_after(?=.)": "norm2",
        ".*projector.layer_norm": "mlp1.0",
        ".*projector.linear_1": "mlp1.1",
        ".*projector.linear_2": "mlp1.3",
        r"^(model\.)?language_model\.(model\.)?(?!lm_head)": "language_model.model.",
        "^lm_head": "language_model.lm_head",
    }
    result = {}
    for name, tensor in tensors.items():
        if ".attention.q_proj" in name:
            tensor = torch.cat([tensors[name.replace("q_proj", f"{p}_proj")] for p in "qkv"])
        elif re.search(r"\.attention\.[kv]_proj", name):
            continue
        for ours, theirs in (names | {r"\.attention.q_proj": ".attn.qkv"}).items():
            name = re.sub(ours, theirs, name)
        result[name] = tensor
    return result


def write_makers(model, folder):
    makers = rewrite(shutil.copytree(model, folder), in_the_makers_format)
    config = {
        "model_type": "internvl_chat",
        "auto_map": {"AutoConfig": "code.Config"},
        "llm_config": json.loads((model / "config.json").read_text())["text_config"],
        "vision_config": VISION | {"qkv_bias": True, "model_type": "intern_vit_6b"},
        "ps_version": "v2",
        "max_dynamic_patch": 12,
        "dynamic_image_size": True,
        "use_thumbnail": True,
    }
    (makers / "config.json").write_text(json.dumps(config))
    for name in "chat_template.json", "preprocessor_config.json":
        (makers / name).unlink()
    return makers


async def test_internvl_matches_transformers_in_both_formats(tmp_path):
    model = write_internvl(tmp_path / "hf")
    tokens, logprobs = await scored(model, dtype="float32")
    images = transformers.GotOcr2ImageProcessorPil(size={"height": 32, "width": 32}, **IMAGENET)
    inputs = images(images=PICTURES, crop_to_patches=True, return_tensors="pt")
    first, second = (
        f"<img>{'<IMG_CONTEXT>' * 4 * n}</img>\n" for n in inputs["num_patches"].tolist()
    )
    text = transformers.AutoTokenizer.from_pretrained(model).decode(tokens[:-6])
    assert text == f"<|im_start|>user\na{first}the fox{second}<|im_end|><|im_start|>assistant\n"
    expected = their_logprobs(model, tokens, pixel_values=inputs["pixel_values"])
    assert logprobs == pytest.approx(expected, abs=1e-3)

    makers = write_makers(model, tmp_path / "makers")
    template = TEMPLATE.replace("<|im_end|>\n", "<|im_end|>")  # it takes only strings
    assert await scored(makers, dtype="float32", chat_template=template) == (tokens, logprobs)


async def test_smolvlm_describes_real_pictures_as_it_does_under_transformers(tmp_path):
    checkpoint = Checkpoint(first_served("HuggingFaceTB/SmolVLM-256M-Instruct"))
    for path in checkpoint.folder.iterdir():
        (tmp_path / path.name).symlink_to(path)
    # One tile for each picture, as the usual seventeen take a CPU half a minute.
    settings = checkpoint.read("preprocessor_config.json") | {"do_image_splitting": False}
    (tmp_path / "preprocessor_config.json").unlink()
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    processor = transformers.AutoProcessor.from_pretrained(tmp_path)
    theirs = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path, dtype=torch.float32)
    portrait = Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    question = "What is this? Be brief."
    parts = [{"type": "image"}, {"type": "text", "text": question}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": parts}], add_generation_prompt=True
    )
    async with open_engine(tmp_path) as engine:
        assert engine.backend.startswith("cpu-")
        for image, word in (
            (Image.fromarray(load_sample_image("flower.jpg")), "flower"),
            (portrait, "uniform|woman|flag"),
        ):
            reply = await complete(
                engine, chat(IMAGE + question, image), temperature=0, max_tokens=10
            )
            inputs = processor(text=text, images=[image], return_tensors="pt")
            output = theirs.generate(**inputs, do_sample=False, max_new_tokens=10)[0].tolist()
            assert reply.token_ids == output[reply.usage.prompt_tokens :]
            assert re.search(word, reply.text.lower()), reply.text


async def test_the_prefix_cache_keys_on_the_pixels_and_a_typed_marker_is_text(seeing):
    async with open_engine(seeing) as engine:

        async def ask(text, *images):
            return await complete(engine, chat(text, *images), logprobs=0, **SHORT)

        text = f"{'the fox ' * 12}{IMAGE}{' a dog' * 12}"
        first, other = await ask(text, picture(0)), await ask(text, picture(2))
        same = await ask(text, saved(picture(0), "WEBP", lossless=True))
        assert first.logprobs == same.logprobs != other.logprobs
        assert (
            0
            < other.usage.cached_tokens
            <= 48
            < first.usage.prompt_tokens - 16
            <= same.usage.cached_tokens
        )
        [marker] = await engine.tokenize("<image>")
        plain, typed = [await engine.tokenize(chat(t + IMAGE, picture(0))) for t in ("", "<image>")]
        assert typed.count(marker) == plain.count(marker) > 0
        assert await engine.detokenize(typed) == (await engine.detokenize(plain)).replace(
            "\n", "\n<image>", 1
        )
        with pytest.raises(InvalidRequestError, match="has 1 images"):
            await ask("no place for it", picture(0))


async def test_encoding_lets_other_replies_go_on_and_stops_when_cancelled(seeing, monkeypatch):
    steps_seen = []

    def advance(tower, stage, x):
        steps_seen.append(engine.statistics().steps)
        return x

    monkeypatch.setattr(towers.VisionTower, "run_stage", advance)
    monkeypatch.setattr(towers.VisionTower, "stages", 10**9)
    async with open_engine(seeing, max_running=2, max_waiting=0) as engine:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(complete, engine, chat(IMAGE, picture(0)))
            await until(lambda: steps_seen)
            await complete(engine, "a", max_tokens=200, ignore_eos=True)
            assert any(0 < steps < 200 for steps in steps_seen)
            nursery.start_soon(complete, engine, chat(IMAGE, picture(1)))
            await until(lambda: engine._admission.taken == 2)
            with pytest.raises(OverloadedError):
                await complete(engine, "a")
            nursery.cancel_scope.cancel()
        await complete(engine, "a", **SHORT)
        pieces = len(steps_seen)
        await together(*[partial(complete, engine, "a", **SHORT)] * 2)
        assert len(steps_seen) == pieces


async def test_decoding_holds_up_no_text_and_stops_when_cancelled(seeing, monkeypatch):
    begun, gate = [], threading.Event()

    def held(data):
        begun.append(data)
        gate.wait()
        return decoding.decode(data)

    monkeypatch.setattr(image_encoder, "decode", held)
    async with open_engine(seeing) as engine:
        async with trio.open_nursery() as nursery:
            for seed in range(10):
                nursery.start_soon(complete, engine, chat(IMAGE * 2, picture(seed), picture(99)))
            await until(lambda: len(begun) == 2)
            assert (await complete(engine, "a", **SHORT)).token_ids
            nursery.cancel_scope.cancel()
            gate.set()
        assert len(begun) == 2


@pytest.mark.parametrize(("room", "decodes"), [(2, [1, 1]), (1, [1, 2]), (0, [2, 2])])
async def test_an_image_is_preprocessed_once_if_there_is_room_for_its_pixels(
    seeing, monkeypatch, room, decodes
):
    decoded, files = [], [saved(picture(seed)) for seed in range(4)]
    tiles, _ = towers.find_tower(Checkpoint(str(seeing))).tile(picture(0))
    monkeypatch.setattr(image_encoder, "_KEPT_PIXEL_BYTES", room * sum(t.x.nbytes for t in tiles))
    monkeypatch.setattr(image_encoder, "decode", lambda f: decoded.append(f) or decoding.decode(f))
    async with open_engine(seeing) as engine:
        # A request that is still generating has given its room back.
        async with engine.generate(chat(IMAGE * 2, *files[:2]), Sampling(**SHORT)):
            await complete(engine, chat(IMAGE * 2, *files[2:]), **SHORT)
    assert [decoded.count(file) for file in files] == decodes * 2


async def test_tenants_and_salts_share_no_cached_image(seeing, monkeypatch):
    decoded, counts = [], []
    monkeypatch.setattr(image_encoder, "decode", lambda f: decoded.append(f) or decoding.decode(f))
    async with open_engine(seeing) as engine:
        for client in Client(), Client(user="b"), Client(tenant="b"), Client(cache_salt="b"):
            await engine.tokenize(chat(IMAGE, picture(0)), client=client)
            counts.append(len(decoded))
    assert counts == [1, 1, 2, 3]


async def test_an_adapter_of_a_vision_models_decoder_matches_peft(seeing, tmp_path):
    config = peft.LoraConfig(target_modules=".*text_model.*[qv]_proj", init_lora_weights=False)
    base = transformers.AutoModelForImageTextToText.from_pretrained(seeing, dtype=torch.float32)
    (theirs := peft.get_peft_model(base, config)).save_pretrained(tmp_path)
    tokens, sampling = list(range(20, 40)), Sampling(echo=True, logprobs=0, max_tokens=0)
    with torch.inference_mode():
        rows = theirs(input_ids=torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
    async with open_engine(seeing, dtype="float32", lora={"a": tmp_path}) as engine:
        async with engine.generate(tokens, sampling, adapter="a") as stream:
            ours = [token.logprob async for piece in stream for token in piece.logprobs]
    assert ours[1:] == pytest.approx(rows[range(19), tokens[1:]].tolist(), abs=1e-3)


async def test_a_vision_model_that_lacks_its_head_is_refused(tmp_path):
    model = rewrite(
        write_internvl(tmp_path),
        lambda stored: {n: t for n, t in stored.items() if "lm_head" not in n},
    )
    with pytest.raises(LoadError, match="lack the tensor lm_head"):
        async with open_engine(model):
            pass


def halves(left, right, mode="RGB"):
    image = Image.new(mode, (32, 16), right)
    image.paste(left, (0, 0, 16, 16))
    return image


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6  # as a phone that was held upright writes it
    return saved(halves("red", "white").rotate(90, expand=True), "JPEG", exif=exif)


@pytest.mark.parametrize(
    "make",
    [
        turned,
        lambda: saved(halves("red", (0, 0, 255, 0), "RGBA")),
        lambda: saved(halves("red", (0, 0, 255, 0), "RGBA"), "WEBP", lossless=True),
        lambda: saved(halves((0, 255, 255, 0), (0, 0, 0, 0), "CMYK"), "JPEG"),
        lambda: saved(
            halves("red", (0, 0, 255, 0), "RGBA"),
            "GIF",
            save_all=True,
            append_images=[halves("blue", "blue", "RGBA")],
        ),
    ],
    ids=["EXIF", "transparent PNG", "WebP", "CMYK", "GIF"],
)
def test_a_file_gives_the_picture_that_a_person_sees(make):
    pixels = np.array(decoding.decode(make()), int)
    assert pixels.shape == (16, 32, 3)
    assert abs(pixels[8, [4, 28]] - [[255, 0, 0], [255, 255, 255]]).max() < 8


def test_sixteen_bits_are_scaled():
    grey = Image.fromarray(np.full((4, 4), 257 * 100, np.uint16))
    assert decoding.decode(saved(grey)).getpixel((0, 0)) == (100, 100, 100)


@pytest.mark.parametrize("side", [8001, 10_000, 14_000])
def test_an_image_of_too_many_pixels_is_refused_before_it_is_decoded(side):
    Image.new("1", (side, side)).save(file := io.BytesIO(), "PNG", compress_level=1)
    with pytest.raises(ValueError, match="over 64000000 pixels"):
        decoding.decode(file.getvalue()[:200])
