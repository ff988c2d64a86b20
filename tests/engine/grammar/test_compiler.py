"""What the compiler leaves out, how its work grows, and who shares its cache."""

import json

import pytest
from tokenizers import Tokenizer

from tercet_engine import Client, InvalidRequestError
from tercet_engine.fair_limiter import on_behalf_of
from tercet_engine.grammar import compile_check, compiler, lark_grammar
from tercet_engine.grammar.vocabulary import GrammarVocabulary
from tests.engine.grammar.test_json_values import NULL, READ, spec_of


@pytest.fixture
def compile_spec(tiny):
    tokenizer = Tokenizer.from_file(str(tiny / "tokenizer.json"))
    vocabulary = GrammarVocabulary(tokenizer, tokenizer.get_vocab_size(), [0])
    return compiler.GrammarCompiler(vocabulary).compile


@pytest.fixture
def tried(monkeypatch):
    """The texts that llguidance is given. The subprocess's work is done in this process."""
    texts, compiles = [], compile_check._compiles

    async def run_script(task, text):
        texts.append(text)
        faults = (
            [compile_check._faults(*each) for each in json.loads(text)] if task == "find" else 0
        )
        return json.dumps(faults).encode()

    monkeypatch.setattr(compiler, "_run_script", run_script)
    monkeypatch.setattr(compile_check, "_compiles", lambda s: texts.append(str(s)) or compiles(s))
    return texts


def large(count):
    """A chain of definitions, each with three keywords that cannot be enforced."""
    defined = {
        f"d{index}": {
            "type": "object",
            "properties": {
                "word": {"type": "string", "pattern": f"^(?!{index})", "format": f"f{index}"},
                "set": {"type": "array", "uniqueItems": True},
                "next": {"$ref": f"#/$defs/d{(index + 1) % count}"},
            },
        }
        for index in range(count)
    }
    return {"properties": {name: {"$ref": f"#/$defs/{name}"} for name in defined}, "$defs": defined}


@pytest.mark.parametrize("name", ["answer", "qwen-xml"])
async def test_ten_times_the_schema_is_ten_times_the_work(compile_spec, tried, name):
    work = []
    for count in 12, 120:
        grammar = await compile_spec(spec_of(large(count), name))
        assert len(grammar.unenforced) == 3 * count + (count > 64)  # and the root's distinct keys
        work.append(sum(map(len, tried)))
        tried.clear()
    assert work[1] < 12 * work[0]


async def test_a_tool_whose_grammar_is_too_large_is_named(compile_spec, tried, monkeypatch):
    monkeypatch.setattr(lark_grammar, "MAX_CHARACTERS_WITH_SCHEMAS", 2000)
    grammar = await compile_spec(spec_of(large(20), "hermes"))
    assert grammar.unenforced == ("parameters in the tool f",)
    with pytest.raises(InvalidRequestError, match="over 2000 characters"):
        await compile_spec(spec_of(large(20)))


async def test_a_format_names_what_it_cannot_enforce(compile_spec, tried):
    schema = READ | {"anyOf": [{"required": ["end"]}, {"required": ["start"]}]}
    assert (await compile_spec(spec_of(schema, "hermes"))).unenforced == ()
    assert (await compile_spec(spec_of(schema, "glm"))).unenforced == ("anyOf in the tool f",)
    with pytest.raises(InvalidRequestError, match="anyOf in the tool f"):
        await compile_spec(spec_of(schema, "glm", strict=True))


async def test_a_strict_schema_may_have_an_option_that_nothing_fits(compile_spec, tried):
    option = {"type": "integer", "minimum": 2, "maximum": 1}
    schema = {"properties": {"a": {"anyOf": [option, NULL]}}}
    assert (await compile_spec(spec_of(schema, strict=True))).unenforced == ()


async def test_only_one_tenant_and_salt_shares_a_compiled_grammar(compile_spec, tried):
    counts = []
    for client in Client(), Client(user="a"), Client(tenant="a"), Client(cache_salt="a"):
        with on_behalf_of(client):
            await compile_spec(spec_of(READ))
        counts.append(len(tried))
    assert counts == [1, 1, 2, 3]
