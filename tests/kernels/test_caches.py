"""How the caches of all layers share one pool of blocks."""

from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from tercet_kernels.caches import BLOCK_SIZE, IndexSpec, KVSpec, LatentSpec, StateSpec, lay_out
from tercet_kernels.reference.caches import block_shape


def size_of(spec):
    return 2 * block_shape(spec).numel()


SPECS = st.one_of(
    st.builds(KVSpec, st.integers(1, 3), st.integers(1, 40), st.sampled_from([None, 8, 512])),
    st.builds(LatentSpec, st.integers(1, 90), st.just(1)),
    st.builds(IndexSpec, st.integers(1, 40), st.integers(1, 20)),
    st.builds(StateSpec, st.integers(0, 30_000)),
)


@given(st.lists(SPECS, max_size=30))
def test_no_two_caches_overlap_and_all_fit_their_blocks(specs):
    layout = lay_out(specs, size_of)
    ranges = {}  # the bytes of each cache, by its page, or under "state"
    for spec, place in zip(specs, layout.places, strict=True):
        if isinstance(spec, StateSpec):
            key, first, size = "state", place.offset, 4 * spec.size
            assert first + size <= layout.state_blocks * layout.block_bytes
        else:
            key, first, size = place[:2], place.offset, size_of(spec)
            assert place.page < layout.pages
            assert first + size <= layout.page_bytes
            assert layout.windows[place.group] == getattr(spec, "window", None)
        assert first % 64 == 0
        ranges.setdefault(key, []).append((first, first + size))
    for neighbours in ranges.values():
        assert all(end <= first for (_, end), (first, _) in pairwise(sorted(neighbours)))


def test_layers_that_are_alike_share_one_table_and_waste_nothing():
    layout = lay_out([KVSpec(3, 64)] * 30, size_of)
    assert (layout.windows, layout.state_blocks) == ((None,), 0)
    assert layout.block_bytes == 30 * size_of(KVSpec(3, 64))


def test_gemma_3_holds_under_30_percent_of_full_layers_at_32000_tokens():
    specs = [KVSpec(1, 256, None if layer % 6 == 5 else 512) for layer in range(26)]
    layout = lay_out(specs, size_of)
    assert (layout.pages, layout.windows) == (4, (None, *[512] * 6))
    blocks = sum((window or 32_000) // BLOCK_SIZE + 1 for window in layout.windows)
    assert blocks * layout.block_bytes < 0.3 * 32_000 // BLOCK_SIZE * sum(map(size_of, specs))


def test_two_of_gemma_4s_narrow_layers_share_a_page_of_a_wide_one():
    specs = [KVSpec(1, 512) if layer % 5 == 4 else KVSpec(1, 256, 512) for layer in range(15)]
    layout = lay_out(specs, size_of)
    assert layout.windows == (None, 512, 512)
    assert len(layout.windows) * layout.block_bytes == sum(map(size_of, specs))


def test_a_hybrids_state_wastes_less_than_a_block():
    states = [StateSpec(3 * 6144), StateSpec(16 * 128 * 128)] * 18
    layout = lay_out([KVSpec(2, 256)] * 6 + states, size_of)
    assert (layout.pages, layout.windows) == (6, (None,))
    spare = layout.state_blocks * layout.block_bytes - sum(4 * state.size for state in states)
    assert 0 <= spare < layout.block_bytes


def test_a_model_with_no_attention_has_no_tables():
    layout = lay_out([StateSpec(100)], size_of)
    assert (layout.windows, layout.state_blocks) == ((), 1)
