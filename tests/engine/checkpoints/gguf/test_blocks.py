"""GGUF's tensor types, against the gguf package's own dequantization."""

import re
import zlib

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from tercet_engine import open_engine
from tercet_engine.checkpoints.gguf.blocks import to_quantized
from tercet_kernels.cpu.loading import cpu_variants
from tercet_kernels.selection import choose_backend
from tests.engine.checkpoints.gguf.writing import random_blocks, write_gguf
from tests.engine.models.logits import BACKENDS, TOKENS, our_logits
from tests.helpers import complete
from tests.kernels.cases import assert_close, table_rows

# The most memory that each takes, as a multiple of its size in the file.
KEPT = {
    **dict.fromkeys(["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K"], 1.03),
    "IQ4_NL": 1.03,
    "IQ4_XS": 1.03,
    "MXFP4": 1.03,
    "Q2_K": 1.2,
    "Q3_K": 1.04,
    "IQ2_XXS": 1.13,
    "IQ2_XS": 1.22,
    "IQ2_S": 1.3,
    "IQ3_XXS": 1.09,
    "IQ3_S": 1.26,
    "IQ1_S": 1.65,
    "IQ1_M": 1.61,
}


def mixed(name):
    """Even q, k and v differ, and so do gate and up."""
    kinds = [*KEPT, "F16", "BF16"]
    return Type[kinds[zlib.crc32(name.encode()) % len(kinds)]]


@pytest.mark.parametrize("name", KEPT)
def test_its_values_are_kept_exactly_and_at_about_their_size(name):
    rows = random_blocks(Type[name], (5, 768), np.random.default_rng(0), 0.02)
    weight, expected = to_quantized(Type[name], rows), gguf.dequantize(rows, Type[name])
    for columns in slice(0, 768), slice(256, 544), slice(96, 768):
        found = weight.columns(columns).values(torch.float32)
        assert np.array_equal(found.numpy(), expected[:, columns])
    tensors = [each for each in (weight.codes, *weight.scale_tensors) if each is not None]
    assert sum(each.nbytes for each in tensors) < KEPT[name] * rows.nbytes


@pytest.mark.parametrize("name", KEPT)
def test_a_single_block_is_read(name):
    size = gguf.GGML_QUANT_SIZES[Type[name]][0]
    rows = random_blocks(Type[name], (1, size), np.random.default_rng(0), 0.02)
    found = to_quantized(Type[name], rows).values(torch.float32)
    assert np.array_equal(found.numpy(), gguf.dequantize(rows, Type[name]))


@pytest.mark.parametrize("backend", ["reference", *cpu_variants()])
def test_each_backend_gives_back_the_files_values(backend):
    chosen = choose_backend(
        backend, "cpu", "float32" if backend == "reference" else "auto", None, 1
    )
    for kind in (Type[name] for name in KEPT if re.search("Q[123]", name)):
        rows = random_blocks(kind, (70, 512), np.random.default_rng(0), 0.02)
        found = table_rows(chosen, to_quantized(kind, rows), range(70))
        assert_close(found, torch.from_numpy(gguf.dequantize(rows, kind)), 2e-7)


@pytest.mark.parametrize("name", ["TQ1_0", "TQ2_0"])
def test_other_types_are_widened_with_a_log_line(tmp_path, caplog, name):
    model, floats = (
        write_gguf(tmp_path / f"{each}.gguf", lambda _: Type[name], dequantized=each)
        for each in (False, True)
    )
    found, expected = (our_logits(path, *BACKENDS[0], TOKENS) for path in (model, floats))
    assert (found - expected).norm() < 0.03 * expected.norm()
    assert caplog.text.count(f"the weights in {name} are widened to 8 bits") == 1


@pytest.mark.usefixtures("forked_workers")
async def test_a_file_of_mixed_types_agrees_with_its_dequantized_weights(tmp_path):
    model, floats = (write_gguf(tmp_path / f"{n}.gguf", mixed, dequantized=n) for n in (0, 1))
    exact, found = {"backend": "reference", "dtype": "float32"}, []
    for path, options in (floats, exact), (model, exact | {"tp": 2}), (model, {"backend": "cpu"}):
        async with open_engine(path, **options) as engine:
            reply = await complete(engine, TOKENS, echo=True, logprobs=0, max_tokens=0)
        found.append(np.array([token.logprob for token in reply.logprobs[1:]]))
    assert np.abs(found[1] - found[0]).max() < 1e-4
    assert np.abs(found[2] - found[0]).mean() < 0.05
