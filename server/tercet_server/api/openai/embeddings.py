"""`POST /v1/embeddings`."""

import base64
import struct
import sys
from collections.abc import Sequence
from itertools import starmap
from typing import Annotated, Literal

import trio
from pydantic import Field
from pydantic_core import to_json
from quart import Blueprint, Response

from tercet_server.api.common.fields import AnyCase, Integer, Prompts
from tercet_server.api.common.generation import ModelRequest
from tercet_server.api.common.parsing import parse_body
from tercet_server.api.common.rendering import encode_with_list, json_response
from tercet_server.api.common.state import request_scope
from tercet_server.http.errors import invalid

MAX_INPUTS = 2048

blueprint = Blueprint("embeddings", __name__)


class EmbeddingRequest(ModelRequest):
    input: Prompts
    encoding_format: Annotated[Literal["float", "base64"], AnyCase] = "float"
    dimensions: int | None = None
    truncate_prompt_tokens: Integer | None = Field(None, ge=-1)

    def encode_entry(self, index: int, vector: Sequence[float]) -> bytes:
        values: list[float] | str = list(vector)
        if self.encoding_format == "base64":
            values = base64.b64encode(struct.pack(f"<{len(vector)}f", *values)).decode()
        # Over floats, Python's own encoder would take a good part of the time that the model does.
        return to_json({"object": "embedding", "index": index, "embedding": values})


@blueprint.post("/v1/embeddings")
async def embeddings() -> Response:
    """OpenAI's embeddings."""
    scope, request = request_scope(), await parse_body(EmbeddingRequest)
    if not 0 < len(request.input) <= MAX_INPUTS or request.input == [[]]:
        raise invalid(f"input must hold from 1 to {MAX_INPUTS} texts", "input")
    keep = sys.maxsize if request.truncate_prompt_tokens == -1 else request.truncate_prompt_tokens
    params = {"truncate": "truncate_prompt_tokens"}
    async with scope.engine(request.common, params, task="embeddings") as engine:
        result = await engine.embed(
            request.input, dimensions=request.dimensions, truncate=keep, client=scope.client
        )
    scope.stats.count_prompt(result.prompt_tokens)
    usage = dict.fromkeys(["prompt_tokens", "total_tokens"], result.prompt_tokens)
    envelope = {"object": "list", "model": scope.stats.model, "usage": usage}
    data = starmap(request.encode_entry, enumerate(result.vectors))
    return json_response(await trio.to_thread.run_sync(encode_with_list, envelope, "data", data))
