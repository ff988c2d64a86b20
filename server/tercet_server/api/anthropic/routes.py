"""`POST /v1/messages` and `POST /v1/messages/count_tokens`."""

from quart import Blueprint, Response

from tercet_server.api.anthropic.renderer import MessagesRenderer
from tercet_server.api.anthropic.request import MessagesRequest, prompt_tokens
from tercet_server.api.common.parsing import parse_request
from tercet_server.api.common.rendering import json_response, respond
from tercet_server.api.common.state import request_scope

blueprint = Blueprint("anthropic", __name__)


@blueprint.post("/v1/messages")
async def messages() -> Response:
    """Anthropic's Messages."""
    request, parsed = await parse_request(MessagesRequest)
    scope = request_scope()
    scope.generate(parsed)
    return await respond(scope, MessagesRenderer(request, scope.stats), stream=request.stream)


@blueprint.post("/v1/messages/count_tokens")
async def count_tokens() -> Response:
    """Count the tokens of a Messages request."""
    _, parsed = await parse_request(MessagesRequest)
    scope = request_scope()
    async with scope.engine(parsed.common) as engine:
        if parsed.revise:
            parsed = await parsed.revise(scope, engine)
        tokens = await prompt_tokens(parsed, scope, engine)
    return json_response({"input_tokens": tokens})
