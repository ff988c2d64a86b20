"""The ways to name a GGUF model, what it says of replies, and files that cannot be served."""

import random
import struct

import pytest
from gguf import GGMLQuantizationType as Type

from tercet_engine import Chat, InvalidRequestError, LoadError, open_engine
from tercet_engine.assembly import read_model
from tercet_engine.checkpoints.configs import read_config
from tercet_engine.checkpoints.gguf.checkpoint import GgufCheckpoint
from tercet_engine.checkpoints.gguf.selection import GgufSource, choose
from tercet_engine.types.options import EngineOptions
from tests.engine.checkpoints.gguf.writing import VOCABULARY, write_gguf
from tests.engine.loading.test_loading import refusal
from tests.helpers import complete
from tests.support.tiny_model import TEMPLATE

CHAT = Chat([{"role": "user", "content": "the"}])
LAST_2 = {"general.sampling.penalty_last_n": 2, "general.sampling.penalty_repeat": 0.1}


async def reply_of(model, **sampling):
    async with open_engine(model) as engine:
        return await complete(engine, CHAT, max_tokens=8, **{"temperature": 0} | sampling)


async def test_a_file_any_of_its_splits_and_its_folder_are_the_same_model(tmp_path):
    expected = (await reply_of(write_gguf(tmp_path / "no suffix"))).token_ids
    write_gguf(tmp_path / "m-Q8_0.gguf", split_max_tensors=8)
    (tmp_path / "mmproj-F16.gguf").write_text("a projector")
    (tmp_path / "config.json").write_text("{}")
    splits = sorted(tmp_path.glob("m-Q8_0-*"))
    for name in tmp_path, *splits[:2]:
        assert (await reply_of(name)).token_ids == expected
    write_gguf(tmp_path / "m-Q4_0.gguf", lambda _: Type.Q4_0)
    assert (await reply_of(f"{tmp_path}:q8_0")).token_ids == expected
    assert "several GGUF models" in (message := await refusal(tmp_path))
    assert message.endswith("from Q4_0, Q8_0")
    assert "is one of 3 splits" in await refusal(splits[0].rename(tmp_path / "renamed.gguf"))
    assert f"the split {splits[0]} is missing" in await refusal(splits[1])
    assert "there is no file" in await refusal(tmp_path / "absent.gguf")


async def test_the_end_tokens_and_the_default_sampling_come_from_the_file(tmp_path):
    greedy = (await reply_of(write_gguf(tmp_path / "a.gguf"))).token_ids
    metadata = {"general.sampling.top_k": 1, "tokenizer.ggml.eot_token_id": greedy[0]}
    reply = await reply_of(write_gguf(tmp_path / "b.gguf", metadata=metadata), temperature=None)
    assert (reply.token_ids, reply.end[0]) == (greedy[:1], "stop")


async def test_padding_has_no_text(tmp_path):
    assert (await reply_of(write_gguf(tmp_path / "a.gguf"), logit_bias={300: 100})).text == ""


async def test_the_files_suppressed_tokens_are_never_sampled(tmp_path):
    greedy = (await reply_of(write_gguf(tmp_path / "a.gguf"))).token_ids
    metadata = {"tokenizer.ggml.suppress_tokens": [*greedy, 99999], "general.sampling.mirostat": 0}
    reply = await reply_of(write_gguf(tmp_path / "b.gguf", metadata=metadata))
    assert reply.token_ids
    assert not {*reply.token_ids} & {*greedy}


async def prompt_of(tmp_path, chat_template=TEMPLATE, **settings):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
    metadata["tokenizer.chat_template"] = chat_template
    async with open_engine(write_gguf(tmp_path / "a.gguf", metadata=metadata)) as engine:
        return await engine.tokenize(CHAT)


@pytest.mark.parametrize("start", ["", "{{ bos_token }}", "<|endoftext|>"])
async def test_a_chat_has_one_bos_whether_or_not_its_template_writes_it(tmp_path, start):
    bos = {"bos_token_id": 0, "add_bos_token": True}
    with_bos = await prompt_of(tmp_path, chat_template=start + TEMPLATE, **bos)
    assert with_bos == [0, *await prompt_of(tmp_path)]


async def test_chat_markers_that_are_typed_as_plain_tokens_still_work(tmp_path):
    assert await prompt_of(tmp_path, token_type=[1] * VOCABULARY) == await prompt_of(tmp_path)


async def test_a_template_that_is_only_a_name_is_not_taken_for_the_prompt(tmp_path):
    with pytest.raises(InvalidRequestError, match="no chat template"):
        await prompt_of(tmp_path, chat_template="mistral-v7-tekken")


