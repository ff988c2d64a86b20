"""One request's scope. It admits and charges the request, whatever its task.

It also owns the work on a model, and every way of ending that work early.
"""

import math
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from traceback import clear_frames
from typing import Literal, NamedTuple, Self

import trio

from tercet_engine import Chat, Engine, EngineError, Piece, Prompt, Sampling, Ticket, leaves
from tercet_server.http.body import Body, BodyLimits
from tercet_server.http.errors import ApiError, api_error, drop_traceback, invalid, unsupported
from tercet_server.models.manager import ModelManager, ServedName
from tercet_server.requests.body_budget import BodyBudget
from tercet_server.requests.images import ImageFetcher
from tercet_server.requests.stats import IgnoredFields, Outcome, RequestStats

MAX_COLLECTED_LOGPROBS = 250_000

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
    ignored: Collection[str] = ()
    """The names of the fields that have no effect."""


@dataclass(frozen=True, kw_only=True)
class Shared:
    """What the scopes of all requests have in common."""

    models: ModelManager
    images: ImageFetcher
    bodies: BodyBudget
    body_limits: BodyLimits
    timeout: float | None
    draining: trio.Event = field(default_factory=trio.Event)
    ignored_fields: IgnoredFields = field(default_factory=IgnoredFields)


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
    """Gives the input to use in its place, for an API whose prompt depends on counts of tokens."""


class RequestScope:
    """An HTTP request, or one reply on a WebSocket. `RequestTracker.open` makes it.

    After `generate`, it is an async iterator of pieces. By the time that it ends, or raises an
    `ApiError`, the request's KV blocks are free.
    """

    nursery: trio.Nursery
    """It is cancelled when the request ends, however it ends."""

    def __init__(self, stats: RequestStats, shared: Shared) -> None:
        self.stats = stats
        self.client = stats.caller.client()
        """Whom the work is for. Until it has found its model, this lacks what the body says."""
        self.body = Body(shared.body_limits, self.claim_bytes)
        self.working = False
        """Whether it is using a model."""
        self.work_ended = trio.Event()
        self.cancel_scope = trio.CancelScope()
        """Around the work alone, so that a request that is stopped can still be answered."""
        self._shared = shared
        self._size = 0
        self._timeout = shared.timeout or math.inf
        self._cause: Cause = "deadline"  # unless `stop` is called first

    def claim_bytes(self, size: int) -> None:
        """Count its body or message against the server's limit. Raises an `ApiError` if over."""
        self._size = size
        self._shared.bodies.claim(self, self.client, size)

    def accept(self, common: CommonFields, task: str = "chat") -> ServedName:
        """Find its model, check its key, and count its bytes as its user's. Raises `ApiError`."""
        caller = self.stats.caller
        served = self._shared.models.resolve(common.model, task=task, key=caller.key)
        self.stats.model = served.id
        caller.key.check()
        self.client = caller.client(common.user, common.priority, common.cache_salt)
        self.claim_bytes(self._size)
        self._shared.ignored_fields.note(common.ignored, self.stats.route)
        return served

    def stop(self, reason: Cause) -> None:
        """End the work where it stands. This is harmless before it begins, and after it ends."""
        if not self.cancel_scope.cancel_called:
            self._cause = reason
            self.cancel_scope.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, raised: BaseException | None, traceback: object) -> None:
        """Let go of all that is large, as reference cycles in Hypercorn outlast a request."""
        self._shared.bodies.release(self)
        self._shared.bodies.freed_bytes += self._size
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
                prompts = await self.prompts(parsed, engine)
                async with engine.generate_batch(prompts, parsed.sampling) as self.stats.stream:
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
        if self._shared.draining.is_set():
            self.stop("shutdown")
        self.working = True
        try:
            with self.cancel_scope:
                model, adapter = self.accept(common, task)
                async with model.use(self.client, partial(self.stop, "unloaded")) as engine:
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

    async def prompts(self, parsed: GenerationInput, engine: Engine) -> Sequence[Prompt]:
        """Revised if need be, and with their images decoded from data URLs or fetched."""
        if parsed.revise:
            parsed = await parsed.revise(self, engine)
        if not parsed.image_urls:
            return parsed.prompts
        [chat], urls = parsed.prompts, parsed.image_urls
        assert isinstance(chat, Chat)
        if engine.sees:
            images = await self._shared.images.read(urls, chat.optional_images)
            return [replace(chat, images=images)]
        if chat.optional_images < len(urls):
            raise unsupported("an image for this model", parsed.params.get("messages", "messages"))
        return [replace(chat, images=[b""] * len(urls))]  # each becomes a note

    def _admit(self, ticket: Ticket) -> None:
        """The engine calls this for every task, between tokenizing and computing."""
        key = self.stats.caller.key
        key.check()  # again, as a burst has all passed the first time
        key.charge(ticket.prompt_tokens)
        self.stats.ticket = ticket

    def _charge(self, piece: Piece) -> Piece:
        self.stats.caller.key.charge(len(piece.token_ids))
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
