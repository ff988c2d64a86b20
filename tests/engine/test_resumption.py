"""`resume_token_ids` gives exactly the rest of a reply, wherever it was cut."""

import pytest

from tercet_engine import Chat, InvalidRequestError, Piece, Regex, Sampling, open_engine
from tests.helpers import complete


async def read(engine, prompt, **sampling):
    """The stream, and its pieces as one."""
    async with engine.generate(prompt, Sampling(**sampling)) as stream:
        return stream, Piece.joined([piece async for piece in stream])


@pytest.mark.parametrize(
    "sampling",
    [
        {"presence_penalty": 1, "frequency_penalty": 0.5, "repetition_penalty": 1.3, "logprobs": 2},
        {"stop": ["ee", "e t"], "min_tokens": 9, "top_k": 4, "max_tokens": 60},
        {"constraint": Regex(r"([a-z]{3}é ){3}漢字"), "max_tokens": 60},
        {"echo": True, "logprobs": 0, "ignore_eos": True},
    ],
    ids=["penalties", "stops", "grammar", "echo"],
)
@pytest.mark.parametrize("options", [{}, {"speculate": "ngram", "overlap": True, "step_tokens": 5}])
async def test_every_cut_gives_exactly_the_rest(tiny, sampling, options):
    sampling = {"max_tokens": 24, **sampling}
    async with open_engine(tiny) as engine:
        first, whole = await read(engine, "the fox", **sampling)
    async with open_engine(tiny, **options) as engine:
        for cut in range(1, len(whole.token_ids) + 1):
            had = whole.token_ids[:cut]
            stream, rest = await read(
                engine, "the fox", **sampling, seed=first.seed, resume_token_ids=had
            )
            assert [*had, *rest.token_ids] == whole.token_ids
            assert stream.resumed.text + rest.text == whole.text
            assert rest.logprobs == whole.logprobs[len(whole.logprobs) - len(rest.logprobs) :]
            assert (rest.finish_reason, rest.stop_reason) == (
                whole.finish_reason,
                whole.stop_reason,
            )
            usage = stream.usage.prompt_tokens, stream.usage.completion_tokens
            assert usage == (first.usage.prompt_tokens + cut, len(rest.token_ids))
        assert engine.statistics().blocks_held == 0


async def test_a_reply_goes_on_from_beyond_its_first_credit_with_a_draft_model(tiny):
    sampling = {"max_tokens": 700, "ignore_eos": True, "seed": 3}
    async with open_engine(tiny, draft_model=tiny) as engine:
        whole = (await complete(engine, "a", **sampling)).token_ids
        rest = await complete(engine, "a", **sampling, resume_token_ids=whole[:300])
    assert rest.token_ids == whole[300:]


async def test_a_thinking_budget_counts_the_resumed_tokens(marked, script):
    script("<think>" + "hm " * 30)
    chat = Chat([{"role": "user", "content": "Hi"}])
    sampling = {"max_thinking_tokens": 6, "max_tokens": 14, "seed": 1}
    async with open_engine(marked) as engine:
        _, whole = await read(engine, chat, **sampling)
        assert whole.reasoning
        assert whole.text
        for cut in range(1, 14):
            stream, rest = await read(
                engine, chat, **sampling, resume_token_ids=whole.token_ids[:cut]
            )
            assert Piece.joined([stream.resumed, rest]).parts == whole.parts


async def test_tokens_that_cannot_be_this_requests_are_refused(tiny):
    async with open_engine(tiny) as engine:
        a, b = [(await engine.tokenize(text, add_special_tokens=False))[0] for text in "ab"]
        for sampling, complaint in [
            ({"resume_token_ids": [10**7]}, "resume_token_ids"),
            (
                {"resume_token_ids": [a] * 3, "max_tokens": 2},
                "has 3 tokens, and the reply may have 2",
            ),
            ({"resume_token_ids": [a, b, a], "stop": "b"}, "has ended after 2"),
            ({"resume_token_ids": [a, b], "constraint": Regex("a+")}, "cannot go on .* after 1"),
            ({"resume_token_ids": [a], "n": 2}, "needs n to be 1"),
        ]:
            with pytest.raises(InvalidRequestError, match=complaint) as refusal:
                await complete(engine, "x", **sampling)
            assert refusal.value.param == "resume_token_ids"
