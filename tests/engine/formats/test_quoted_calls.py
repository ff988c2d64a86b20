"""A call's tags in Markdown code are text, to the parser and to the grammar alike."""

import random
from dataclasses import replace

import pytest
from llguidance import LLMatcher

from tercet_engine import Text, Tools
from tercet_engine.formats.known_formats import CALL_FORMATS
from tercet_engine.formats.parser import ReplyFormat
from tercet_engine.grammar.lark_grammar import write_grammar
from tercet_engine.grammar.spec import GrammarSpec
from tercet_engine.grammar.vocabulary import GrammarVocabulary
from tests.chat_formats import WEATHER
from tests.engine.formats.test_parser import OSLO, TOOLS, read
from tests.support.scripted import EOS, write_model_for

QUOTES = [
    "```\n{}\n```",
    "Like this:\n\n```xml\n{}\n```\n\nSee?",
    "~~~\n{}\n~~~",
    "Twice:\r\n```\r\n{0}\r\n{0}\r\n```\r",
    "1. So:\n\n   ```json title=a\n   {}\n   ```",
    "> ```\n> {}\n> ```",
    "````md\n```\n{}\n```\n````",
    "~~~\n```\n{}\n~~~",
    "So: ```xml\n{}\n```",
    "Example: ```tool_call\n{}\n```",
    "Write `{}` for it.",
    "Write `x = {0}` or ``{0}``.",
]
NO_QUOTES = ["", "```\nls\n```", "```\nls\n```\n", "Run `ls`", "The ` key.", "it`s\n", "Yes~~~\n"]
NO_QUOTES += ["Code: ```c++\nint x;\n```\n", "Run: ```ls -l\n```\n", "```python\nprint(1)```\n"]
NO_QUOTES += ["```sh\nls\n``` Now I run it.\n"]


def formats_but(*names):
    chosen = {name: each for name, each in CALL_FORMATS.items() if name not in names}
    return pytest.mark.parametrize("written", chosen.values(), ids=chosen)


def oslo(written, city="Oslo"):
    return written.write([("weather", {"city": city})])


# A call of R1's has a fence of its own, so only a longer one or tildes can quote it.
# Harmony has a parser of its own.
@formats_but("deepseek-r1", "harmony")
def test_a_quoted_call_is_text_however_it_is_cut(written):
    for text in (quote.format(oslo(written)) for quote in [*QUOTES, "```\n{}"]):
        assert read([text], written) == read(text, written) == [Text(text)]


@formats_but("llama3", "pythonic")  # their calls cannot follow text
def test_a_call_after_code_is_a_call(written):
    call = oslo(written)
    for text in [*NO_QUOTES, f"~~~\n{call}\n~~~\n", f"````\n{call}\n````\n"]:
        expected = [Text(text.rstrip()), OSLO] if text else [OSLO]
        assert read([text + call], written) == read(text + call, written) == expected


def test_a_fence_in_an_argument_or_a_thought_quotes_no_later_call():
    written = CALL_FORMATS["qwen-xml"]
    text = f"<think>\n```\n</think>{oslo(written, '```')}\n{oslo(written)}"
    assert read(text, written)[2:] == [OSLO]


def test_a_fence_that_the_prompt_began_quotes_too():
    call = oslo(written := CALL_FORMATS["hermes"])
    parser = ReplyFormat(None, written, TOOLS, continued="So:\n```\n").parser()
    assert "".join(e.text for e in parser.feed(call) + parser.finish(cut_off=False)) == call


@pytest.mark.parametrize(
    ("name", "tokens"), [("hermes", True), ("hermes", False), ("glm", True), ("mistral", True)]
)
def test_the_grammar_admits_a_quote_and_holds_every_real_call_to_its_schema(tmp_path, name, tokens):
    written, tools = CALL_FORMATS[name], Tools([replace(WEATHER, strict=True)])
    tokenizer = write_model_for(tmp_path, written.markup if tokens else "")
    ends = [tokenizer.token_to_id(EOS)]
    vocabulary = GrammarVocabulary(tokenizer, tokenizer.get_vocab_size(), ends)
    reply = ReplyFormat(None, written, tools, constrained=True)
    spec = GrammarSpec(None, reply, vocabulary.special)
    start = LLMatcher(vocabulary.tokens, write_grammar(spec, spec.documents()).text, log_level=0)

    def admits(text):
        matcher = start.deep_copy()
        return matcher.consume_tokens(tokenizer.encode(text).ids) and matcher.is_accepting()

    good, bad = oslo(written), written.write([("weather", {"town": "Oslo"})])
    for text in (quote.format(bad) for quote in QUOTES):
        assert admits(text), text
    for text in [*NO_QUOTES, *(quote.format(bad) + "\n" for quote in QUOTES)]:
        assert admits(text + good), text
        assert not admits(text + bad), text
    chance, pieces = random.Random(0), ["```", "````", "~~~", "`", "\n", "\n", " ", "a", bad, bad]
    texts = ["".join(chance.choices(pieces, k=chance.randint(2, 9))) for _ in range(600)]
    admitted = [text for text in texts if bad in text and admits(text)]
    assert len(admitted) > 50
    for text in admitted:
        assert read([text], written, None, tools) == [Text(text)]