def test_yarns_one_key_is_a_multiplier_below_one_and_the_magnitude_above(tmp_path):
    def magnitude(stated):
        rope = {"type": "yarn", "factor": 4.0, "yarn_attn_factor": stated}
        metadata = {f"llama.rope.scaling.{key}": value for key, value in rope.items()}
        source = GgufSource([write_gguf(tmp_path / "a", metadata=metadata)])
        checkpoint = GgufCheckpoint(source, lambda: None)
        return read_config(checkpoint.config).rope_parameters["attention_factor"]

    # The first is that of DeepSeek-R1-0528-Qwen3-8B, which cancels the usual magnitude.
    assert [magnitude(0.8782488), magnitude(1.25)] == pytest.approx([1, 1.25])


async def test_a_llama_may_have_qwens_biases_and_a_description_in_any_encoding(tmp_path):
    sizes = {"q": 256, "k": 128, "v": 128}
    biases = {f"blk.{i}.attn_{name}.bias": [size] for name, size in sizes.items() for i in (0, 1)}
    path = write_gguf(tmp_path / "a.gguf", tensors=biases, metadata={"general.author": "Renxe"})
    path.write_bytes(path.read_bytes().replace(b"Renxe", b"Ren\xe9e"))
    assert len((await reply_of(path, ignore_eos=True)).token_ids) == 8


@pytest.mark.parametrize(
    ("tag", "wanted", "others"),
    [
        ("Q4_K_M", "m-Q4_K_M-imatrix.gguf", ["m-Q8_0-imatrix.gguf", "imatrix_data.gguf"]),
        ("Q4_K_M", "m-Q4_K_M-imat.gguf", ["m-Q4_K_S-imat.gguf"]),
        ("Q4_K_M", "Q4_K_M/m.gguf", ["Q8_0/m.gguf"]),
        ("Q4_K_M", "m-Q4_K_M.gguf", ["m-UD-Q4_K_M.gguf", "m-Q4_K_M-imat.gguf"]),
        ("MXFP4", "m-MXFP4_MOE.gguf", ["m-Q4_0.gguf"]),
        ("Q6_K", "m-Q6_K-imat.gguf", ["m-Q6_K_L-imat.gguf"]),
        ("Q8_0", "m-Q8_0.gguf", ["MTP/m-Q8_0-MTP.gguf", "dspark-m-Q8_0.gguf", "m-MTP-Q8_0.gguf"]),
        ("Q8_0", "m-MTP-Q8_0.gguf", ["m-MTP-Q4_0.gguf", "MTP/m-Q8_0.gguf", "m.mmproj-Q8_0.gguf"]),
        (None, "m-BF16.gguf", ["mtp/m-Q4_K_M.gguf", "DFlash_m-Q4_K_M.gguf"]),
        ("m-Q8_0", "m-Q8_0.gguf", ["old-m-Q8_0.gguf", "old/m-Q8_0.gguf"]),
        ("M-MTP-Q8_0.gguf", "a/m-MTP-Q8_0.gguf", ["m-Q8_0.gguf", "big-m-MTP-Q8_0.gguf"]),
        (None, "m.gguf", ["m.imatrix.gguf", "mmproj-F16.gguf"]),
    ],
)
def test_a_tag_finds_its_file_among_the_names_that_people_use(tag, wanted, others):
    assert choose("org/repo", [*others, wanted], tag) == [wanted]


def test_a_sidecar_is_not_the_model_even_by_its_name():
    with pytest.raises(LoadError, match="head for drafts, not a model"):
        choose("org/repo", ["m-Q8_0.gguf", "MTP/head-Q8_0.gguf"], "head-Q8_0.gguf")


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"metadata": {"general.architecture": "mamba"}}, "architecture 'mamba' is not supported"),
        ({"metadata": {"general.type": "adapter"}}, "of the type 'adapter'"),
        ({"metadata": {"llama.attention.causal": False}}, "neither how to pool"),
        ({"metadata": {"prism.hadamard.version": 1}}, "transformed weights"),
        ({"metadata": {"llama.embedding_length": None}}, "lacks llama.embedding_length"),
        ({"metadata": {"llama.block_count": 2**30}}, "1073741824 layers"),
        ({"metadata": {"llama.block_count": 1}}, "but the GGUF metadata has 1 layers"),
        ({"metadata": {"llama.attention.head_count": 2**30}}, "which fits no tensor"),
        ({"metadata": {"llama.attention.head_count_kv": 3}}, "the GGUF metadata needs"),
        ({"metadata": {"llama.rope.scaling.type": "other"}}, "'other' is not supported"),
        ({"metadata": {"tokenizer.ggml.pre": "new"}}, "pre-tokenizer 'new' is not supported"),
        ({"metadata": {"tokenizer.ggml.pre": None}}, "does not say how text is split"),
        ({"metadata": {"llama.context_length": 0}}, "context_length = 0, which must be positive"),
        ({"metadata": {"llama.rope.freq_base": 0.0}}, "freq_base = 0.0, which must be positive"),
        ({"metadata": {"llama.rope.new_base": 5.0}}, "llama.rope.new_base, which is not supported"),
        ({"metadata": {"general.sampling.top_p": 7.0}}, "model.gguf is not a valid model: top_p"),
        ({"metadata": {"llama.attention.clamp_kqv": 8.0}}, "clamp_kqv, which is not supported"),
        ({"metadata": {"general.sampling.mirostat": 2}}, "sets general.sampling.mirostat,"),
        ({"metadata": {"general.sampling.xtc_probability": 0.5}}, "sampling.xtc_probability,"),
        ({"metadata": {"tokenizer.ggml.model": "rwkv"}}, "model 'rwkv' is not supported"),
        ({"metadata": {"tokenizer.ggml.tokens": None}}, "has no tokenizer"),
        ({"metadata": {"tokenizer.ggml.merges": ["no such"]}}, "the tokenizer in"),
        ({"metadata": {"tokenizer.chat_template": "{% if"}}, "chat template has an error"),
        ({"metadata": {"tokenizer.chat_template": "version https://git-lfs"}}, "LFS pointer"),
        ({"tensors": {"blk.0.new.weight": [256]}}, "the tensor blk.0.new.weight, which"),
        ({"tensors": {"blk.1.ffn_up.weight": None}}, "lack the tensor model.layers.1.mlp.up"),
        ({"tensors": {"blk.1.ffn_up.weight": [64, 256]}}, "blk.1.ffn_up.weight is [64, 256]"),
    ],
)
async def test_what_cannot_be_served_is_refused_by_name(tmp_path, change, complaint):
    assert complaint in await refusal(write_gguf(tmp_path / "model.gguf", **change))


