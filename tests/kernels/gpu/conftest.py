"""These tests run on a GPU under `make gpu-check`, and otherwise in Triton's interpreter."""

import os
import sys

import pytest

from tercet_kernels.selection import choose_backend
from tests.triton_interpreter import speed_up_interpreter

collect_ignore_glob = [] if sys.platform == "linux" else ["*"]  # Triton is for Linux only

_DEVICE = os.environ["TEST_DEVICE"]
_DTYPES = ["float32", "float16"] + ([] if _DEVICE == "cpu" else ["bfloat16"])

if _DEVICE == "cpu":
    speed_up_interpreter()


@pytest.fixture(scope="session")
def device():
    return _DEVICE


@pytest.fixture(params=_DTYPES, scope="session")
def dtype(request):
    return request.param


@pytest.fixture
def triton(device, dtype):
    backend = choose_backend("triton", device, dtype, None, 2)
    assert backend.name == "triton"
    return backend
