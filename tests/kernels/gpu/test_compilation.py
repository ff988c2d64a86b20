import json
import os
import re
import subprocess
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import pytest

from tercet_kernels import gpu
from tercet_kernels.caches import KVSpec, LatentSpec
from tercet_kernels.gpu import attention
from tercet_kernels.gpu.tiles import Target
from tests.helpers import extended

ROOT = Path(__file__).parents[3]
OLDEST = ROOT / "build" / "oldest-triton"
ON_TENSOR_CORES = "_product", "decode", "prefill"
# Each compilation takes about a second, so the other targets get the cases that differ most.
SOME = ["Llama", "Gemma 4", "latent", "FP8 cache", "exact attention", "int4", "FP8"]


def compiled(architecture, cases=(), *, oldest=False):
    if oldest and not OLDEST.exists():
        pytest.skip("the oldest Triton is missing; `make test` installs it")
    variables = {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}
    variables |= {"PYTHONPATH": str(OLDEST)} if oldest else {}
    command = [sys.executable, "-m", "tests.kernels.gpu.compile_ahead", architecture, *cases]
    done = subprocess.run(
        command, env=os.environ | variables, cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    if oldest:
        least = re.search(r'"triton>=([\d.]+)', (ROOT / "pyproject.toml").read_text())[1]
        assert found["triton"].startswith(least)
    return found["binaries"]


def launched_kernels():
    sources = "".join(path.read_text() for path in Path(gpu.__file__).parent.glob("*.py"))
    kernels = re.findall(r"@triton\.jit.*\ndef (\w+)", sources)
    return {name for name in kernels if re.search(rf"^ +(kernels\.)?{name}\[", sources, re.M)}


@pytest.mark.parametrize(
    ("architecture", "oldest", "cases"),
    [
        pytest.param("90", True, [], id="sm_90, oldest Triton"),
        pytest.param("80", False, SOME, id="some for sm_80"),
        pytest.param("100", False, ["Llama", "FP8"], id="two for sm_100"),
        pytest.param("120", False, ["Llama", "Gemma 4", "FP8"], id="three for sm_120"),
        *(extended(name, False, [], id=f"sm_{name}") for name in ("80", "100", "120")),
        extended("90", False, SOME, id="some for sm_90"),
        extended("80", True, SOME[:2], id="some for sm_80, oldest Triton"),
        extended("89", False, SOME[1::2] + SOME[-1:], id="some for sm_89's small shared memory"),
    ],
)
def test_every_kernel_compiles_and_fits(architecture, oldest, cases):
    binaries = compiled(architecture, cases, oldest=oldest)
    names = {binary["name"] for binary in binaries}
    assert cases or names == launched_kernels() - ({"_to_fp8"} if architecture == "80" else set())
    assert [binary for binary in binaries if binary["spare_shared_bytes"] < 0] == []
    products = [binary for binary in binaries if binary["name"] in ON_TENSOR_CORES]
    assert [
        binary for binary in products if binary["spilled_bytes"] or binary["serial_wgmma"]
    ] == []
    assert all(binary["tensor_cores"] and binary["async_loads"] for binary in products)
    in_fp8 = {
        binary["case"] for binary in products if {"e4m3", "f8f6f4"} & {*binary["tensor_cores"]}
    }
    assert in_fp8 == (set() if architecture == "80" else {"FP8"})
    # No batch size causes a recompilation.
    counts = Counter((binary["case"], binary["name"]) for binary in binaries)
    assert {n for (_, name), n in counts.items() if name in ("decode", "prefill", "pick")} == {1}


@pytest.mark.parametrize("capability", [80, 89, 90, 100, 120])
def test_exact_attention_has_the_same_tiles_in_a_decode_and_a_prefill(capability):
    target = Target(capability, 132, 99 * 1024 if capability in (89, 120) else 2**18, exact=True)
    for spec in LatentSpec(576, 512), *(KVSpec(2, size) for size in (64, 128, 256, 512)):
        for sizes in (1, 2), (2, 2), (4, 4):
            choose = partial(
                attention.choose_tiling, attention._heads(spec, 64, target), *sizes, target
            )
            assert choose(decode=True) == choose(decode=False)
