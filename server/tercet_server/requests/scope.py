"""One request's scope, and the server's state, which all scopes share.

A scope admits and charges its request, whatever the task. It also owns the work on a model, and
every way of ending that work early.
"""

import math
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from traceback import clear_frames
from typing import Literal, NamedTuple, Self, TypeVar

import structlog
import trio

from tercet_engine import (
    Chat,
    Engine,
    EngineError,
    FairLimiter,
    Piece,
    Prompt,
    Sampling,
    Ticket,
    leaves,
)
from tercet_server.http.access import Caller, KeyRing
from tercet_server.http.body import Body, BodyBudget
from tercet_server.http.errors import ApiError, api_error, drop_traceback, invalid, unsupported
from tercet_server.http.upload import Upload
from tercet_server.models.manager import ModelManager, ServedName
from tercet_server.requests.images import ImageFetcher
from tercet_server.requests.stats import Outcome, RecordSpan, RequestStats
from tercet_server.requests.store import ResponseStore
from tercet_server.telemetry.metrics import Metrics

logger = structlog.get_logger(__name__)

T = TypeVar("T")

MAX_COLLECTED_LOGPROBS = 250_000
_MAX_IGNORED_FIELDS = 256
_INLINE_PARSE_BYTES = 16 * 1024
_FLUSH_SECONDS = 2  # for the last events to reach the clients that are still reading

Cause = Literal["deadline", "cancelled", "operator", "unloaded", "shutdown", "too_many_logprobs"]
_OUTCOMES: dict[Cause, Outcome] = {
    "deadline": "deadline",
    "cancelled": "cancelled",
    "operator": "cancelled",
    "unloaded": "failed",
    "shutdown": "failed",
    "too_many_logprobs": "completed",
}


class CommonFields(NamedTuple):
    """What any request to a model may say, whatever it asks for."""

    model: str | None = None
    deadline_seconds: float | None = None
    user: str = ""
    priority: int = 0
    cache_salt: str = ""
    ignored: Sequence[str] = ()
    """The names of the fields that have no effect."""
    keep_alive: float | None = None
    """In place of `idle_timeout`, for a model on demand, until it is unloaded."""


@dataclass(frozen=True, kw_only=True)
class GenerationInput:
    """What every API parses a request to generate into."""

    common: CommonFields
    prompts: Sequence[Prompt]
    sampling: Sampling
    params: Mapping[str, str] = field(default_factory=dict)
    """This API's names for the engine's arguments, for error messages."""
    image_urls: Sequence[str] = field(default=(), repr=False)
    """The images of its one chat, still to be fetched."""
    revise: "Callable[[RequestScope, Engine], Awaitable[GenerationInput]] | None" = None
    """Gives the input to use in its place, for an API in which that depends on the model."""


