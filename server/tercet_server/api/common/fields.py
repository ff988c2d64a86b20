"""Validates requests, with field types that accept the variations that real clients send."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, ClassVar, NamedTuple, Self, TypeVar

from pydantic import (
    AliasChoices,
    AliasPath,
    BaseModel,
    BeforeValidator,
    Field,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    ModelWrapValidatorHandler,
    PlainValidator,
    ValidationError,
    model_validator,
)
from pydantic.json_schema import JsonSchemaValue

from tercet_engine import normalize_keyword
from tercet_server.http.errors import invalid, unsupported

MAX_NAME_LENGTH = 64

T = TypeVar("T")
Body = TypeVar("Body", bound=BaseModel)

Refusals = Mapping[str, tuple[str, Sequence[Any]]]
"""For each unsupported field: the feature that it asks for, and the values that are harmless."""


@dataclass(frozen=True)
class AlsoAccepts:
    """Lets a field take other JSON shapes than its type's, which `convert` turns into that type."""

    convert: Callable[[Any], Any]
    shapes: Callable[[JsonSchemaValue], list[JsonSchemaValue]] = lambda own: [{"type": "string"}]
    """The JSON schemas of those shapes, given the type's own."""

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> Any:
        return BeforeValidator(self.convert).__get_pydantic_core_schema__(source, handler)

    def __get_pydantic_json_schema__(self, core: Any, handler: GetJsonSchemaHandler) -> Any:
        own = handler(core)
        return {"anyOf": [own, *self.shapes(own)]}


def by_name(rows: Mapping[str, T]) -> dict[str, T]:
    """For a table in which one key may be several names, with spaces between."""
    return {name: row for names, row in rows.items() for name in names.split()}


def aliased(*names: str | AliasPath, default: Any = None) -> Any:
    """A field that may be sent under any of these names."""
    return Field(default, validation_alias=AliasChoices(*names))


def string_as(expand: Callable[[str], Any]) -> AlsoAccepts:
    """For an object or a list that a string may stand for."""
    return AlsoAccepts(lambda value: expand(value) if isinstance(value, str) else value)


def _as_list(value: Any) -> Any:
    return [item for item in value if item is not None] if isinstance(value, list) else [value]


def _without_nulls(value: Any) -> Any:
    if value == []:  # PHP and Lua cannot tell an empty list from an empty object
        return {}
    if not isinstance(value, dict):
        return value
    return {name: item for name, item in value.items() if item is not None}


def _whole_float_as_int(value: Any) -> Any:
    """JavaScript writes a large integer as 1e+21."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _is_prompt(value: Any) -> bool:
    are_ids = isinstance(value, list) and all(type(item) is int for item in value)
    return are_ids or isinstance(value, str)


def _as_prompts(value: Any) -> list[str | list[int]]:
    if _is_prompt(value):
        return [value]
    if isinstance(value, list) and all(map(_is_prompt, value)):
        return value
    raise ValueError("Input should be a string, a list of token ids, or a list of either")


OneOrMany = AlsoAccepts(_as_list, lambda own: [own["items"]])
DropNulls = BeforeValidator(_without_nulls)
AnyCase = BeforeValidator(normalize_keyword)
Many = Annotated[list[T], Field(fail_fast=True)]
"""It stops at its first bad item, as an error for each could take long to make."""
Integer = Annotated[int, BeforeValidator(_whole_float_as_int)]
Prompts = Annotated[
    list[str | list[int]],
    PlainValidator(_as_prompts, json_schema_input_type=str | list[int] | list[str | list[int]]),
]


class UnknownField(NamedTuple):
    within: str
    """The path to its object, such as `messages[0].`. It is empty at the top level."""
    name: str
    value: Any
    beside: Collection[str]
    """The known fields that its object was given."""

    @property
    def param(self) -> str:
        return self.within + self.name


class NullsAsAbsent(BaseModel):
    """The base of request models: null means absent. Unknown fields pass, unless `refused`."""

    refused: ClassVar[Refusals] = {}

    @model_validator(mode="wrap")
    @classmethod
    def _check(cls, value: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(value := _without_nulls(value), dict):
            return validate(value)
        for name, (feature, harmless) in cls.refused.items():
            if (asked := _without_nulls(value.get(name))) and asked not in harmless:
                raise unsupported(feature, name)
        model, known = validate(value), known_fields(cls)
        if not known.issuperset(value):
            # Not a private attribute, which would double the time to parse a long history.
            vars(model)["_unknown"] = [pair for pair in value.items() if pair[0] not in known]
        return model

    def unknown_fields(self, within: str = "") -> Iterator[UnknownField]:
        """Those that it was sent and does not read, at any depth."""
        for name, value in vars(self).get("_unknown", ()):
            yield UnknownField(within, name[:MAX_NAME_LENGTH], value, self.model_fields_set)
        for name, value in vars(self).items():
            if isinstance(value, NullsAsAbsent):
                yield from value.unknown_fields(f"{within}{name}.")
            elif isinstance(value, list) and value and isinstance(value[0], NullsAsAbsent):
                for index, item in enumerate(value):
                    yield from item.unknown_fields(f"{within}{name}[{index}].")


@cache
def known_fields(schema: type[NullsAsAbsent]) -> frozenset[str]:
    names = {*schema.refused}
    for name, field in schema.model_fields.items():
        given = field.validation_alias or name
        for alias in given.choices if isinstance(given, AliasChoices) else [given]:
            names.add(str(alias.path[0]) if isinstance(alias, AliasPath) else alias)
    return frozenset(names)


def unwrapped(*wrappers: str) -> AlsoAccepts:
    """For an object that one API nests under its type's name and another does not.

    A bare string `"x"` means `{"type": "x"}`.
    """

    def unwrap(value: Any) -> Any:
        if isinstance(value, str):
            return {"type": value}
        for wrapper in wrappers:
            if isinstance(value, dict) and isinstance(inner := value.get(wrapper), dict):
                return {"type": wrapper, **value, wrapper: None, **_without_nulls(inner)}
        return value

    def shapes(own: JsonSchemaValue) -> list[JsonSchemaValue]:
        nested = [{"type": "object", "properties": {w: own}, "required": [w]} for w in wrappers]
        return [*nested, {"type": "string"}]

    return AlsoAccepts(unwrap, shapes)


def validated(schema: type[Body], value: dict[str, Any], within: str = "") -> Body:
    """`within` is the field that the value comes from, if it is not the whole request."""
    try:
        return schema.model_validate(value)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        steps = (f"[{step}]" if isinstance(step, int) else f".{step:.60}" for step in first["loc"])
        param = (within + "".join(step for step in steps if step != ".[key]")).lstrip(".")
        # Pydantic would name one of our classes.
        is_object = first["type"] == "model_type"
        problem = "Input should be an object" if is_object else first["msg"]
        raise invalid(f"{param}: {problem.removeprefix('Value error, ')}", param) from None
