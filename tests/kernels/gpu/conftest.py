"""These tests run on a GPU under `make gpu-check`, and otherwise in Triton's interpreter."""

import os
import sys
import warnings

import numpy as np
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


def pytest_generate_tests(metafunc):
    """A test that is marked `half` runs only in the 16-bit types, whose tiles are the real ones."""
    test = metafunc.definition
    has_own = any(mark.args[0] == "dtype" for mark in test.iter_markers("parametrize"))
    if "dtype" in metafunc.fixturenames and not has_own:
        metafunc.parametrize("dtype", _DTYPES[1:] if test.get_closest_marker("half") else _DTYPES)


@pytest.fixture
def triton(device, dtype):
    backend = choose_backend("triton", device, dtype, None, 2)
    assert backend.name == "triton"
    backend.graphs = False  # each case would capture its own; `test_engine.py` covers them
    return backend


@pytest.fixture
def steady_dots(monkeypatch):
    """A tensor core sums in one order, but the interpreter's BLAS chooses one by the shapes."""
    matmul = np.matmul
    if _DEVICE == "cpu":
        monkeypatch.setattr(
            np, "matmul", lambda a, b, dtype: matmul(a, b, dtype=float).astype(dtype)
        )


@pytest.fixture
def exact(triton, steady_dots):
    triton.target = triton.target._replace(exact=True)
    return triton


@pytest.fixture
def tolerance(dtype):
    return {"float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}[dtype]


@pytest.fixture(autouse=True)
def _quiet_interpreter():
    """It is NumPy, which warns of arithmetic on rows of padding and on masked lanes."""
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        warnings.filterwarnings("ignore", "Conversion of an array with ndim")  # in Triton 3.6
        yield
