"""`WS /v1/responses`. Requests with one `stream_id` take turns, and the others run beside them."""

from collections import deque
from collections.abc import Iterable
from functools import partial

from quart import Blueprint

from tercet_server.api.common.parsing import parse_beside, validated
from tercet_server.api.common.rendering import Json
from tercet_server.api.common.websocket import ReplySocket, Turn, bad_id, is_id
from tercet_server.api.openai.responses.renderer import ResponsesRenderer
from tercet_server.api.openai.responses.request import ResponsesRequest
from tercet_server.api.openai.responses.routes import prepare
from tercet_server.http.errors import ApiError, api_error, unsupported
from tercet_server.requests.generation import GenerationInput

blueprint = Blueprint("responses_socket", __name__)

Lane = str | int | None


@blueprint.websocket("/v1/responses")
async def responses_socket() -> None:
    await _ResponsesSocket().serve()


class _ResponsesSocket(ReplySocket):
    def __init__(self) -> None:
        super().__init__()
        self._lanes: dict[Lane, deque[Turn]] = {}

    async def serve(self) -> None:
        try:
            await super().serve()
        finally:
            self._service.store.remove_owned(self)

    async def obey(self, message: Json, size: int) -> None:
        if (lane := message.get("stream_id")) is not None and not is_id(lane):
            raise bad_id("stream_id")
        match message.get("type"):
            case "response.create":
                await self.start(partial(self._reply, lane, message, size))
            case "response.cancel":
                named = message.get("response_id")
                for its_lane, [running, *_] in self._lanes.items():
                    if named == f"resp_{running.record.id}" if named else its_lane == lane:
                        running.cancel()
            case kind:
                raise unsupported(f"a message of the type {kind!r:.40}", "type")

    def refusal(self, error: ApiError, message: Json) -> Json:
        lane = message.get("stream_id")
        return _on(lane if is_id(lane) else None, _error(error))

    async def _reply(self, lane: Lane, message: Json, size: int, turn: Turn) -> None:
        turns = self._lanes.setdefault(lane, deque())
        turns.append(turn)
        if len(turns) > 1:
            await turns[-2].ended.wait()
        try:  # only now, as an error has no id, and is taken for that of the running response
            request = await parse_beside(size, partial(validated, ResponsesRequest, message))
            job, renderer = await prepare(request, size, turn.record, self)
            if not request.generate:  # it only sets up a conversation for the next to go on from
                turn.record.model = self._service.models.resolve(job.model).id
                turn.record.outcome = "completed"
        except Exception as error:
            turn.record.fail(refusal := api_error(error))
            last: Iterable[Json] = [_error(refusal)]
        else:
            failure = await self._relay(lane, job, renderer, turn) if request.generate else None
            last = renderer.ending() if failure is None else [_error(failure)]
        await self._send_all(lane, last)
        turns.popleft()
        if not turns:
            del self._lanes[lane]

    async def _relay(
        self, lane: Lane, job: GenerationInput, renderer: ResponsesRenderer, turn: Turn
    ) -> ApiError | None:
        """Send all but the last events, which wait until the KV blocks are free."""
        async with turn.generating(job) as generation:
            try:
                if await generation.wait_for_admission():  # its id is how a client cancels it
                    await self._send_all(lane, renderer.opening())
                async for piece in generation:
                    await self._send_all(lane, renderer.events(piece))
            except ApiError as error:
                return error
        return None

    async def _send_all(self, lane: Lane, events: Iterable[Json]) -> None:
        for event in events:
            await self.send(_on(lane, event))


def _error(error: ApiError) -> Json:
    return {"type": "error", "status": error.status, **error.body}


def _on(lane: Lane, event: Json) -> Json:
    return event if lane is None else {**event, "stream_id": lane}