class RequestScope(AbstractContextManager["RequestScope"]):
    """An HTTP request, or one reply on a WebSocket. `ServerState.open_request` makes it.

    After `generate`, it is an async iterator of pieces. By the time that it ends, or raises an
    `ApiError`, the request's KV blocks are free.
    """

    nursery: trio.Nursery
    """It is cancelled when the request ends, however it ends."""

    def __init__(self, stats: RequestStats, server: "ServerState") -> None:
        self.stats, self.server, self.key = stats, server, stats.caller.key
        self.client = stats.caller.client()
        """Whom the work is for. Until it has found its model, this lacks what the body says."""
        self.body = Body(server.max_body_bytes, server.stall_timeout, self.claim_bytes)
        self.working = False
        """Whether it is using a model."""
        self.work_ended = trio.Event()
        self.cancel_scope = trio.CancelScope()
        """Around the work alone, so that a request that is stopped can still be answered."""
        self._size = 0
        self._timeout = server.request_timeout or math.inf
        self._cause: Cause = "deadline"  # unless `stop` is called first

    def claim_bytes(self, size: int) -> None:
        """Count its body or message against the server's limit. Raises an `ApiError` if over."""
        self._size = size
        self.server.bodies.claim(self, self.client, size)

    def expect_upload(self) -> None:
        """Before its body is read: keep that on disk, under the limits for uploads."""
        server = self.server
        claim = partial(server.uploads.claim, self, self.client)
        self.body = Upload(server.max_upload_bytes, server.stall_timeout, claim)

    def accept(self, common: CommonFields, task: str = "chat") -> ServedName:
        """Find its model, check its key, and count its bytes as its user's. Raises `ApiError`."""
        self.stats.requested_model = common.model
        served = self.server.models.resolve(common.model, task=task, key=self.key)
        self.stats.model = served.id
        self.key.check()
        self.client = self.stats.caller.client(common.user, common.priority, common.cache_salt)
        self.claim_bytes(self._size)
        for name in common.ignored:
            if name not in (seen := self.server.ignored_fields) and len(seen) < _MAX_IGNORED_FIELDS:
                seen.add(name)
                logger.warning("ignoring a request field", field=name, route=self.stats.route)
        return served

    def stop(self, reason: Cause) -> None:
        """End the work where it stands. This is harmless before it begins, and after it ends."""
        if not self.cancel_scope.cancel_called:
            self._cause = reason
            self.cancel_scope.cancel()

    def __exit__(self, kind: object, raised: BaseException | None, traceback: object) -> None:
        """Let go of all that is large, as reference cycles in Hypercorn outlast a request."""
        self.server.bodies.release(self)
        self.server.uploads.release(self)
        self.server.bodies.freed_bytes += self._size
        self.body.close()
        if self.stats.error:
            drop_traceback(self.stats.error)
        for error in leaves(raised) if raised else ():
            if isinstance(error, trio.Cancelled):
                clear_frames(error.__traceback__)  # contextlib still refers to them
                drop_traceback(error)

    def generate(self, parsed: GenerationInput) -> None:
        """Start generating. A refusal is raised by the first read."""
        self._params, self._echo = parsed.params, parsed.sampling.echo
        self.reply_count = self._unfinished = len(parsed.prompts) * parsed.sampling.n
        self._admitted_or_ended, self._read_to_end = trio.Event(), trio.Event()
        self._error: ApiError | None = None
        self._last_pieces: deque[Piece] = deque()
        self.nursery.start_soon(self._hold_stream, parsed)

    async def _hold_stream(self, parsed: GenerationInput) -> None:
        # The reader cannot hold the engine's block itself: it may be stuck in a send when the
        # deadline comes, and a response body is an async generator, which may never be closed.
        try:
            async with self.engine(parsed.common, parsed.params) as engine:
                parsed = await self.resolve(parsed, engine)
                async with engine.generate_batch(parsed.prompts, parsed.sampling) as stream:
                    self.stats.stream = stream
                    self._admitted_or_ended.set()
                    await self._read_to_end.wait()
        except Exception as error:
            if not self.cancel_scope.cancelled_caught:  # the reader decides how a stop ends
                self._fail(error)
        self._admitted_or_ended.set()

    async def wait_for_admission(self) -> bool:
        """False if the request was refused, or stopped, before the engine took it."""
        await self._admitted_or_ended.wait()
        return self.stats.stream is not None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Piece:
        if not self._admitted_or_ended.is_set():
            await self._admitted_or_ended.wait()
        stream = self.stats.stream
        if stream and not (self._read_to_end.is_set() or self.cancel_scope.cancel_called):
            try:
                piece = await anext(stream)
                self._unfinished -= piece.finish_reason is not None
                if not self._unfinished:
                    self._read_to_end.set()
                return self._charge(piece)
            except Exception as error:
                if not self.cancel_scope.cancel_called:  # a stop closes the stream under its reader
                    self._fail(error)
        await self.work_ended.wait()
        if self._unfinished and not self._error:
            self._unfinished = 0
            try:
                await self._finish_early()
            except Exception as error:
                self._fail(error)
        if self._last_pieces:
            return self._last_pieces.popleft()
        raise self._error or StopAsyncIteration

    async def collect(self) -> list[Piece]:
        """Each reply as one piece, in order."""
        replies: list[list[Piece]] = [[] for _ in range(self.reply_count)]
        logprobs = 0
        async for piece in self:
            replies[piece.index].append(piece)
            # Nothing else in a reply is large enough to threaten the server's memory.
            logprobs += sum(1 + len(token.likeliest) for token in piece.logprobs)
            if logprobs > MAX_COLLECTED_LOGPROBS:
                self.stop("too_many_logprobs")
        if self._cause == "too_many_logprobs" and self._echo:
            # Fail rather than truncate: an evaluation would trust the partial logprobs.
            limit = f"at most {MAX_COLLECTED_LOGPROBS} logprobs are sent at once, alternatives too"
            raise invalid(f"{limit}: send fewer prompts, or stream them", "logprobs")
        return [Piece.joined(pieces) for pieces in replies]

    @asynccontextmanager
    async def engine(
        self, common: CommonFields, params: Mapping[str, str] | None = None, *, task: str = "chat"
    ) -> AsyncIterator[Engine]:
        """The one way to an engine. All that it does is admitted and charged as this request's.

        If the request is stopped, or passes its deadline, the block raises `ApiError`.
        """
        self._timeout = min(self._timeout, common.deadline_seconds or math.inf)
        self.cancel_scope.deadline = self.stats.arrived + self._timeout
        if self.server.draining.is_set():
            self.stop("shutdown")
        self.working = True
        try:
            with self.cancel_scope:
                model, adapter = self.accept(common, task)
                on_close = partial(self.stop, "unloaded")
                async with model.use(self.client, on_close, common.keep_alive) as engine:
                    self.stats.load_seconds = trio.current_time() - self.stats.arrived
                    yield engine.bind(client=self.client, adapter=adapter, admit=self._admit)
        except EngineError as error:
            raise api_error(error, params) from None
        finally:
            # Keep the stop's outcome, even if the client hangs up while the blocks are being freed.
            if self.cancel_scope.cancel_called and not self.stats.error:
                self.stats.outcome = _OUTCOMES[self._cause]
            self.working = False
            self.work_ended.set()
        if self.cancel_scope.cancelled_caught:
            raise self._stopped_before("the answer")
        if not self.stats.error:
            self.stats.outcome = "completed"

    async def resolve(self, parsed: GenerationInput, engine: Engine) -> GenerationInput:
        """Revised if need be, and with its images decoded from data URLs or fetched."""
        if parsed.revise:
            parsed = await parsed.revise(self, engine)
        if not parsed.image_urls:
            return parsed
        [chat], urls = parsed.prompts, parsed.image_urls
        assert isinstance(chat, Chat)
        if engine.sees:
            images = await self.server.images.read(urls, chat.optional_images)
            return replace(parsed, prompts=[replace(chat, images=images)])
        if chat.optional_images < len(urls):
            raise unsupported("an image for this model", parsed.params.get("messages", "messages"))
        notes = replace(chat, images=[b""] * len(urls))  # each image becomes a note
        return replace(parsed, prompts=[notes])

    async def count_tokens(self, parsed: GenerationInput, engine: Engine) -> int:
        """Those of its one chat."""
        [chat] = (await self.resolve(parsed, engine)).prompts
        assert isinstance(chat, Chat)
        return len(await engine.tokenize(chat))

    def _admit(self, ticket: Ticket) -> None:
        """The engine calls this for every task, between tokenizing and computing."""
        self.key.check()  # again, as a burst has all passed the first time
        self.key.charge(ticket.prompt_tokens)
        self.stats.ticket = ticket

    def _charge(self, piece: Piece) -> Piece:
        self.key.charge(len(piece.token_ids))
        self.stats.observe(piece)
        return piece

    def _fail(self, error: Exception) -> None:
        self._error = api_error(error, self._params)
        self.stats.fail(self._error)
        self._read_to_end.set()

    async def _finish_early(self) -> None:
        """After a stop, the client gets the text so far, or else an error."""
        reason, pieces = self._cause, []
        if reason in ("shutdown", "unloaded"):
            raise self._stopped_before("the end")
        if stream := self.stats.stream:
            stream.cut("cancelled" if reason == "operator" else reason)
            with trio.CancelScope(shield=True):  # it does not wait, and no piece may be lost
                pieces = [piece async for piece in stream]
        if reason in ("deadline", "operator") and not self.stats.usage.completion_tokens:
            raise self._stopped_before("the first token")
        self._last_pieces.extend(map(self._charge, pieces))

    def _stopped_before(self, what: str) -> ApiError:
        match self._cause:
            case "shutdown":
                return ApiError(503, "shutting_down", "the server is shutting down")
            case "unloaded":
                return ApiError(503, "model_unloaded", f"{self.stats.model} has been unloaded")
            case "operator":
                return ApiError(499, "cancelled", f"an operator cancelled this before {what}")
        message = f"the deadline of {self._timeout:g} s passed before {what}"
        return ApiError(504, "deadline_exceeded", message)


