"""`GET /`, the files that it loads, `GET /ui/status`, `POST /ui/markdown` and `POST /ui/text`."""

from dataclasses import asdict
from functools import partial
from importlib import resources

import chardet
from pydantic import BaseModel, Field
from quart import Blueprint, Response, current_app, request
from werkzeug.exceptions import NotFound

from tercet_server.api.common.dialect import request_scope
from tercet_server.api.common.fields import validated
from tercet_server.api.common.rendering import Json, json_response
from tercet_server.api.dialects import TERCET
from tercet_server.http.errors import invalid
from tercet_server.models.served import ServedModel
from tercet_server.telemetry.metrics import Metrics
from tercet_server.ui.markdown_process import MarkdownProcess

MAX_MARKDOWN_CHARACTERS = 200_000
MAX_ATTACHMENT_BYTES = 2**21
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "cp932", "cp949", "gb18030", "big5"),
)
# A few letters cannot tell these from Windows-1252, so each is only for a browser in its language.
_CODE_PAGES = {
    "cp1250": "cs hr hu pl ro sk sl",
    "cp1251": "be bg mk ru sr uk",
    "cp1253": "el",
    "cp1254": "tr",
    "cp1255": "he",
    "cp1256": "ar fa",
    "cp1257": "et lt lv",
}

blueprint = Blueprint("ui", __name__)
blueprint.record_once(lambda setup: setup.app.extensions.update(markdown=MarkdownProcess()))

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_FILES = {
    file.name: file.read_bytes()
    for file in resources.files(__package__).joinpath("static").iterdir()
}
_POLICY = [
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' data:",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # No string can be parsed as HTML, except through the one policy in markdown.js.
    "require-trusted-types-for 'script'",
    "trusted-types markdown",
]
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


class MarkdownRequest(BaseModel):
    text: str = Field(max_length=MAX_MARKDOWN_CHARACTERS)


@blueprint.get("/")
async def page() -> Response:
    """The chat page."""
    keyed = request_scope().server.keys.is_required
    html = _FILES["index.html"].replace(b"<body>", b"<body data-keyed>" if keyed else b"<body>")
    return _file(html, "html")


@blueprint.get("/ui/static/<name>")
async def static(name: str) -> Response:
    if name not in _FILES:
        raise NotFound
    return _file(_FILES[name], name.rpartition(".")[2])


@blueprint.get("/ui/status")
async def status() -> Response:
    scope = request_scope()
    server = scope.server
    names: dict[ServedModel, list[str]] = {}
    for served in server.models.served(scope.key):
        names.setdefault(served.model, []).append(served.id)
    models = [_summary(model, its, server.metrics) for model, its in names.items()]
    return json_response(
        {
            "models": models,
            "admin": server.keys.has_admin,
            "admin_only": scope.key is server.keys.admin,
            "draining": server.draining.is_set(),
        }
    )


@blueprint.post("/ui/markdown")
async def markdown() -> Response:
    asked = await TERCET.parse_body(request_scope(), partial(validated, MarkdownRequest))
    return json_response(await current_app.extensions["markdown"].render(asked.text))


@blueprint.post("/ui/text")
async def text() -> Response:
    """An attachment's text, from its bytes."""
    scope = request_scope()
    if len(data := bytes(scope.body.data)) > MAX_ATTACHMENT_BYTES:
        raise invalid("is over the limit of 2 MB for a text file")
    spoken = {language[:2] for language in request.accept_languages.values()}
    pages = [page for page, its in _CODE_PAGES.items() if spoken & {*its.split()}]
    detect = partial(chardet.detect, max_bytes=2**22, include_encodings=[*_ENCODINGS, *pages])
    found = await scope.server.parser_threads.run_sync(detect, data)
    # It names none for a text with many control characters, such as a log's colours.
    decoded = data.decode(found["encoding"] or "utf-8", "replace")
    if "\0" in decoded or decoded.startswith("%PDF-"):
        raise invalid("is neither a text file nor an image")
    return json_response({"text": decoded})


@blueprint.after_app_serving
async def _end_markdown_process() -> None:
    await current_app.extensions["markdown"].aclose()


def _file(content: bytes, extension: str) -> Response:
    return Response(content, headers=_HEADERS, content_type=f"{_TYPES[extension]}; charset=utf-8")


def _summary(model: ServedModel, names: list[str], metrics: Metrics) -> Json:
    return {
        "names": names,
        "state": model.state,
        "error": model.failure,
        "capabilities": model.capabilities,
        "statistics": asdict(model.engine.statistics()) if model.engine else None,
        "first_token": metrics.totals(metrics.first_token, names),
        "token_gap": metrics.totals(metrics.token_gap, names),
    }
