import pytest

from tercet_kernels.cpu.loading import cpu_backend, cpu_variants


# With no extension, the fallback name makes these tests fail instead of vanishing.
@pytest.fixture(params=cpu_variants() or ["cpu-portable"], scope="module")
def cpu(request):
    backend = cpu_backend(request.param, threads=3)
    assert backend.name == request.param
    return backend


@pytest.fixture(scope="module")
def alone(cpu):
    """The same variant on one thread."""
    return cpu_backend(cpu.name, threads=1)
