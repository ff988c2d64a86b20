"""Vision models from llama.cpp's converter, against the checkpoints that it converted."""

import json
import re
import shutil

import numpy as np
import pytest
from tokenizers import Tokenizer

from tercet_engine import IMAGE, InvalidRequestError, open_engine
from tercet_engine.checkpoints.gguf.selection import projectors_for
from tests.engine.checkpoints.gguf.converted import convert
from tests.engine.checkpoints.gguf.writing import read_whole, write_gguf, write_whole
from tests.engine.loading.test_loading import refusal
from tests.engine.models.families import rewrite
from tests.engine.tasks.models import update
from tests.engine.vision import families
from tests.engine.vision.families import chat
from tests.helpers import complete
from tests.vision import picture, write_idefics3, write_internvl

ASKED = chat(f"the fox {IMAGE} and a dog{IMAGE}", picture(0), picture(1, 20, 50))
EXACT = {"backend": "reference", "dtype": "float32"}
FAMILIES = [
    *("idefics3", "internvl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5"),
    *("gemma3", "gemma4", "gemma4 with per-layer inputs"),
]


def write_original(folder, family):
    """What the converter does not record has the value that the family publishes."""
    if family == "idefics3":
        write_idefics3(folder)
    elif family == "internvl":
        write_internvl(folder, layers=4)  # the converter counts the projector's layers by these
    elif family.startswith("qwen"):
        families.write_family(folder, family, size={"shortest_edge": 4096, "longest_edge": 2**20})
    elif family == "gemma3":
        families.write_family(folder, family, image_seq_length=16)
    else:
        unscaled = {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}
        families.write_family(folder, family, max_soft_tokens=280, **unscaled)
    update(
        folder / "tokenizer_config.json", **json.loads((folder / "chat_template.json").read_text())
    )
    config = json.loads((folder / "config.json").read_text())
    text = {
        "idefics3": {"architectures": ["VLlama3ForCausalLM"]},
        "internvl": {"architectures": ["Qwen2ForCausalLM"]},
        "gemma3": {"layer_types": None},
    }
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(
        [f"<{n}>" for n in range(tokenizer.get_vocab_size(), config["text_config"]["vocab_size"])]
    )
    tokenizer.save(str(folder / "tokenizer.json"))  # or Gemma's embeddings would be cut to its size
    if family == "internvl":  # the converter knows the same tensors by these names
        update(folder / "config.json", architectures=["InternVisionModel", "LlamaForCausalLM"])
        rewrite(
            folder,
            lambda stored: {re.sub("^(?=vision|multi)", "model.", n): t for n, t in stored.items()},
        )
    if family == "qwen3_vl_moe":  # as they are published
        rewrite(
            folder,
            lambda stored: {
                n: t.mT.contiguous() if ".experts." in n else t for n, t in stored.items()
            },
        )
    return rewrite(folder, text_config=config["text_config"] | text.get(family, {}))


@pytest.fixture(scope="module")
def converted(tmp_path_factory, llama_cpp):
    """Each family's folder has `original`, `model.gguf` and `mmproj.gguf`."""
    root, jobs = tmp_path_factory.mktemp("seeing"), []
    for family in FAMILIES:
        (folder := root / family).mkdir()
        both = [write_original(folder / "original", family), "--outtype", "f32", "--outfile"]
        jobs.append([*both, folder / "model.gguf", *["--no-mtp"] * (family == "qwen3_5")])
        jobs.append([*both, folder / "mmproj.gguf", "--mmproj"])
    convert(llama_cpp, jobs)
    return root


async def seen(model, **options):
    """The prompt's length, and the likeliest first tokens' logprobs."""
    async with open_engine(model, **EXACT | options) as engine:
        reply = await complete(engine, ASKED, max_tokens=3, temperature=0, logprobs=5)
    tops = [each.logprob for token in reply.logprobs for each in token.likeliest]
    return pytest.approx([reply.usage.prompt_tokens, *tops], abs=2e-4)


@pytest.mark.parametrize("family", FAMILIES)
async def test_it_sees_what_the_original_sees(converted, family):
    folder = converted / family
    assert (await seen(folder / "model.gguf")).expected == await seen(folder / "original")


def as_ollamas_gemma3(metadata, tensors):
    names = {
        "patch_embd": "patch_embedding",
        "position_embd": "position_embedding",
        "post_ln": "post_layernorm",
        r"\.ln": ".layer_norm",
        "attn_out": "attn_output",
        "ffn_up": "mlp.fc1",
        "ffn_down": "mlp.fc2",
        r"^mm\.": "mm.mm_",
    }
    for key in "rope.freq_base", "rope.freq_base_swa", "attention.layer_norm_rms_epsilon":
        metadata.pop(f"gemma3.{key}", None)
    metadata |= {"gemma3.mm.tokens_per_image": 16, "gemma3.rope.scaling.factor": 1.0}
    del metadata["clip.vision.projector.scale_factor"]
    return names


