"""An embedder's saved prompts."""

import json

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer

from tercet_engine import InvalidRequestError, open_engine
from tercet_engine.checkpoints.saved_prompts import SavedPrompts
from tercet_engine.models.embedders.pooling import POOLINGS
from tests.engine.tasks.models import FAMILIES, texts, update, write_embedder

PROMPTS = {"query": "the quick fox: ", "passage": "a lazy dog ", "Clustering": "tea"}


@pytest.mark.parametrize(
    ("family", "poolings", "include_prompt", "backend"),
    [
        ("bert", ["mean"], True, "cpu"),
        ("bert", POOLINGS, False, "cpu"),
        ("bert", POOLINGS, False, "reference"),
        ("bert", ["cls"], False, "cpu"),
        ("qwen3", ["lasttoken"], False, "cpu"),
    ],
)
async def test_each_prompt_matches_sentence_transformers(
    tmp_path, family, poolings, include_prompt, backend
):
    write_embedder(tmp_path, FAMILIES[family], *poolings)
    update(tmp_path / "1_Pooling/config.json", include_prompt=include_prompt)
    saved = {"prompts": PROMPTS, "default_prompt_name": "Clustering"}
    (tmp_path / "config_sentence_transformers.json").write_text(json.dumps(saved))
    theirs, inputs = SentenceTransformer(str(tmp_path), device="cpu"), texts(1, 9, 40, 300)
    async with open_engine(tmp_path, backend=backend) as engine:
        assert engine.backend.startswith(backend)
        for name in None, "document", *PROMPTS:
            ours = await engine.embed(inputs, prompt_name=name, truncate=engine.max_context)
            expected = theirs.encode(inputs, prompt_name=name)
            np.testing.assert_allclose(np.array(ours.vectors), expected, atol=2e-4)
        with pytest.raises(InvalidRequestError, match="must be text"):
            await engine.embed([[0, 9, 2]], input_type="query")
        with pytest.raises(InvalidRequestError, match="leaves none of the text"):
            await engine.embed(inputs, input_type="query", truncate=4)


def test_each_apis_input_type_finds_the_models_prompt():
    prompts = SavedPrompts({"document": "", **PROMPTS}, "default")
    for name, spellings in {
        "query": ["query", "search_query", "retrieval.query", "RETRIEVAL_QUERY"],
        "passage": ["passage", "document", "search_document", "retrieval.passage"],
        "Clustering": ["Clustering", "clustering"],
    }.items():
        assert {prompts.choose(None, spelling) for spelling in spellings} == {PROMPTS[name]}
    assert prompts.choose(None, None) == "default"
    none = SavedPrompts({"query": "", "document": ""}, "")
    assert none.choose(None, "search_query") == none.choose(None, "passage") == ""
    for names in ("title", None), (None, "title"):
        with pytest.raises(InvalidRequestError, match="document, query, passage, Clustering"):
            prompts.choose(*names)
    with pytest.raises(InvalidRequestError, match="different prompts"):
        prompts.choose("query", "passage")
