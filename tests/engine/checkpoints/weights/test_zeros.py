"""Files with a stretch of zeros are refused, and matrices that are zero on purpose are not."""

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

from tercet_engine import LoadError, open_engine
from tercet_engine.checkpoints.gguf.files import read_gguf
from tercet_engine.checkpoints.weights.safetensors import Weights
from tests.engine.checkpoints.gguf.writing import write_gguf
from tests.engine.loading.test_loading import refusal
from tests.engine.models.families import filled, rewrite, write_family


def zero(path, start, end=None):
    content = bytearray(path.read_bytes())
    content[start:end] = bytes(len(content[start:end]))
    path.write_bytes(content)


async def test_a_gguf_file_whose_last_third_is_zeros_names_its_first_empty_matrix(tmp_path):
    start = (path := write_gguf(tmp_path / "a.gguf")).stat().st_size * 2 // 3
    first = next(each.name for each in gguf.GGUFReader(path).tensors if each.data_offset >= start)
    zero(path, start)
    assert f"zeros in place of the matrix {first}," in await refusal(path)


@pytest.mark.parametrize("lost", [16, 100, 250, 272, 280])
def test_a_cut_near_the_edge_of_a_row_is_found_by_the_empty_matrices_after_it(tmp_path, lost):
    path = write_gguf(tmp_path / "a.gguf", lambda _: gguf.GGMLQuantizationType.Q8_0)
    *_, cut, last = sorted(each.extent for each in read_gguf([path]).tensors.values())
    zero(path, cut.end - lost)
    with pytest.raises(LoadError, match=f"the matrix {last.name},"):
        read_gguf([path])


async def test_a_final_norm_of_zeros_is_refused_unless_it_is_stored_around_zero(tmp_path):
    zeroed = filled(r"model\.norm\.", 0)
    llama = rewrite(write_family(tmp_path / "llama", "llama"), zeroed)
    assert "model.norm.weight is all zeros" in await refusal(llama)
    async with open_engine(rewrite(write_family(tmp_path / "gemma", "gemma3_text"), zeroed)):
        pass


def test_a_hole_and_a_cut_inside_the_last_matrix_are_found_in_any_split(tmp_path):
    write_gguf(tmp_path / "a.gguf", split_max_tensors=8)
    splits = sorted(tmp_path.iterdir())
    tensors = read_gguf(splits).tensors
    hole, last = tensors["blk.1.attn_v.weight"], tensors["blk.1.ffn_down.weight"]
    zero(last.path, last.offset + 5000)
    with pytest.raises(LoadError, match=f"{last.path.name} .* {last.name}"):
        read_gguf(splits)
    zero(hole.path, hole.extent.start, hole.extent.end)
    with pytest.raises(LoadError, match=f"{hole.path.name} .* {hole.name}"):
        read_gguf(splits)


@pytest.mark.parametrize("kept", [0.1, 0.5, 0.67, 0.9, 0.99])
def test_a_safetensors_file_that_ends_in_zeros_is_refused(tiny, tmp_path, kept):
    (path := tmp_path / "a.safetensors").write_bytes((tiny / "model.safetensors").read_bytes())
    zero(path, int(path.stat().st_size * kept))
    with pytest.raises(LoadError, match="zeros in place of the matrix"):
        Weights([path])


@pytest.mark.parametrize(
    "name",
    [
        "z.mlp.experts.1.up_proj.weight",
        "z.q_proj.lora_B.weight",
        "model.layers.1.self_attn.o_proj.weight",
        "model.layers.1.mlp.down_proj.weight",
        "z.q_proj.qzeros",
        "z.token_type_embeddings.weight",
    ],
)
def test_some_matrices_may_be_zero(tiny, tmp_path, name):
    tensors = load_file(tiny / "model.safetensors") | {name: torch.zeros(64, 64).bfloat16()}
    save_file(tensors, path := tmp_path / "a.safetensors")
    assert not Weights([path]).get(name).any()


def test_a_head_may_end_in_rows_of_padding(tmp_path):
    head = torch.cat([torch.rand(5, 64, generator=torch.manual_seed(0)), torch.zeros(300, 64)])
    save_file({"lm_head.weight": head}, path := tmp_path / "a.safetensors")
    assert Weights([path]).get("lm_head.weight").equal(head)
