"""These tests run on a GPU under `make gpu-check`, and otherwise in Triton's interpreter."""

import os
import sys
from dataclasses import replace

import pytest

from tercet_kernels.selection import choose_backend

collect_ignore_glob = [] if sys.platform == "linux" else ["*"]  # Triton is for Linux only

_DEVICE = os.environ["TEST_DEVICE"]
_DTYPES = ["float32", "float16"] + ([] if _DEVICE == "cpu" else ["bfloat16"])


@pytest.fixture(autouse=True)
def quicker_interpreter(monkeypatch):
    """Saves much of the interpreter's time, and changes none of its results.

    It patches `triton.language` again at every call of a device function, although once for each
    module in a launch is enough. It also computes overflow checks that only a debug run reads.
    """
    from triton.runtime import interpreter

    if not hasattr(interpreter, "_patch_lang"):  # a later Triton may differ, and is then only slow
        return
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    def launch_afresh(executor, *arguments, **options):
        patched.clear()
        return launch(executor, *arguments, **options)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
    builder = interpreter.interpreter_builder
    unchecked = replace(builder.options, sanitize_overflow=builder.options.debug)
    monkeypatch.setattr(builder, "options", unchecked)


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
