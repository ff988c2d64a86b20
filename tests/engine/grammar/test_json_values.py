"""Which texts a schema's grammar admits. These need no model: llguidance reads them as bytes."""

import json
import random
from itertools import permutations

import jsonschema
import pytest
from llguidance import LLMatcher, LLTokenizer

from tercet_engine import JsonSchema, Tool, Tools
from tercet_engine.formats.known_formats import CALL_FORMATS
from tercet_engine.formats.parser import ReplyFormat
from tercet_engine.grammar.compile_check import LIMITS
from tercet_engine.grammar.lark_grammar import write_grammar
from tercet_engine.grammar.rules import Rules
from tercet_engine.grammar.spec import GrammarSpec

BYTES = LLTokenizer("byte")
INTEGER, NULL = {"type": "integer"}, {"type": "null"}
PROPERTIES = {"end": INTEGER, "path": {"type": "string"}, "start": INTEGER}
READ = {"type": "object", "properties": PROPERTIES, "required": ["path"]}
VALUES = {"end": 9, "path": "a", "start": 1}
EACH_FORMAT = pytest.mark.parametrize(
    "name", ["answer", "hermes", "qwen-xml", "pythonic", "gemma4"]
)
EITHER = pytest.mark.parametrize("strict", [False, True], ids=["loose", "strict"])


def spec_of(schema, name="answer", strict=False):
    if name == "answer":
        reply = ReplyFormat(None, CALL_FORMATS["hermes"], Tools())
        return GrammarSpec(JsonSchema(schema, strict), reply, {})
    tools = Tools([Tool("f", "", schema, strict)], required=True)
    return GrammarSpec(None, ReplyFormat(None, CALL_FORMATS[name], tools), {})


def matcher_of(grammar):
    matcher = LLMatcher(BYTES, grammar, log_level=0, limits=LIMITS)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def compiled(spec):
    return matcher_of(write_grammar(spec, spec.documents()).text)


def admitter(schema, name="answer", strict=False):
    """A test of whether a value passes, as the format writes it. A key `a*` is written as `a`."""
    start = compiled(spec_of(schema, name, strict))

    def admits(value):
        text = json.dumps(value) if name == "answer" else CALL_FORMATS[name].write([("f", value)])
        matcher = start.deep_copy()
        return matcher.consume_tokens([*text.replace("*", "").encode()]) and matcher.is_accepting()

    return admits


def check_any_order(admits):
    for size in 1, 2, 3:
        for keys in permutations(VALUES, size):
            assert admits({key: VALUES[key] for key in keys}) == ("path" in keys), keys
    assert not admits({"start": 1, "path": "a", "start*": 2})
    assert not admits({"path": "a", "path*": "b"})
    assert not admits({"path": "a", "start": 1, "end": "x"})


@EACH_FORMAT
@EITHER
def test_optional_properties_come_in_any_order_and_once(name, strict):
    check_any_order(admitter(READ, name, strict))


REF, CLOSED = {"$ref": "#/$defs/read"}, {"additionalProperties": False}
PLACES = {  # a schema that holds READ, and how to put a value there
    "nested": (READ, lambda value: value),
    "$ref or null": ({"anyOf": [REF, NULL]}, lambda value: value),
    "items": ({"type": "array", "items": REF}, lambda value: [VALUES, value]),
    "tuple": ({"type": "array", "items": [INTEGER, REF]}, lambda value: [1, value]),
    "map": (
        {"type": "object", "additionalProperties": REF, "maxProperties": 2},
        lambda v: {"k": v},
    ),
    "pattern": ({"type": "object", "patternProperties": {"^x": REF}}, lambda value: {"xa": value}),
    "beside a pattern": (READ | {"patternProperties": {"^x": NULL}}, lambda value: value),
    "allOf": ({"allOf": [{"properties": {"end": INTEGER}}, REF]}, lambda value: value),
    "oneOf": ({"oneOf": [REF, {"type": "array"}]}, lambda value: value),
    "an impossible option": (
        {"anyOf": [REF, REF | {"properties": {"path": INTEGER}}]},
        lambda value: value,
    ),
    "anchor": ({"$ref": "#here"}, lambda value: value),
    "recursive": ({"anyOf": [{"$ref": "#"}, REF]}, lambda value: {"in": {"in": value}}),
}


