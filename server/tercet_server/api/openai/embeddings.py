"""`POST /v1/embeddings`."""

import base64
import struct
from collections.abc import Sequence
from itertools import starmap
from typing import Annotated, Literal

import trio
from pydantic_core import to_json

from tercet_server.api.common.fields import AnyCase, Prompts, Refusals, aliased, by_name
from tercet_server.api.common.rendering import encode_with_list
from tercet_server.api.common.truncation import TruncatingRequest, check_inputs
from tercet_server.requests.scope import RequestScope

_PARAMS = {"truncate": "truncate_prompt_tokens"}
_REFUSED: Refusals = {
    "output_dtype embed_dtype embedding_type embedding_types encoding_type precision": (
        "a type of vector other than those of encoding_format",
        ("float", "float32", ["float"]),
    ),
    "instruction instruct prompt": (
        "a prompt that is neither in input nor chosen by prompt_name",
        (),
    ),
    "max_tokens max_length truncate_input_tokens": (
        "a limit other than truncate_prompt_tokens",
        (),
    ),
    "late_chunking return_multivector return_sparse return_colbert_vecs": (
        "anything but one dense vector for each input by itself",
        (),
    ),
    "pooling": ("a pooling other than the model's", ()),
    "endianness": ("big-endian base64", ("little", "native")),
    "modality": ("an input that is not text", ("text",)),
}


class EmbeddingRequest(TruncatingRequest):
    refused = {**TruncatingRequest.refused, **by_name(_REFUSED)}

    input: Prompts
    prompt_name: str | None = None
    input_type: str | None = aliased("input_type", "task", "task_type", "text_type")
    encoding_format: Annotated[Literal["float", "base64"], AnyCase] = "float"
    dimensions: int | None = aliased(
        "dimensions", "output_dimension", "output_dimensionality", "dimension", "truncate_dim"
    )
    normalize: bool | None = aliased(
        "normalize", "normalized", "normalize_embeddings", "use_activation"
    )
    embd_normalize: Literal[2] | None = None
    """llama.cpp's, in which 2 is the Euclidean norm."""
    add_special_tokens: Literal[True] = True

    def encode_entry(self, index: int, vector: Sequence[float]) -> bytes:
        values: list[float] | str = list(vector)
        if self.encoding_format == "base64":
            values = base64.b64encode(struct.pack(f"<{len(vector)}f", *values)).decode()
        # Over floats, Python's own encoder would take a good part of the time that the model does.
        return to_json({"object": "embedding", "index": index, "embedding": values})


async def embeddings(request: EmbeddingRequest, scope: RequestScope) -> bytes:
    """OpenAI's embeddings."""
    check_inputs(request.input)
    async with scope.engine(request.common, _PARAMS, task="embeddings") as engine:
        result = await engine.embed(
            request.input,
            prompt_name=request.prompt_name or None,
            input_type=request.input_type or None,
            dimensions=request.dimensions,
            normalize=True if request.embd_normalize else request.normalize,
            truncate=request.cut,
        )
    usage = dict.fromkeys(["prompt_tokens", "total_tokens"], result.prompt_tokens)
    envelope = {"object": "list", "model": scope.stats.model, "usage": usage}
    data = starmap(request.encode_entry, enumerate(result.vectors))
    return await trio.to_thread.run_sync(encode_with_list, envelope, "data", data)
