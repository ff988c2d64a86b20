import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

KERNELS = {
    *("_add_rms_norm", "_gated_silu", "_rope_and_store", "_product", "_head_norm"),
    *("_attention", "_join_splits", "adjust", "pick"),
}
# Tile sizes depend only on a dtype's width, so float16 launches what bfloat16 does.
HALF = ["bfloat16:64", "bfloat16:128:4", "bfloat16:256", "float16:128:8"]


@pytest.mark.parametrize(
    ("architecture", "models"),
    [("80", HALF), ("90", HALF), ("89", ["bfloat16:256:4", "float32:128"])],
    ids=["sm_80", "sm_90", "sm_89, which has little shared memory"],
)
def test_every_launched_kernel_compiles_and_fits(architecture, models):
    script = Path(__file__).with_name("compile_ahead.py")
    done = subprocess.run(
        [sys.executable, script, architecture, *models],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    binaries = json.loads(done.stdout)
    assert {binary["name"] for binary in binaries} == KERNELS
    assert all(binary["spare_shared_bytes"] >= 0 for binary in binaries)
    attention = [binary for binary in binaries if binary["name"] == "_attention"]
    products = attention + [binary for binary in binaries if binary["name"] == "_product"]
    assert all(binary["tensor_cores"] for binary in products if binary["dtype"] != "float32")
    # One for decode and one for prefill. No batch size causes a recompilation.
    assert set(Counter((b["dtype"], b["head_dim"]) for b in attention).values()) == {2}
    assert sum(binary["name"] == "pick" for binary in binaries) == 2  # one for each dtype
