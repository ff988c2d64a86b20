"""The variants that this processor may lack, with the rest of the C++, in another process.

NEON is cross-compiled and runs under qemu-user. AVX-512 is compiled for AVX2, with its instructions
written in C++. Most are the other variants' tests, imported to run on this file's fixtures.
"""

import os
import shlex
import shutil
import subprocess

import pytest
import torch

from tercet_kernels.cpu.backend import CpuBackend
from tercet_kernels.cpu.loading import cpu_variants
from tercet_kernels.cpu.variants import preferred_variants
from tests.helpers import extended
from tests.kernels.cases import LAYOUTS, assert_picks_match
from tests.kernels.cpu import (
    test_attention,
    test_compression,
    test_encoders,
    test_formats,
    test_int8_cache,
    test_recurrent,
    test_screening,
)
from tests.kernels.cpu.emulation import avx512, products
from tests.kernels.cpu.emulation.remote import SOURCES, build_driver, running_in
from tests.kernels.cpu.test_attention import (  # noqa: F401
    test_a_bad_value_reaches_only_the_rows_that_attend_to_it,
)
from tests.kernels.cpu.test_encoders import (  # noqa: F401
    test_a_float32_matrix_is_not_rounded,
    test_layer_norm_matches,
    test_the_exact_gelu_matches,
)
from tests.kernels.cpu.test_operations import (  # noqa: F401
    test_experts_with_biases_match_and_do_not_depend_on_their_batch,
    test_functions_match_from_tiny_to_huge_inputs_and_keep_nan,
    test_gated_activations_match,
    test_norms_match,
)

pytestmark = pytest.mark.slow

COMPILER = shlex.split(os.environ.get("TEST_AARCH64_CXX", "aarch64-linux-gnu-g++"))
GRAVITON_2 = ["qemu-aarch64", "-cpu", "neoverse-n1"]  # it has dot products, and nothing later


@pytest.fixture(scope="module")
def neon_driver(tmp_path_factory):
    for program, package in (COMPILER[0], "g++-aarch64-linux-gnu"), ("qemu-aarch64", "qemu-user"):
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed; Debian has it in {package}")
    neon = [SOURCES / "variant.cpp", "-DVARIANT=neon", "-DVARIANT_neon", "-march=armv8.2-a+dotprod"]
    return build_driver(tmp_path_factory.mktemp("neon"), COMPILER, [neon], ["-DHAVE_neon"])


@pytest.fixture(
    scope="module", params=["neon", "avx512bf16", *map(extended, ["avx512vnni", "avx512"])]
)
def cpu(request, tmp_path_factory):
    if (variant := request.param) == "neon":
        command = [*GRAVITON_2, request.getfixturevalue("neon_driver")]
    elif f"cpu-{variant}" in cpu_variants() or "cpu-avx2" not in cpu_variants():
        pytest.skip(f"{variant} is emulated only on a processor that has AVX2 and lacks it")
    else:
        arguments = avx512.compiler_arguments(folder := tmp_path_factory.mktemp(variant), variant)
        command = [build_driver(folder, ["c++"], [arguments], [f"-DHAVE_{variant}"])]
    with running_in(command):
        yield CpuBackend(f"cpu-{variant}", 4)


@pytest.fixture(scope="module")
def alone(cpu):
    return CpuBackend(cpu.name, 1)


@pytest.fixture(scope="module")
def float32(cpu):
    return CpuBackend(cpu.name, 1, torch.float32)


@pytest.mark.parametrize(
    ("core", "variants"), [("neoverse-n1", ["neon", "portable"]), ("cortex-a72", ["portable"])]
)
def test_neon_is_offered_only_where_there_are_dot_products(neon_driver, core, variants):
    command = ["qemu-aarch64", "-cpu", core, neon_driver]
    features = subprocess.check_output(command, text=True).split()
    assert preferred_variants("", features) == variants


@pytest.mark.parametrize("format", products.FORMATS)
def test_products_are_exact_and_do_not_depend_on_their_task(cpu, alone, format):
    products.assert_products_are_exact(alone, format)
    products.assert_rows_do_not_depend_on_their_task(alone, cpu, format)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_codes_are_read_right_up_to_their_extremes(alone, layout):
    test_formats.test_a_table_gives_back_the_values_of_its_codes(alone, layout)
    test_formats.test_the_extreme_codes_do_not_overflow_a_sum(alone, layout)
    test_formats.test_what_is_not_finite_is_not_rounded_away(alone, layout)


@pytest.mark.parametrize("name", ["full", "one KV head", "window of 20", "latent", "sparse"])
def test_attention_matches_whatever_the_chunks(cpu, alone, reference, name):
    test_attention.test_each_kind_matches_whatever_the_chunks_threads_and_old_bits(
        cpu, alone, reference, name
    )


def test_compressed_weights_are_exact_with_their_exceptions(cpu):
    test_compression.test_every_weight_comes_back_bit_for_bit(cpu)
    test_compression.assert_products_are_those_of_16_bits(cpu.name, 1, [1, 2, 3, 4, 9])


def test_an_int8_cache_matches_whatever_the_chunks(cpu, reference):
    case = test_attention.CASES["window and sinks"]()
    test_int8_cache.assert_matches_whatever_the_chunks(cpu.name, reference, case)


def test_a_screened_head_has_the_whole_heads_highest_logits(cpu):
    test_screening.test_the_highest_logits_are_the_whole_heads(cpu, "near ties")


def test_span_attention_matches_whatever_the_batch(cpu, float32, reference):
    test_encoders.test_span_attention_matches_whatever_the_batch(
        cpu, float32, reference, (4, 2, 32), {"window": 65}
    )


@pytest.mark.parametrize("name", ["dilated convolution", "odd delta rule"])
def test_recurrent_operations_match_whatever_the_chunks(cpu, alone, reference, name):
    test_recurrent.test_each_matches_whatever_the_chunks_threads_and_drafts(
        cpu, alone, reference, name
    )


def test_it_samples_what_the_reference_samples(cpu, reference):
    assert_picks_match(cpu, reference, 40, 1001)
