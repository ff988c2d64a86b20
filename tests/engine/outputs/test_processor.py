"""Special tokens, stop strings and logprobs, in a reply's pieces."""

import math
import random

import pytest

from tercet_engine import Chat, InvalidRequestError, Piece, Sampling, Text, Tools, open_engine
from tests.chat_formats import CLOCK, WEATHER, hermes
from tests.helpers import complete

HI = [{"role": "user", "content": "Hi"}]
CHAT = Chat(HI, tools=Tools([WEATHER, CLOCK]))
TAG, END = "<|python_tag|>", "<|im_end|>"
LONG_CALL = hermes("weather", city="Llanfairpwllgwyngyll, on Anglesey, in Wales")


@pytest.fixture
async def engine(marked):
    async with open_engine(marked) as engine:
        yield engine


def answers_logprobs(parts):
    return [token for part in parts if isinstance(part, Text) for token in part.logprobs]


async def test_special_tokens_and_stops_are_shown_as_asked(engine, script, marked_tokenizer):
    shown, kept = {"skip_special_tokens": False}, {"include_stop_str_in_output": True}
    [c] = marked_tokenizer.encode("c", add_special_tokens=False)
    script(f"a{TAG}b c{TAG}d")
    for sampling, text, stop_reason in [
        ({}, "ab cd", None),
        (shown, f"a{TAG}b c{TAG}d", None),
        (kept, "ab cd", None),
        (shown | kept, f"a{TAG}b c{TAG}d{END}", None),
        ({"stop": "b "} | kept, "ab ", "b "),
        ({"stop": TAG}, "a", TAG),
        ({"stop": TAG} | shown, "a", TAG),
        ({"stop": TAG} | kept, f"a{TAG}", TAG),
        ({"stop": TAG, "min_tokens": 3}, "ab c", TAG),
        ({"stop": f"c{TAG}"}, "ab ", f"c{TAG}"),
        ({"stop": f"{TAG}d"}, "ab c", f"{TAG}d"),
        ({"stop": f"{TAG}d"} | shown, f"a{TAG}b c", f"{TAG}d"),
        ({"stop": [f"{TAG}z", "cd"]}, "ab ", "cd"),
        ({"stop": f"d{TAG}"}, "ab cd", None),
        ({"stop": END, "ignore_eos": True}, "ab cd", END),
    ]:
        for prompt in "x", CHAT:
            reply = await complete(engine, prompt, max_tokens=30, **sampling)
            assert (reply.text, reply.end) == (text, ("stop", stop_reason)), sampling
    script("abc")
    assert (await complete(engine, "x", stop_token_ids=[c])).text == "ab"
    assert (await complete(engine, "x", stop_token_ids=[c], **kept)).text == "abc"


async def test_a_special_token_stops_reasoning_but_its_spelling_does_not(engine, script):
    script(f"<think>Hm{TAG}.</think>Yes")
    reply = await complete(engine, CHAT, stop=TAG)
    assert (Piece.joined(reply.pieces).reasoning, reply.text, reply.end[1]) == ("Hm", "", TAG)
    script("<think>Hm <|python_tag|.</think>Yes")
    assert (await complete(engine, CHAT, stop=[TAG, "<|python_tag|"])).text == "Yes"


async def test_a_stop_may_be_a_tag_that_the_parser_reads(engine, script):
    script(f"<think>Hm.</think>So{hermes('clock')}{hermes('clock')}")
    for stop, text, calls in (
        ("</think>", "", 0),
        ("<tool_call>", "So", 0),
        ("</tool_call>", "So", 1),
    ):
        whole = Piece.joined((await complete(engine, CHAT, stop=stop)).pieces)
        assert (whole.reasoning, whole.text, len(whole.tool_calls)) == ("Hm.", text, calls)
        assert whole.stop_reason == stop


async def test_shown_special_tokens_spoil_no_call(engine, script):
    script(f"<think>Hm.{hermes('clock')}")
    sampling = {"skip_special_tokens": False, "include_stop_str_in_output": True}
    whole = Piece.joined((await complete(engine, CHAT, **sampling, include_reasoning=False)).pieces)
    assert (whole.reasoning, whole.tool_calls[0].name, whole.text) == ("", "clock", END)


