"""Tiny random vision models, and pictures for them."""

import base64
import io
import json

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image

from tests.support.tiny_model import write_tiny_model

_TEXT = {
    "vocab_size": 350,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "pad_token_id": 0,
    "initializer_range": 0.2,
}
VISION = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}
IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}


def write_tokenizer(folder, tags, marker):
    """It returns the id of the first tag."""
    write_tiny_model(folder)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(tags)
    tokenizer.save(str(folder / "tokenizer.json"))
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
        f"{{{{ '{marker}' if part.type == 'image' else part.text }}}}"
        "{% endfor %}<|im_end|>{% endfor %}<|im_start|>assistant\n\n"  # Jinja drops one
    )
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    return tokenizer.token_to_id(tags[0])


def _write(folder, tags, marker, make_config):
    config = make_config(write_tokenizer(folder, tags, marker))
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for tensor in model.parameters():
        tensor.data += torch.randn_like(tensor) * 0.1
    model.save_pretrained(folder)
    return folder


def write_idefics3(folder, family="Idefics3"):
    # Not at the top: it imports Triton, which must first be told to interpret.
    from transformers.models.idefics3 import image_processing_pil_idefics3 as processing

    def config(token):
        return getattr(transformers, f"{family}Config")(
            text_config=_TEXT, vision_config=VISION, image_token_id=token, pad_token_id=0
        )

    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    processing.Idefics3ImageProcessorPil(**sizes).save_pretrained(folder)
    return _write(folder, ["<image>", "<fake_token_around_image>"], "<image>", config)


def write_internvl(folder, layers=2):
    def config(token):
        vision = VISION | {"attention_bias": True, "use_qk_norm": True, "norm_type": "rms_norm"}
        vision["num_hidden_layers"] = layers
        return transformers.InternVLConfig(
            text_config=_TEXT, vision_config=vision, image_token_id=token, tie_word_embeddings=False
        )

    size = {"height": 32, "width": 32}
    transformers.GotOcr2ImageProcessorPil(size=size, **IMAGENET).save_pretrained(folder)
    return _write(folder, ["<IMG_CONTEXT>", "<img>", "</img>"], "<IMG_CONTEXT>\\n", config)


def picture(seed, width=70, height=40):
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"
