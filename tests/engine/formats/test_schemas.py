import pytest

from tercet_engine import Tool
from tercet_engine.formats.schemas import normalize_schema


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"type": "STRING", "enum": None, "format": "", "description": None}, {"type": "string"}),
        (
            {"type": "dict", "properties": [], "required": {}},
            {"type": "object", "properties": {}, "required": []},
        ),
        (
            {"items": [], "anyOf": [], "minItems": "1", "maxItems": 2.0},
            {"items": {}, "minItems": 1, "maxItems": 2},
        ),
        ({"type": "int", "nullable": True}, {"type": ["integer", "null"]}),
        (
            {"minimum": 0, "exclusiveMinimum": True, "exclusiveMaximum": False},
            {"exclusiveMinimum": 0},
        ),
        ({"properties": {"a": {"required": True}}}, {"properties": {"a": {}}, "required": ["a"]}),
        (
            {"items": [{"type": "Bool"}], "additionalItems": False},
            {"prefixItems": [{"type": "boolean"}], "items": False},
        ),
    ],
)
def test_another_languages_schema_means_the_same(given, expected):
    assert normalize_schema(given) == expected
    assert Tool("f", "", {"properties": {"x": given}}).parameters == {"properties": {"x": expected}}


def test_names_and_values_that_look_like_keywords_are_left_alone():
    inner = {"const": None, "default": {"type": "STRING", "enum": []}}
    schema = {"properties": {"type": inner, "required": {"enum": [None, []]}}, "required": ["type"]}
    assert normalize_schema(schema) == schema