async def test_logprobs_spell_the_answer_and_come_from_its_own_tokens(engine, script):
    pick = random.Random(0)
    bits = [
        "the",
        " the fox",
        "think",
        "<",
        "\n",
        " ",
        "é漢",
        TAG,
        hermes("clock"),
        LONG_CALL[:-30],
    ]
    for _ in range(30):
        thought = pick.choice(["", "<think>the fox\n</think>\n\n", "<think></think>"])
        script(thought + "".join(pick.choices(bits, k=5)))
        sampling = pick.choice([{}, {"stop": "he f"}, {"stop": "e\n"}, {"max_tokens": 25}])
        sampling["skip_special_tokens"] = pick.random() < 0.5
        reply = await complete(engine, CHAT, logprobs=1, **sampling)
        tokens = answers_logprobs(reply.parts)
        assert b"".join(token.token for token in tokens).decode() == reply.text
        ends = [at for at, token in enumerate(reply.logprobs) if token.token == b"</think>"]
        later = iter(reply.logprobs[ends[0] if ends else 0 :])
        for token in tokens:
            assert any(t.logprob == token.logprob and token.token in t.token for t in later)


async def test_logprobs_spell_bytes_that_make_no_character(engine):
    reply = await complete(engine, "x", logprobs=0, max_tokens=300, seed=1, ignore_eos=True)
    assert "\ufffd" in reply.text
    assert b"".join(token.token for token in answers_logprobs(reply.parts)).decode() == reply.text


async def test_a_resumed_reply_has_the_logprobs_of_its_held_back_text(engine, script):
    script("<think>Hm.</think>\nthe fox é\n<tool_ran")
    sampling = {"logprobs": 1, "stop": "the fox é!", "temperature": 0}
    whole = await complete(engine, CHAT, **sampling)
    for cut in range(1, len(whole.token_ids)):
        resuming = Sampling(**sampling, resume_token_ids=whole.token_ids[:cut])
        async with engine.generate(CHAT, resuming) as stream:
            rest = Piece.joined([piece async for piece in stream])
        had = answers_logprobs(stream.resumed.parts)
        assert all(math.isnan(token.logprob) for token in had)
        assert answers_logprobs(rest.parts) == answers_logprobs(whole.parts)[len(had) :]


async def test_resuming_a_cut_reply_gives_each_character_once(engine, script, steps):
    script(f"<think>Hm \n</think>So é漢 STO\n{hermes('clock')} STOP")
    sampling = {"stop": "STOP", "temperature": 0}
    whole, held = await complete(engine, CHAT, **sampling), set()
    for cut in [*range(1, 18), *range(18, len(whole.token_ids), 9)]:
        had, cuts = whole.token_ids[:cut], []
        for resumable in False, True:
            resuming = Sampling(**sampling, resume_token_ids=had, resumable=resumable)
            with steps.held():
                async with engine.generate(CHAT, resuming) as stream:
                    stream.cut("deadline")
                    cuts.append(Piece.joined([stream.resumed, *[each async for each in stream]]))
                    steps.allow(999)  # it may take some before it hears of the cut
        plain, kept = cuts
        rest = await complete(engine, CHAT, **sampling, resume_token_ids=had)
        assert Piece.joined([kept, *rest.pieces]).parts == whole.parts
        assert Piece.joined([kept, kept.held_back or Piece(0, "", ())]).parts == plain.parts
        held.add(kept.held_back and kept.held_back.text)
    assert {"\ufffd", "STO"} <= held


async def test_resuming_needs_the_seed_unless_sampling_is_greedy(engine):
    with pytest.raises(InvalidRequestError, match=r"^seed") as refusal:
        await complete(engine, "x", resume_token_ids=[9])
    assert refusal.value.param == "seed"
    for greedy in {"temperature": 0}, {"top_k": 1}:
        first, second = (await complete(engine, "x", max_tokens=2, **greedy)).token_ids
        rest = await complete(engine, "x", max_tokens=2, resume_token_ids=[first], **greedy)
        assert rest.token_ids == [second]
