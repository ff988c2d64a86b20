"""What to tell a client whose request matches no route."""

import re

from werkzeug.exceptions import HTTPException, MethodNotAllowed

from tercet_server.api.dialects import all_routes
from tercet_server.http.errors import ApiError

_INSTEAD = {
    r"\w+ /v1/(messages/)?batches": "run the batch's file with `tercet batch`",
    r"\w+ /v1/(files|uploads)": "put a file's text or an image in the request; "
    "for a batch, use `tercet batch`",
    r"\w+ /v1/(conversations|threads|assistants)": "use /v1/responses with previous_response_id",
    r"\w+ /v1/responses/compact": "have the model write a summary, and send that as a message",
    r"\w+ /v1/responses/[^/]+/cancel": "close the connection, which cancels its reply",
    r"\w+ /v1/chat/completions/(?!ws$).+": "chats are not stored; /v1/responses stores its own",
    r"\w+ /v1/complete": "use /v1/messages",
    r"\w+ /v1/vector_stores": "keep the vectors from /v1/embeddings in a store of your own",
    r"\w+ /v1/fine_tuning": "train an adapter with PEFT, and serve it with --lora",
    r"\w+ /v1/moderations": "serve a guard model, and ask it at /v1/chat/completions",
    r"\w+ /v1/(images|videos|audio/speech)": "the models here generate only text",
    r"\w+ /v1/realtime": "for text over a WebSocket, use /v1/responses or /v1/chat/ws",
    r"DELETE /v1/models/.+": "unload it at /admin/models, or delete its files with `tercet rm`",
    r"\w+ /api/(create|blobs)": "give a model its defaults in the file of `tercet serve --config`",
    r"\w+ /api/copy": "give a model more names with --aliases",
    r"\w+ /api/push": "upload to Hugging Face with `hf upload`",
    r"\w+ /(completion|infill)": "use /v1/completions",
    r"\w+ /(chat/completions|completions|embeddings|models|responses)": (
        "use /v1{path}: the base URL ends with /v1"
    ),
    r"\w+ /v1/(v1|api)": "leave /v1 out of the base URL",
}


class WrongMethodError(ApiError):
    def __init__(self, allowed: str) -> None:
        super().__init__(405, "method_not_allowed", f"this route takes {allowed}")
        self._allowed = allowed

    @property
    def headers(self) -> dict[str, str]:
        return {"allow": self._allowed}


def missing_route(method: str, path: str, error: HTTPException) -> ApiError:
    """`error` is the router's."""
    for pattern, instead in _INSTEAD.items():
        if re.match(f"{pattern}(/|$)", f"{method} {path}"):
            return ApiError(
                404, "not_found", f"this route is not supported; {instead.format(path=path[:100])}"
            )
    if isinstance(error, MethodNotAllowed):
        return WrongMethodError(", ".join(sorted(error.valid_methods or ())))
    paths = sorted({"/", *(route.path for route in all_routes() if "<" not in route.path)})
    problem = f"this route is not supported; the routes are {', '.join(paths)}"
    return ApiError(404, "not_found", problem)
