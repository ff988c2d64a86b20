import pytest
import torch

from tercet_kernels.cpu.loading import cpu_backend, cpu_variants
from tercet_kernels.reference.backend import ReferenceBackend


# With no extension, the fallback name makes these tests fail instead of vanishing.
@pytest.fixture(params=cpu_variants() or ["cpu-portable"], scope="module")
def cpu(request):
    backend = cpu_backend(request.param, threads=3)
    assert backend.name == request.param
    return backend


@pytest.fixture(scope="module")
def reference():
    return ReferenceBackend(torch.device("cpu"), torch.float32)