def as_ollamas_qwen(metadata, tensors):
    frames = tensors.pop("v.patch_embd.weight"), tensors.pop("v.patch_embd.weight.1")
    tensors["v.patch_embd.weight"] = np.stack(frames, 2).reshape(-1, 2, 4, 4)
    for name in [name for name in tensors if re.match(r"v\..*attn_qkv", name)]:
        parts = zip("qkv", np.split(tensors.pop(name), 3), strict=True)
        tensors |= {name.replace("qkv", part): values for part, values in parts}
    for name in [name for name in tensors if name.endswith("ssm_dt.bias")]:
        tensors[name.removesuffix(".bias")] = tensors.pop(name)
    own, deepstack = (
        metadata["general.architecture"],
        metadata.pop("clip.vision.is_deepstack_layers"),
    )
    metadata[f"{own}.rope.mrope_section"] = metadata.pop(f"{own}.rope.dimension_sections")[:3]
    metadata |= {f"{own}.rope.mrope_interleaved": True, f"{own}.image_token_id": 7}
    metadata[f"{own}.vision.deepstack_visual_indexes"] = np.flatnonzero(deepstack).tolist()
    return {
        "patch_embd": "patch_embed",
        "position_embd": "pos_embed",
        "post_ln": "merger.norm",
        r"^mm\.0": "v.merger.linear_fc1",
        r"^mm\.2": "v.merger.linear_fc2",
        r"\.ln": ".norm",
        r"deepstack(.*)\.fc": r"deepstack\1.linear_fc",
        "deepstack": "deepstack_merger",
        "ffn_up": "mlp.linear_fc1",
        "ffn_down": "mlp.linear_fc2",
    }


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("gemma3", as_ollamas_gemma3),
        ("qwen3_vl", as_ollamas_qwen),
        ("qwen3_5", as_ollamas_qwen),
        ("gemma4 with per-layer inputs", lambda metadata, tensors: {}),
    ],
)
async def test_ollamas_single_file_sees_the_same(converted, tmp_path, family, change):
    model = converted / family / "model.gguf"
    metadata, tensors = read_whole(model, model.with_name("mmproj.gguf"))
    for pattern, theirs in change(metadata, tensors).items():
        tensors = {
            re.sub(pattern, theirs, n) if re.match(r"(v|mm)\.", n) else n: values
            for n, values in tensors.items()
        }
    own = metadata["general.architecture"]
    metadata = {
        key.replace("clip.", f"{own}."): value
        for key, value in metadata.items()
        if not re.match(r"clip\.(?!vision)|clip.*(projection_dim|type|mean|std)", key)
    }
    one = write_whole(tmp_path / "one.gguf", metadata, tensors)
    assert (await seen(one)).expected == await seen(model)


async def test_an_older_converters_swapped_names_are_put_right(converted, tmp_path):
    metadata, tensors = read_whole(converted / "idefics3/mmproj.gguf")
    swapped = {
        name.replace("_up", "_").replace("_down", "_up").replace("_.", "_down."): values
        for name, values in tensors.items()
    }
    model, old = converted / "idefics3/model.gguf", write_whole(tmp_path / "x", metadata, swapped)
    assert (await seen(model, mmproj=old)).expected == await seen(model)


@pytest.mark.usefixtures("forked_workers")
async def test_workers_on_our_kernels_see_too(converted):
    model, options = converted / "qwen3_vl/model.gguf", {"backend": "cpu", "dtype": "auto"}
    assert (await seen(model, isolate=True, **options)).expected == await seen(model, **options)


async def test_another_models_projector_is_left_out_unless_it_is_named(converted, tmp_path, caplog):
    projector = shutil.copy(converted / "idefics3/mmproj.gguf", tmp_path)
    for hidden, problem in (64, "tokenizer lacks <image>"), (128, "belongs to another model"):
        model = write_gguf(tmp_path / "model.gguf", hidden=hidden)
        with pytest.raises(InvalidRequestError, match="takes none"):
            await seen(model)
        assert problem in caplog.text
        assert problem in await refusal(model, mmproj=projector)
    with pytest.raises(InvalidRequestError, match="takes none"):
        await seen(converted / "idefics3/model.gguf", mmproj="none")
    assert "no such file" in await refusal(model, mmproj="absent.gguf")
    assert "is for a model in GGUF" in await refusal(
        converted / "gemma3/original", mmproj=projector
    )


async def test_a_damaged_projector_is_refused_by_name(converted, tmp_path):
    model = shutil.copy(converted / "idefics3/model.gguf", tmp_path)
    metadata, tensors = read_whole(converted / "idefics3/mmproj.gguf")
    path = write_whole(
        tmp_path / "mmproj.gguf", metadata, tensors | {"v.new.weight": np.ones(3, "f")}
    )
    assert "the tensor v.new.weight" in await refusal(model)
    path.write_bytes(path.read_bytes()[:-5000])
    assert f"cannot read {path}: it is truncated" in await refusal(model)


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        (["mmproj-F16.gguf", "mmproj-BF16.gguf", "mmproj-F32.gguf"], ["mmproj-BF16.gguf"]),
        (["mmproj-m-Q8_0.gguf", "mmproj-other-f16.gguf"], ["mmproj-m-Q8_0.gguf"]),
        (["m.mmproj-Q8_0.gguf", "m.mmproj-f16.gguf"], ["m.mmproj-f16.gguf"]),
        (["mmproj-a.gguf", "mmproj-b.gguf"], ["mmproj-a.gguf", "mmproj-b.gguf"]),
        (["._mmproj.gguf", "other/mmproj.gguf", "mmproj.gguf.part"], []),
    ],
)
def test_the_projector_is_the_models_own_in_its_best_type(others, expected):
    assert projectors_for("Q4/m-Q4_K_M.gguf", others) == expected
