import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers.decoders import DecodeStream

from tercet_engine.inputs.tokenizer import Tokenizer
from tercet_engine.outputs import detokenizer
from tercet_engine.outputs.detokenizer import StopMatcher


@pytest.fixture(scope="module")
def byte_level(smol_folder):
    return Tokenizer(smol_folder)


def deltas(tokenizer, token_ids, continues=False):
    reader = tokenizer.detokenizer(continues=continues)
    return [*map(reader.add, token_ids), reader.flush()]


@given(
    st.text(
        st.sampled_from("ab c\n漢字é👩\u200d🚀") | st.characters(min_codepoint=0x100, codec="utf-8")
    )
)
def test_deltas_are_whole_characters_that_join_to_the_text(byte_level, pieces, text):
    text = "a" + text.replace("\ufffd", "").replace("\u2581", "")
    token_ids = pieces.encode(text, add_special_tokens=False)
    assert "".join(deltas(pieces, token_ids)) == text
    # This vocabulary lacks some rare bytes, so not every text comes back from it.
    token_ids = byte_level.encode(text, add_special_tokens=False)
    expected = b"".join(map(byte_level.token_bytes, token_ids)).decode(errors="replace")
    assert "".join(deltas(byte_level, token_ids)) == expected


@given(st.lists(st.integers(17, 300) | st.integers(17, 49151)))
def test_any_tokens_give_the_text_of_their_bytes(byte_level, token_ids):
    expected = b"".join(map(byte_level.token_bytes, token_ids)).decode(errors="replace")
    assert "".join(deltas(byte_level, token_ids)) == expected


@given(st.lists(st.integers(0, 270) | st.integers(259, 263)))
def test_stray_bytes_lose_no_ordinary_token(pieces, token_ids):
    text = "".join(deltas(pieces, token_ids, continues=True))
    assert text.count("b") >= sum(token in (261, 263) for token in token_ids)


@given(st.lists(st.lists(st.integers(0, 270) | st.integers(259, 263), min_size=1)), st.booleans())
def test_tokens_with_a_preview_may_be_added_at_once(byte_level, pieces, lists, continues):
    for tokenizer in byte_level, pieces:
        ours, single = (tokenizer.detokenizer(continues=continues) for _ in range(2))
        for some in lists:
            at_once = ours.preview(some) is not None
            text = ours.add_all(some) if at_once else "".join(map(ours.add, some))
            assert text == "".join(map(single.add, some))
        assert ours.flush() == single.flush()


def test_the_padding_of_a_vocabulary_has_no_preview(pieces):
    word = pieces.encode("a", add_special_tokens=False)
    assert pieces.detokenizer(continues=True).preview(word) == " a"
    assert pieces.detokenizer(continues=True).preview([*word, 999]) is None


def test_a_completion_keeps_its_leading_space_and_a_chat_reply_does_not(pieces):
    token_ids = pieces.encode("b a", add_special_tokens=False)
    assert "".join(deltas(pieces, token_ids, continues=True)) == " b a"
    assert "".join(deltas(pieces, token_ids)) == "b a"


@given(st.lists(st.text("abc", max_size=4)), st.lists(st.text("abc", min_size=1, max_size=5)))
def test_a_stop_is_found_however_the_text_is_cut_and_little_is_held_back(parts, stops):
    matcher, passed, text = StopMatcher(stops), "", ""
    for part in parts:
        text += part
        passed += matcher.add(part)
        ends = [n for n in range(len(text) + 1) if text[:n].endswith(tuple(stops))]
        if ends:
            longest = max((stop for stop in stops if text[: ends[0]].endswith(stop)), key=len)
            assert (passed, matcher.matched) == (text[: ends[0] - len(longest)], longest)
            return
        tails = [n for n in range(len(text)) if any(stop.startswith(text[n:]) for stop in stops)]
        assert (passed, matcher.matched) == (text[: min(tails, default=len(text))], None)
    assert passed + matcher.flush() == text


@pytest.mark.parametrize(
    "run", [[b"<|im_end|>"], [b"\x80"], [b"\xe6"], [b"\xe6", b"<|im_end|>", b"\xbc"], [b""]]
)
def test_a_long_run_that_yields_no_whole_text_is_never_decoded_whole(byte_level, monkeypatch, run):
    ids = {byte_level.token_bytes(token): token for token in [*range(300), 10**6]}
    token_ids, longest = (
        [ids[b"a"], *[ids[each] for each in run] * 2000, ids[b"\xa2"], ids[b"b"]],
        0,
    )

    class Counting:
        def __init__(self, prefix, **options):
            self._stream, self._held = DecodeStream(prefix, **options), 0

        def step(self, tokenizer, token_id):
            nonlocal longest
            longest = max(longest, self._held)
            text = self._stream.step(tokenizer, token_id)
            self._held = 0 if text else self._held + 1
            return text

    monkeypatch.setattr(detokenizer, "DecodeStream", Counting)
    assert "".join(deltas(byte_level, token_ids)) == byte_level.fast.decode(token_ids)
    assert longest <= 32


@given(st.lists(st.sampled_from([b"\x80", b"\xbc", b"\xe6", b"\xf0", b"\x9f"]), min_size=40))
def test_runs_of_broken_characters_give_the_text_of_their_bytes(byte_level, run):
    ids = {byte_level.token_bytes(token): token for token in range(300)}
    text = "".join(deltas(byte_level, [ids[each] for each in run]))
    assert text == b"".join(run).decode(errors="replace")
