from types import SimpleNamespace

import pytest
import torch

from tercet_engine.loading.backends import open_backend
from tercet_engine.loading.spec import Placement
from tercet_engine.types.options import EngineOptions
from tercet_kernels import selection


@pytest.mark.parametrize(
    ("config", "asked", "capability", "expected"),
    [
        ({"model_type": "gemma3"}, "auto", (9, 0), torch.bfloat16),
        ({"model_type": "gemma2"}, "auto", (8, 0), torch.bfloat16),
        ({"model_type": "glm4"}, "auto", (8, 0), torch.bfloat16),
        ({"text_config": {"model_type": "gemma3_text"}}, "auto", (8, 0), torch.bfloat16),
        ({"model_type": "gemma3_text"}, "auto", (7, 5), torch.float32),
        ({"model_type": "gemma3_text"}, "float16", (9, 0), torch.float16),
        ({"model_type": "llama"}, "auto", (9, 0), torch.float16),
    ],
)
def test_a_family_that_overflows_float16_never_gets_it_by_default_on_a_gpu(
    monkeypatch, config, asked, capability, expected
):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_arch_list", list)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(
        selection, "ReferenceBackend", lambda _, dtype: SimpleNamespace(name="", dtype=dtype)
    )
    threads = torch.get_num_threads()
    options = EngineOptions(device="cuda", backend="reference", dtype=asked, threads=threads)
    checkpoint = SimpleNamespace(config=config | {"torch_dtype": "float16"})
    assert open_backend(checkpoint, options, Placement()).dtype == expected
