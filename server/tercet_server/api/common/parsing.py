"""Parses a request's JSON within limits, and validates it against a pydantic model."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from tercet_engine import replace_surrogates
from tercet_server.api.common.generation import GenerationRequest
from tercet_server.api.common.state import server_state
from tercet_server.http.errors import invalid
from tercet_server.requests.scope import GenerationInput

MAX_DEPTH = 64
MAX_CONTAINERS = 500_000
MAX_COMMAS = 2**22
_SMALL_BYTES = 16 * 1024

T = TypeVar("T")
Body = TypeVar("Body", bound=BaseModel)
Generating = TypeVar("Generating", bound=GenerationRequest)


async def run_parser(size: int, parse: Callable[[], T]) -> T:
    """Run `parse` in a worker thread, unless its data is so small that this would be slower."""
    if size <= _SMALL_BYTES:
        return parse()
    return await server_state().parser_threads.run_sync(parse)


def load_object(data: bytes | bytearray | str) -> dict[str, Any]:
    """Bytes may be in any of JSON's encodings: UTF-8, UTF-16 or UTF-32."""
    data = data.encode(errors="surrogatepass") if isinstance(data, str) else data
    # The JSON parser holds the GIL, for a time that follows the number of values.
    if data.count(b"[") + data.count(b"{") > MAX_CONTAINERS:
        raise invalid(f"the request has more than {MAX_CONTAINERS} opening brackets")
    if data.count(b",") > MAX_COMMAS:
        raise invalid(f"the request has more than {MAX_COMMAS} commas")
    try:
        # A shell lets raw tabs and line breaks into strings, and their meaning is plain.
        value = json.loads(data, strict=False)
    except RecursionError:
        raise _too_deep() from None
    except UnicodeError:
        raise invalid("the request is not UTF-8 or UTF-16; send its JSON as UTF-8") from None
    except ValueError as error:
        raise invalid(f"the request is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise invalid("the request must be a JSON object")
    cleaned: dict[str, Any] = _clean(value, 1)
    return cleaned


def parse_generation(
    schema: type[Generating], value: dict[str, Any]
) -> tuple[Generating, GenerationInput]:
    body = validated(schema, value)
    return body, body.to_input()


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


def _clean(value: Any, depth: int) -> Any:
    """Check the nesting depth, and replace lone surrogates."""
    if isinstance(value, str):
        return replace_surrogates(value)
    if not isinstance(value, dict | list):
        return value
    if depth > MAX_DEPTH:
        raise _too_deep()
    if isinstance(value, list):
        return [_clean(item, depth + 1) for item in value]
    return {_clean(key, depth): _clean(item, depth + 1) for key, item in value.items()}


def _too_deep() -> Exception:
    return invalid(f"the request is nested more than {MAX_DEPTH} levels deep")