async def test_keys_of_publishers_and_of_other_modalities_are_passed_over(tmp_path):
    harmless = {"mradermacher.quantize_version": "2", "llama.mm.tokens_per_image": 256}
    harmless |= {"llama.vision.block_count": 27, "llama.attention.sliding_window": 2**20}
    assert (await reply_of(write_gguf(tmp_path / "a.gguf", metadata=harmless))).token_ids
    others = {"llama.attention.sliding_window": 8, "llama.new": 1}
    problem = await refusal(write_gguf(tmp_path / "b.gguf", metadata=harmless | others))
    assert "has llama.attention.sliding_window, llama.new, which" in problem


async def test_a_damaged_file_is_refused_with_its_cause(tmp_path):
    whole = (path := write_gguf(tmp_path / "model.gguf", hidden=64)).read_bytes()
    count = whole.index(b"tokenizer.ggml.token_type") + len("tokenizer.ggml.token_type") + 8
    kind = whole.index(b"token_embd.weight") + len("token_embd.weight") + 20

    def with_bytes(at, new):
        return whole[:at] + new + whole[at + len(new) :]

    for content, complaint in [
        (b"", "not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1", "not a GGUF file"),
        *((whole[:size], "truncated") for size in (10, 100, 2000, len(whole) - 64)),
        (with_bytes(4, b"\x09"), "version 9"),
        (with_bytes(8, struct.pack("<Q", 2**60)), "damaged"),
        (with_bytes(count, struct.pack("<Q", 2**60)), "damaged"),
        (with_bytes(kind, b"\x63"), "a tensor of type 99"),
    ]:
        path.write_bytes(content)
        assert complaint in await refusal(path)


def test_any_damage_to_the_header_loads_or_gives_one_line(tmp_path):
    whole = (path := write_gguf(tmp_path / "model.gguf", hidden=64)).read_bytes()
    vocabulary, rest = whole.index(b"<|endoftext|>"), whole.index(b"tokenizer.ggml.merges")
    places, rng = [*range(vocabulary), *range(rest, rest + 1500)], random.Random(0)
    messages = []
    for at in rng.sample(places, 150):
        path.write_bytes(whole[:at] + bytes([rng.choice([0, 1, 0x7F, 0xFF])]) + whole[at + 1 :])
        try:
            read_model(str(path), EngineOptions(), lambda: None).load_in_this_process()
        except LoadError as error:
            messages.append(str(error))
    assert len(messages) > 50
    assert not [message for message in messages if "\n" in message]


async def test_its_penalty_has_its_window(tmp_path):
    plain, own = (
        write_gguf(tmp_path / f"{n}.gguf", metadata=m) for n, m in enumerate([{}, LAST_2])
    )
    found = (await reply_of(own)).token_ids
    assert found == (await reply_of(plain, repetition_penalty=0.1, repeat_last_n=2)).token_ids
    assert found != (await reply_of(plain, repetition_penalty=0.1)).token_ids


def test_what_may_be_a_head_is_not_chosen_beside_plain_models():
    with pytest.raises(LoadError, match="no GGUF file for Q8_0"):
        choose("org/repo", ["m-Q4_K_M.gguf", "m-MTP-Q8_0.gguf"], "Q8_0")
