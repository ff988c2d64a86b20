"""With many threads, a step is cut into more tasks, and gives the same bits."""

import pytest
import torch

from tercet_kernels.cpu.loading import cpu_backend
from tercet_kernels.quantizer import quantize
from tests.kernels.cases import assert_close, linear, noise, run
from tests.kernels.sequences import kv, latent, sparse


@pytest.fixture(scope="module")
def many(cpu):
    return cpu_backend(cpu.name, threads=64)


def most_tasks(backend, work):
    """What `work` returns, and the most tasks in any of its last step's jobs."""
    backend.processor.start_trace()
    try:
        result = work()
    finally:
        jobs = backend.processor.end_trace()
    return result, max(map(len, jobs[-3:]))


@pytest.mark.parametrize("bits", [16, 8, 4])
@pytest.mark.parametrize("rows", [1, 2, 7])
def test_a_narrow_product_is_split_into_strips(alone, many, bits, rows):
    weight = noise(950, 301, seed=1)
    weight = weight if bits == 16 else quantize(weight, bits, torch.device("cpu"))
    build, x = linear(weight, noise(950)), noise(rows, 301)
    x[:, 40] = 100  # an outlier
    split, tasks = most_tasks(many, lambda: run(many, build, x))
    assert tasks == 60
    assert torch.equal(split, run(alone, build, x))


CASES = {
    "full": lambda: kv(4, 1, 16, [2051]),
    "window and sinks": lambda: kv(4, 1, 16, [2051], window=1700, sinks=True),
    "latent": lambda: latent(4, 38, 22, [2051]),
    "sparse": lambda: sparse(4, 5, [2051]),
}


@pytest.mark.parametrize("name", CASES)
def test_the_keys_of_a_few_queries_are_split(alone, many, reference, name):
    case = CASES[name]()
    whole = case.run(alone, [2051])
    assert_close(whole, case.run(reference, [2051]), 0.02)
    split, tasks = most_tasks(many, lambda: case.run(many, [2050]))
    assert tasks >= 4 * 8  # a task for each head and partition
    assert torch.equal(split, whole)
    assert torch.equal(case.run(many, [250]), whole)
