"""A model's cost comes from its shape, and reaches its scheduler."""

import pytest

from tercet_engine import Sampling, open_engine
from tercet_engine.loading.memory.footprint import Footprint
from tercet_engine.loading.step_costs import cost_model
from tercet_engine.models.families.registry import read_architecture
from tests.helpers import complete
from tests.support.shapes import SHAPES


def cost_of(shape, bytes_each=2):
    arch = read_architecture(SHAPES[shape])
    parameters = Footprint(arch).parameters
    return cost_model(arch, parameters, parameters * bytes_each, "cpu-avx2", threads=2)


def test_experts_and_windows_are_found_in_the_layers():
    moe = cost_of("qwen3.5-moe")
    assert moe.active_share == 8 / 64
    assert moe.read_experts == 6 * 12 * 64 * 3 * 2048 * 512
    assert [each.read for each in moe.attention] == [6 * 3 * 2 * 2 * 256]
    reads = {each.window: each.read for each in cost_of("gemma3-1b").attention}
    assert reads == {512: 6 * 22 * 2 * 256, 32768: 6 * 4 * 2 * 256}


def test_smaller_weights_get_smaller_chunks():
    rows = [cost_of("gemma3-1b", size).prefill_rows([0], 0, 256) for size in (2, 0.5)]
    assert rows[1] == pytest.approx(rows[0] * 1.5 / 4, rel=0.2)


async def test_a_real_model_takes_a_prompt_in_small_chunks_only_beside_a_reply(smol, steps):
    def longest_chunk():
        rows = max(chunk.rows for plan in steps.plans for chunk in plan)
        steps.plans.clear()
        return rows

    async with open_engine(smol, backend="cpu-portable", threads=2) as engine:
        await complete(engine, [5] * 90, max_tokens=1)
        assert longest_chunk() == 90
        async with engine.generate([6], Sampling(ignore_eos=True)) as stream:
            await anext(stream)
            await complete(engine, [7] * 90, max_tokens=1)
        assert 8 < longest_chunk() < 80