@pytest.mark.parametrize("name", ["answer", "qwen-xml", "pythonic"])
@pytest.mark.parametrize("place", PLACES)
def test_so_they_do_wherever_their_object_is(name, place):
    inner, put = PLACES[place]
    schema = {"type": "object", "properties": {"before": NULL, "in": inner}, "required": ["in"]}
    schema |= {"additionalProperties": False, "$defs": {"read": READ | {"$anchor": "here"}}}
    admits = admitter(schema, name)
    check_any_order(lambda value: admits({"in": put(value), "before": None}))


@EACH_FORMAT
def test_required_properties_keep_their_order_and_unlisted_ones_follow_them(name):
    schema = READ | {"required": ["start", "path"], "additionalProperties": True}
    admits = admitter(schema, name)
    assert admits({"path": "a", "end": 2, "start": 1, "pat": 3})
    assert admits({"path": "a", "start": 1, "ending": 3, "end": 2})
    assert not admits({"start": 1, "path": "a"})
    assert not admits({"path": "a", "start_1": 1, "start": 1})


@pytest.mark.parametrize("name", ["answer", "pythonic", "gemma4"])
def test_a_keyword_beside_a_reference_does_not_hide_the_one_behind_it(name):
    schema = {"properties": {"in": REF | {"required": ["end"]}}, "$defs": {"read": READ}}
    assert not admitter(schema, name, strict=True)({"in": {"end": 1}})


@EITHER
def test_an_object_with_more_properties_than_llguidance_has_bits(strict):
    keys = [f"k{index}" for index in range(200)]
    admits = admitter({"properties": dict.fromkeys(keys, NULL), "required": ["k9"]}, strict=strict)
    swapped = [keys[index ^ 1] for index in range(200)]
    assert admits(dict.fromkeys(swapped if strict else reversed(keys)))
    assert not admits(dict.fromkeys(["k199", "k3"]))
    assert not admits(dict.fromkeys(["k9", "k3", "k3*"]))
    if strict:
        assert not admits(dict.fromkeys(["k9", "k199", "k150", "k199*"]))


@EITHER
@EACH_FORMAT
@pytest.mark.parametrize("count", [64, 65])
def test_the_client_is_told_if_a_key_may_be_repeated(name, strict, count):
    properties = {f"k{index}": NULL for index in range(count)}
    spec = spec_of({"type": "object", "properties": properties}, name, strict)
    write_grammar(spec, documents := spec.documents())
    [document] = documents.values()
    told = [each.removesuffix(" in the tool f") for each in document.unenforced]
    assert told == ["distinct keys"] * (count > 64 and not strict)


def test_indentation_rules_out_no_option():
    start = compiled(spec_of({"anyOf": [READ, {"const": {"a": 1}}]}))
    for value in VALUES, {"a": 1}:
        assert start.deep_copy().consume_tokens([*json.dumps(value, indent=2).encode()])


def random_schema(chance, depth, optional):
    def inner():
        return random_schema(chance, depth - 1, optional)

    leaves = [{"type": "integer", "minimum": 0, "maximum": 20}, {"enum": ["a", 1, None]}, {}]
    leaves += [{"type": ["string", "null"], "maxLength": 2}, {"$ref": "#/$defs/list"}]
    match chance.choice(["leaf", "object", "object", "array", "anyOf"]) if depth else "leaf":
        case "object":
            keys = chance.sample(["a", "ab", 'é"'], chance.randint(0, 3))
            return {
                "type": "object",
                "properties": {key: inner() for key in keys},
                "required": [key for key in keys if not optional or chance.random() < 0.4],
                "additionalProperties": chance.choice([False, False, inner()]),
            }
        case "array":
            least, listed = chance.randint(0, 2), [inner() for _ in range(chance.randint(1, 2))]
            some = {"minItems": least, "maxItems": least + 1, "prefixItems": listed}
            kept = chance.sample(sorted(some), chance.randint(0, 3))
            return {"type": "array", "items": inner()} | {key: some[key] for key in kept}
        case "anyOf":
            return {"anyOf": [inner(), inner()]}
    return chance.choice(leaves)


