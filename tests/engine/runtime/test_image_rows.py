from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
import transformers

from tercet_engine.runtime.image_rows import merge_input_embeddings, rope_positions, visible_ends
from tercet_engine.types.plan import Chunk, InputEmbeddings


def chunk(start, end, *images, drafts=0):
    request = SimpleNamespace(input_embeddings=images)
    tokens = [7] * (end - start - drafts)
    return Chunk(request, None, start, tokens, (), samples=False, drafts=[7] * drafts)


def image(start, tokens, **kind):
    return InputEmbeddings(start, torch.arange(tokens)[:, None] + 100 * start, b"", **kind)


@pytest.mark.parametrize("size", [1, 2, 5, 30])
def test_positions_are_those_of_transformers_however_a_prompt_is_chunked(size):
    grids = {2: (2, 3), 9: (4, 2), 20: (1, 1)}
    images = [image(start, h * w, grid=(h, w)) for start, (h, w) in grids.items()]
    inside = {i.start + row for i in images for row in range(len(i.rows))}
    is_image = torch.tensor([[at in inside for at in range(30)]]).int()
    with torch.device("meta"):
        config = transformers.Qwen3VLConfig(
            text_config={"num_hidden_layers": 0}, vision_config={"depth": 0}
        )
        model = transformers.Qwen3VLModel(config)
    patches = torch.tensor([(1, 2 * h, 2 * w) for h, w in grids.values()])
    theirs, _ = model.get_rope_index(is_image.long(), is_image, image_grid_thw=patches)
    plan = [chunk(start, end, *images) for start, end in pairwise(range(0, 31, size))]
    assert rope_positions(plan) == [*map(tuple, theirs[:, 0].T.tolist())]


def test_drafts_after_an_image_are_shifted_and_a_neighbour_is_not():
    plan = [chunk(3, 4), chunk(10, 12, image(1, 6, grid=(2, 3)), drafts=1)]
    assert rope_positions(plan) == [(3, 3, 3), (7, 7, 7), (8, 8, 8)]


def test_the_rows_of_a_bidirectional_image_see_to_its_end():
    images = image(1, 3, bidirectional=True), image(5, 2, bidirectional=True)
    assert visible_ends([chunk(9, 10), chunk(2, 8, *images)]) == [10, 4, 4, 5, 7, 7, 8]
    assert visible_ends([chunk(7, 9, *images)]) == []


def test_a_plain_image_changes_only_the_embeddings():
    plan, token_ids = [chunk(0, 1), chunk(2, 5, image(1, 3))], [7] * 4
    assert merge_input_embeddings(plan, token_ids).tolist() == [[101], [102]]
    assert token_ids == [7, -1, -2, 7]
    assert rope_positions(plan) == visible_ends(plan) == []
