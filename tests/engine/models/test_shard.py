"""Tensor parallelism's arithmetic, for every kind of checkpoint. Threads stand in for the ranks."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tercet_engine import LoadError, open_engine
from tercet_engine.checkpoints.adapters import Adapter
from tercet_engine.models import collectives
from tercet_engine.models.shard import Shard
from tests.engine.models.families import BEYOND_LLAMA, write_adapter, write_family
from tests.engine.models.logits import BACKENDS, TOKENS, ReferenceLogits, our_logits
from tests.engine.models.packing import SCHEMES, pack_beside
from tests.support.tiny_model import write_tiny_model

EXACT, ROUNDED = BACKENDS[0], BACKENDS[2]


@pytest.fixture
def check(monkeypatch):
    here = threading.local()

    def of_every_rank(x):
        here.parts[here.rank] = x.clone()
        here.barrier.wait()
        parts = list(here.parts)
        here.barrier.wait()
        return parts

    def check(model, size, rounding=0.02, **options):
        def logits(rank):
            here.rank, here.parts, here.barrier = rank, parts, barrier
            return our_logits(model, *backend, TOKENS, shard=Shard(rank, size), **options)

        for backend, allowed in [(EXACT, 1e-5), (ROUNDED, rounding)][: 2 if rounding else 1]:
            parts, barrier = [None] * size, threading.Barrier(size, timeout=30)
            with ThreadPoolExecutor(size) as ranks:
                sharded, *_ = ranks.map(logits, range(size))
            whole = our_logits(model, *backend, TOKENS, **options)
            assert (sharded - whole).norm() < allowed * whole.norm(), backend

    monkeypatch.setattr(collectives, "_of_every_rank", of_every_rank)
    return check


@pytest.mark.parametrize("size", [2, 4], ids=["a key head each", "key heads replicated"])
@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe", "glm4", "phi3"])
def test_each_layout_gives_the_logits_of_one_rank(check, tmp_path, family, size):
    check(write_family(tmp_path, family), size)


@pytest.mark.parametrize("family", BEYOND_LLAMA)
def test_so_does_each_mixer_and_router(check, tmp_path, family):
    model = write_family(tmp_path, family)
    # In bfloat16 the ranks round differently, which may cost as much as rounding does anyway.
    check(model, 2, rounding=ReferenceLogits(model, TOKENS).allowed["bfloat16"])
    check(model, 4, rounding=None)


def test_biases_are_added_once_and_sizes_may_be_odd(check, tmp_path):
    odd = {"vocab_size": 401, "intermediate_size": 131}
    check(write_tiny_model(tmp_path, attention_bias=True, mlp_bias=True, **odd), 2)


@pytest.mark.parametrize("bits", [4, 8])
def test_weights_are_rounded_as_they_are_on_one_rank(check, tiny, bits):
    check(tiny, 2, bits=bits)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_packed_weights_are_sharded(check, tmp_path, scheme):
    floats = write_family(tmp_path / "floats", "glm4")
    check(pack_beside(floats, tmp_path / "packed", SCHEMES[scheme]), 2)


def test_adapters_are_sharded(check, tiny, tmp_path):
    write_adapter(tmp_path, tiny, 0, target_modules="all-linear")
    check(tiny, 4, adapters=[Adapter("a", str(tmp_path))], adapter=0)


async def test_a_size_that_does_not_divide_the_model_is_refused_with_those_that_do(smol, tmp_path):
    floats = write_family(tmp_path / "floats", "qwen2")
    packed = pack_beside(floats, tmp_path / "packed", SCHEMES["awq"])
    real = (smol, 2, "1, 3, 9" if "135M" in smol else "1, 5, 15")
    for model, tp, sizes in real, (floats, 3, "1, 2, 4"), (packed, 4, "1, 2"):
        with pytest.raises(LoadError, match=f"--tp {tp} does not divide .* that do are {sizes}$"):
            async with open_engine(model, tp=tp):
                pass