def random_walk(chance, matcher):
    """Each step's bitmask and the byte taken, up to the grammar's end."""
    while not matcher.is_accepting():
        bits = int.from_bytes(mask := matcher.compute_bitmask(), "little")
        allowed = [byte for byte in range(256) if bits >> byte & 1]
        weights = [200 if b in b'"}]' else 50 if b in b",ab1{[ \n" else b < 128 for b in allowed]
        [byte] = chance.choices(allowed, [weight + 0.01 for weight in weights])
        assert matcher.consume_token(byte)
        yield mask, byte


@pytest.mark.parametrize("optional", [False, True])
def test_every_text_validates_and_with_no_optional_property_the_masks_are_llguidances(optional):
    chance = random.Random(1)
    for _ in range(40):
        schema = random_schema(chance, 3, optional)
        schema["$defs"] = {"list": {"type": "array", "items": {"$ref": "#/$defs/list"}}}
        rules = Rules({}, 2**20)
        theirs = matcher_of(rules.grammar(rules.json(schema, whitespace=True)))
        steps = [*random_walk(chance, compiled(spec_of(schema)))]
        jsonschema.Draft202012Validator(schema).validate(json.loads(bytes(b for _, b in steps)))
        for mask, byte in [] if optional else steps:
            assert mask == theirs.compute_bitmask(), schema
            theirs.consume_token(byte)


@EITHER
@pytest.mark.parametrize("draft", ["04", "07"])
def test_an_old_draft_does_not_switch_off_a_keyword(draft, strict):
    schema = {"$schema": f"http://json-schema.org/draft-{draft}/schema#", "items": [{"const": 1}]}
    admits = admitter(schema, strict=strict)
    assert (admits([1]), admits([2])) == (True, False)
    documents = spec_of(schema | {"dependentRequired": {"a": ["b"]}}).documents()
    assert [*documents[""].unenforced] == ["dependentRequired"]


def tagged(tag):
    return {"type": "object", "properties": {"tag": {"const": tag}}, "required": ["tag"]}


def only(key):
    return {"type": "object", "required": [key], "properties": {key: {}}} | CLOSED


@pytest.mark.parametrize(
    ("schema", "unenforced"),
    [
        ({"oneOf": [{"$ref": "#/$defs/a"}, tagged("b"), NULL], "$defs": {"a": tagged("a")}}, []),
        ({"oneOf": [only("a"), only("b"), only("c")]}, []),
        ({"oneOf": [{"const": 1}, {"const": 2}, {"type": "string"}]}, []),
        ({"oneOf": [{"const": 1}, {"const": 1.0}]}, ["oneOf"]),
        ({"oneOf": [INTEGER, {"type": "number"}]}, ["oneOf"]),
        ({"oneOf": [tagged("a"), tagged("b"), READ]}, ["oneOf"]),
        ({"uniqueItems": False, "propertyNames": {"type": "string"}, "title": "a"}, []),
        ({"$defs": {"unused": {"not": {}}}}, []),
        ({"items": {"$ref": "#/a/b"}, "a": {"b": {"not": {}}}}, ["not at a.b"]),
        ({"items": {"$ref": "https://example.com/a"}}, ["$ref at items"]),
        ({"properties": {"not": {"minItems": -1}}}, ["minItems at properties.not"]),
    ],
)
def test_a_keyword_is_named_only_if_a_reply_could_violate_it(schema, unenforced):
    assert [*spec_of(schema).documents()[""].unenforced] == unenforced