class LiveScopes(set[RequestScope]):
    """A set that can be waited on."""

    def __init__(self) -> None:
        self._waiters = trio.lowlevel.ParkingLot()

    @contextmanager
    def holding(self, scope: RequestScope) -> Iterator[None]:
        self.add(scope)
        try:
            yield
        finally:
            self.remove(scope)
            if not self:
                self._waiters.unpark_all()

    async def wait_until_empty(self) -> None:
        while self:
            await self._waiters.park()


@dataclass(frozen=True, kw_only=True)
class ServerState:
    """What all requests share. It knows the live ones, so that a shutdown can wait for them."""

    models: ModelManager
    keys: KeyRing
    metrics: Metrics
    record_span: RecordSpan | None
    store: ResponseStore
    images: ImageFetcher
    bodies: BodyBudget
    max_body_bytes: int
    uploads: BodyBudget
    max_upload_bytes: int
    stall_timeout: float
    request_timeout: float | None
    # Parsing holds the GIL, so more threads would only starve the event loop.
    parser_threads: FairLimiter = field(default_factory=lambda: FairLimiter(2))
    draining: trio.Event = field(default_factory=trio.Event)
    ignored_fields: set[str] = field(default_factory=set)
    """The request fields that have no effect here. Each is logged the first time that it comes."""
    _live: LiveScopes = field(default_factory=LiveScopes)

    @asynccontextmanager
    async def open_request(self, route: str, caller: Caller) -> AsyncIterator[RequestScope]:
        """When the block exits, the request's work has been cancelled, has ended, and is logged."""
        stats = RequestStats(self.metrics, route, caller, self.record_span)
        with self._live.holding(scope := RequestScope(stats, self)), stats, scope:
            async with trio.open_nursery() as scope.nursery:
                yield scope
                scope.nursery.cancel_scope.cancel()

    async def run_parser(self, size: int, parse: Callable[[], T]) -> T:
        """Run `parse` in a worker thread, unless its data is so small that this would be slower."""
        return parse() if size <= _INLINE_PARSE_BYTES else await self.parser_threads.run_sync(parse)

    def working(self) -> list[RequestScope]:
        """The requests that are using a model, oldest first."""
        return sorted((s for s in self._live if s.working), key=lambda scope: scope.stats.arrived)

    @property
    def is_idle(self) -> bool:
        return not any(scope.working or len(scope.body) for scope in self._live)

    async def drain(self, seconds: float) -> None:
        """Refuse new work, let the replies run for this long, and end the rest with an error."""
        self.draining.set()
        with trio.move_on_after(seconds):
            await self._live.wait_until_empty()
        for scope in self._live:
            scope.stop("shutdown")
        for scope in self.working():
            await scope.work_ended.wait()
        with trio.move_on_after(_FLUSH_SECONDS):
            await self._live.wait_until_empty()
