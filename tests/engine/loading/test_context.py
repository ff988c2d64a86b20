import pytest

from tercet_engine import open_engine
from tercet_engine.assembly import decoder
from tests.support.tiny_model import write_tiny_model


@pytest.mark.parametrize(
    ("options", "context", "cause"),
    [
        ({"max_context": 32768}, 8192, "the model's own context length"),
        ({"max_context": 32768, "kv_cache_tokens": 4096}, 4096, "--kv-cache-tokens"),
        ({"max_context": 8192}, 8192, None),
    ],
)
async def test_a_cap_on_max_context_is_logged_with_its_cause_at_every_start(
    tmp_path, caplog, options, context, cause
):
    write_tiny_model(tmp_path, max_position_embeddings=8192)
    for _ in "cold", "warm":
        caplog.clear()
        async with open_engine(tmp_path, **options) as engine:
            assert engine.max_context == context
        said = [line for line in caplog.messages if "capped" in line]
        assert said == [f"--max-context 32768 is capped at {context} tokens by {cause}"] * bool(
            cause
        )


async def test_so_is_a_cap_by_the_memory_for_the_kv_cache(tiny, caplog, monkeypatch):
    monkeypatch.setattr(decoder, "max_sequence_length", lambda *sizes: 100)
    async with open_engine(tiny, max_context=4096) as engine:
        assert engine.max_context == 100
    assert "--max-context 4096 is capped at 100 tokens by the KV cache" in caplog.text


async def test_so_is_an_embedders(minilm, caplog):
    async with open_engine(minilm, max_context=32768):
        assert "--max-context 32768 is capped at 256 tokens by " in caplog.text
