import json
from dataclasses import replace

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from tercet_engine import Chat, InvalidRequestError, Regex, Tool, Tools
from tercet_engine.grammar.vocabulary import GrammarVocabulary
from tercet_engine.inputs.briefs import brief
from tercet_engine.inputs.prompts import ModelText
from tercet_engine.inputs.tokenizer import Tokenizer
from tercet_engine.models.checkpoint import Checkpoint
from tercet_engine.outputs.detokenizer import StopMatcher
from tercet_engine.types.sampling import Sampling


@pytest.fixture(scope="module")
def piece_folder(tmp_path_factory):
    """A tokenizer of Llama 2's kind: it strips a first space, falls back to bytes, adds a BOS."""
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    names += ["\u2581", "a", "b", "\u2581a", "\u2581b"]
    model = tokenizers.models.BPE(
        {name: index for index, name in enumerate(names)},
        [("\u2581", "a"), ("\u2581", "b")],
        byte_fallback=True,
    )
    tokenizer, decoders = tokenizers.Tokenizer(model), tokenizers.decoders
    tokenizer.add_special_tokens(names[:3])
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 1)]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("\u2581", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    folder = tmp_path_factory.mktemp("pieces")
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "chat_template": "{{ bos_token }}{% for m in messages %}{{ m.content }}</s>{% endfor %}",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def pieces(piece_folder):
    return Tokenizer(piece_folder)


@pytest.fixture(scope="module")
def byte_level(smol):
    return Tokenizer(Checkpoint(smol).folder)


def deltas(tokenizer, token_ids, continues=False):
    detokenizer = tokenizer.detokenizer(continues=continues)
    return [*map(detokenizer.add, token_ids), detokenizer.flush()]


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


def test_a_completion_keeps_its_leading_space_and_a_chat_reply_does_not(pieces):
    token_ids = pieces.encode("b a", add_special_tokens=False)
    assert "".join(deltas(pieces, token_ids, continues=True)) == " b a"
    assert "".join(deltas(pieces, token_ids)) == "b a"


def test_only_a_constraint_gives_a_chat_reply_its_leading_space(pieces):
    text = ModelText(pieces, 264, 9000, frozenset([2]), Sampling())
    text = replace(text, grammar_vocabulary=GrammarVocabulary(pieces, 264, [2]))
    chat = Chat([{"role": "user", "content": "a"}], tools=Tools([Tool("f", strict=True)]))
    assert not brief(text, chat, [], Sampling()).continues
    assert brief(text, chat, [], Sampling(constraint=Regex(" a"))).continues


def test_a_prompt_has_one_bos_whoever_writes_it(pieces, piece_folder):
    text = ModelText(pieces, 264, 100, frozenset(), Sampling())
    messages = [{"role": "user", "content": "a b"}]
    theirs = AutoTokenizer.from_pretrained(piece_folder).apply_chat_template(messages)["input_ids"]
    assert list(brief(text, Chat(messages), [], Sampling()).token_ids) == theirs
    assert theirs.count(1) == text.encode("a b").count(1) == 1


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


TURN = "[{{ m.role }}: {{ m.content }}]"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (TURN, "[system: A][user: hi][system: B]"),
        (
            "{% if m.role != 'system' or loop.first %}" + TURN + "{% endif %}",
            "[system: A\n\nB][user: hi]",
        ),
        ("{% if m.role != 'system' %}" + TURN + "{% endif %}", "[user: A\n\nB\n\nhi]"),
        (
            "{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}" + TURN,
            "[user: A\n\nB\n\nhi]",
        ),
    ],
)
def test_system_text_reaches_the_model_whatever_the_template(tiny, body, expected):
    tokenizer = Tokenizer(tiny, "{% for m in messages %}" + body + "{% endfor %}")
    turns = [("system", "A"), ("user", "hi"), ("system", "B")]
    assert tokenizer.render(Chat([{"role": r, "content": c} for r, c in turns])) == expected


def test_template_variables_are_passed_but_cannot_replace_the_template(tiny):
    tokenizer, messages = Tokenizer(tiny, "{{ mood }}"), [{"role": "user", "content": "hi"}]
    assert tokenizer.render(Chat(messages, {"mood": "calm"})) == "calm"
    with pytest.raises(InvalidRequestError, match="may not set chat_template"):
        tokenizer.render(Chat(messages, {"chat_template": "{{ 1 }}"}))
