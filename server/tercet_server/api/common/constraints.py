"""The request fields that hold a reply to a form: OpenAI's, and those of other servers."""

import json
from contextlib import suppress
from typing import Annotated, Any

from pydantic import Field

from tercet_engine import Constraint, JsonSchema, OneOf, Regex
from tercet_server.api.common.fields import AlsoAccepts, AnyCase, NullsAsAbsent, unwrapped
from tercet_server.http.errors import invalid, unsupported

_ANY_OBJECT = JsonSchema({"type": "object"})


def _parsed(value: Any) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) else value
    return value


Schema = Annotated[dict[str, Any], AlsoAccepts(_parsed)]
Texts = Annotated[list[str], Field(fail_fast=True)]


class _Format(NullsAsAbsent):
    type: Annotated[str, AnyCase] = "text"
    name: str | None = None
    strict: bool | None = None  # a schema is enforced either way
    given_schema: Schema | None = Field(default=None, alias="schema")

    def constraint(self, param: str) -> Constraint | None:
        if self.type not in ("text", "json_object", "json_schema"):
            raise unsupported(f"the format {self.type!r:.40}", param)
        if self.type == "text":
            return None
        if self.given_schema is not None:
            return JsonSchema(self.given_schema)
        if self.type == "json_schema":
            raise invalid(f"{param}: the type json_schema needs a schema", param)
        return _ANY_OBJECT


Format = Annotated[_Format, unwrapped("json_schema")]


class _StructuredOutputs(NullsAsAbsent):
    refused = dict.fromkeys(("grammar", "structural_tag"), ("a grammar of your own", ()))

    given_schema: Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Texts | None = None


class ConstraintFields(NullsAsAbsent):
    response_format: Format = _Format()
    structured_outputs: _StructuredOutputs = _StructuredOutputs()
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Texts | None = None
    json_schema: Schema | None = None
    regex: str | None = None

    def formats(self) -> dict[str, _Format]:
        return {"response_format": self.response_format}

    def constraint(self) -> tuple[str, Constraint | None]:
        """The one that was asked for, if any, and its field."""
        outputs = self.structured_outputs
        asked: dict[str, Constraint | None] = {
            p: f.constraint(p) for p, f in self.formats().items()
        }
        asked["structured_outputs.json_object"] = _ANY_OBJECT if outputs.json_object else None
        fields: list[tuple[str, Any, Any]] = [
            ("structured_outputs.json", JsonSchema, outputs.given_schema),
            ("structured_outputs.regex", Regex, outputs.regex),
            ("structured_outputs.choice", OneOf, outputs.choice),
            ("guided_json", JsonSchema, self.guided_json),
            ("guided_regex", Regex, self.guided_regex),
            ("guided_choice", OneOf, self.guided_choice),
            ("json_schema", JsonSchema, self.json_schema),
            ("regex", Regex, self.regex),
        ]
        asked |= {param: kind(value) for param, kind, value in fields if value not in (None, "")}
        given = [param for param, constraint in asked.items() if constraint]
        if len(given) > 1:
            raise invalid(f"{given[0]} and {given[1]} cannot be used together", given[1])
        param = next(iter(given), "response_format")
        if asked[param] == OneOf([]):
            raise invalid(f"{param}: Input should have at least 1 item", param)
        return param, asked[param]
