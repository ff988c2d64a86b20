"""The APIs that the server speaks. A new one is registered in `DIALECTS`."""

import trio

from tercet_server.api import admin, rerank, status, tokenize
from tercet_server.api.anthropic.routes import ANTHROPIC
from tercet_server.api.common.dialect import Dialect, Route
from tercet_server.api.openai.responses.routes import RESPONSES
from tercet_server.api.openai.routes import OPENAI
from tercet_server.api.openapi import describe


def all_routes() -> list[Route]:
    return [route for dialect in DIALECTS for route in dialect.routes]


async def _openapi() -> bytes:
    """This description."""
    return await trio.to_thread.run_sync(describe, all_routes())


TERCET = Dialect(
    paths=("/",),
    routes=[
        *(route for module in (rerank, tokenize, status, admin) for route in module.ROUTES),
        Route("GET", "/openapi.json", _openapi),
    ],
)
"""The server's own routes, and every path that no other dialect claims."""

DIALECTS = [ANTHROPIC, RESPONSES, OPENAI, TERCET]
"""A request goes to the first that claims it."""
