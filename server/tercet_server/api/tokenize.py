"""`POST /tokenize`, `POST /detokenize` and `GET /tokenizer_info`, which evaluation tools use."""

from collections.abc import Callable, Sequence
from typing import Annotated

from pydantic import Field
from quart import request

from tercet_engine import Chat, SpecialTokens
from tercet_server.api.common.dialect import Route
from tercet_server.api.common.fields import AnyCase, validated
from tercet_server.api.common.generation import ModelRequest
from tercet_server.api.common.rendering import Json, encode
from tercet_server.api.openai.chat import ChatRequest
from tercet_server.http.errors import invalid
from tercet_server.requests.scope import CommonFields, GenerationInput, RequestScope

MAX_TOKENS = 2**20
_BYTES_PER_TOKEN = {False: 24, True: 40}  # in a list and in JSON, without its text and with it
_SLICE = 2**14


class TokenizeRequest(ModelRequest):
    prompt: str | None = None
    add_special_tokens: bool = True
    special_tokens: Annotated[SpecialTokens, AnyCase] = "parse"
    return_token_strs: bool = False


class DetokenizeRequest(ModelRequest):
    tokens: list[int] = Field(max_length=MAX_TOKENS, fail_fast=True)


def _read_tokenize(body: Json) -> tuple[TokenizeRequest, GenerationInput | None]:
    asked = validated(TokenizeRequest, body)
    if (asked.prompt is None) == (body.get("messages") is None):
        raise invalid("send either prompt or messages", "prompt")
    return asked, validated(ChatRequest, body).to_input() if asked.prompt is None else None


async def tokenize(
    asked: TokenizeRequest, parsed: GenerationInput | None, scope: RequestScope
) -> bytes:
    """The tokens of a prompt, or of a chat request."""
    common = asked.common
    if parsed:
        common = common._replace(ignored=[n for n in common.ignored if n in parsed.common.ignored])
    async with scope.engine(common) as engine:
        [prompt] = (await scope.resolve(parsed, engine)).prompts if parsed else [asked.prompt]
        assert isinstance(prompt, str | Chat)
        tokens = await engine.tokenize(
            prompt, add_special_tokens=asked.add_special_tokens, special_tokens=asked.special_tokens
        )
        if parsed and parsed.sampling.add_special_tokens:  # as its generation would
            tokens[:0] = await engine.tokenize("")
    # The answer may be many times the size of the question, and a slow reader keeps it in memory.
    scope.claim_bytes(len(scope.body) + len(tokens) * _BYTES_PER_TOKEN[asked.return_token_strs])

    def name(token: int) -> str:
        return engine.token_bytes(token).decode(errors="replace")

    def write() -> bytes:
        ids = _encode_list(tokens, int)
        names = _encode_list(tokens, name) if asked.return_token_strs else b"null"
        answer = b'{"count":%d,"max_model_len":%d,"tokens":%s,"token_strs":%s}'
        return answer % (len(tokens), engine.max_context, ids, names)

    return await scope.server.parser_threads.run_sync(write)


def _encode_list(tokens: Sequence[int], entry: Callable[[int], object]) -> bytes:
    """In slices, as the JSON encoder holds the GIL, and makes a string of every entry."""
    slices = (tokens[start : start + _SLICE] for start in range(0, len(tokens), _SLICE))
    return b"[%s]" % b",".join(encode([*map(entry, each)])[1:-1] for each in slices)


async def detokenize(asked: DetokenizeRequest, scope: RequestScope) -> Json:
    """The text of some tokens."""
    async with scope.engine(asked.common) as engine:
        text = await engine.detokenize(asked.tokens)
    return {"prompt": text}


async def tokenizer_info(scope: RequestScope) -> Json:
    """The special tokens and the chat template."""
    async with scope.engine(CommonFields(request.args.get("model"))) as engine:
        return engine.tokenizer_info()


ROUTES = [
    Route("POST", "/tokenize", tokenize, TokenizeRequest, _read_tokenize),
    Route("POST", "/detokenize", detokenize, DetokenizeRequest),
    Route("GET", "/tokenizer_info", tokenizer_info),
]
