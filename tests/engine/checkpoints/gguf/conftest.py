from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def llama_cpp():
    """Its source, which `make test` downloads."""
    if not (folder := Path(__file__).parents[4] / "build" / "llama.cpp").is_dir():
        pytest.skip("llama.cpp's source is missing; run `make build/llama.cpp`")
    return folder
