"""What a caller can ask of a loaded model, and the one scope that admits and holds a request."""

import copy
import io
import os
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Self

import trio

from tercet_engine.fair_limiter import on_behalf_of
from tercet_engine.formats.chat import AnyPrompt, Chat, Message, as_prompt
from tercet_engine.runtime.admission import Admission, Ticket
from tercet_engine.runtime.core import Core
from tercet_engine.runtime.lease import Lease
from tercet_engine.stream import Stream
from tercet_engine.tasks.document_windows import PairLimits
from tercet_engine.tasks.embedding import EmbedCall, Embedding, Embeddings
from tercet_engine.tasks.generation import GenerateCall, Generation
from tercet_engine.tasks.reranking import Ranking, RerankCall, Reranking
from tercet_engine.tasks.task import Call, Result, Task
from tercet_engine.tasks.transcription import TranscribeCall, Transcription
from tercet_engine.types.client import ANONYMOUS, Client
from tercet_engine.types.errors import InvalidRequestError
from tercet_engine.types.info import ModelInfo
from tercet_engine.types.options import EngineOptions, SpecialTokens
from tercet_engine.types.sampling import Sampling
from tercet_engine.types.speech import Segment, Transcript
from tercet_engine.types.statistics import ReplicaStatus, Statistics

if TYPE_CHECKING:
    from tercet_engine.loading.spec import MemoryProfile


class Engine:
    """A loaded model, from `open_engine`. Any number of tasks may use it at once."""

    def __init__(
        self,
        core: Core,
        tasks: Sequence[Task[Any, Any]],
        profile: "MemoryProfile",
        options: EngineOptions,
        info: ModelInfo,
    ) -> None:
        self._tasks = {task.capability: task for task in tasks}
        self._inputs = inputs = tasks[0].inputs
        self.backend = profile.backend
        """The backend in use, such as `cpu-avx2` or `reference`."""
        self.dtype = profile.dtype
        """Of the weights that are not quantized, such as `bfloat16`."""
        self.weight_bytes = profile.weight_bytes
        """An estimate of the weights' memory. With several workers, it is for each."""
        self.kv_cache_bytes = profile.blocks * profile.block_bytes
        """The KV cache's memory once it is full. With several workers, it is for each."""
        self.max_running = profile.max_running
        """The most replies that are generated at once, by each replica."""
        self.max_context = inputs.context
        """The most tokens that a prompt and its reply may have together."""
        self.generates = Generation.capability in self._tasks
        """Whether it is a language model, for `generate`."""
        self.embeds = Embedding.capability in self._tasks
        """Whether the model makes embeddings."""
        self.reranks = Reranking.capability in self._tasks
        """Whether it can `rerank`: a reranker, or a language model of Qwen3-Reranker's kind."""
        self.sees = inputs.images is not None
        """Whether a `Chat` may have images."""
        main, *others = self._tasks
        self.capabilities = (main, *["images"] * self.sees, *others)
        """Of "chat", "images", "embeddings", "rerank" and "transcription", its main use first."""
        self.chat_format = inputs.renderer.format.name if self.generates else None
        """The name of the format that its tool calls are read in."""
        self.adapters = tuple(options.lora or ())
        """The names of its LoRA adapters."""
        self.info = replace(info, context=self.max_context, sees=self.sees)
        """What its checkpoint is."""
        self._core, self._max_waiting = core, options.max_waiting
        self._admission = Admission(self._limit_for(options.replicas or 1))
        self._client = ANONYMOUS
        self._adapter: str | None = None
        self._admit: Callable[[Ticket], None] = lambda ticket: None

    def bind(
        self, *, client: Client, adapter: str | None = None, admit: Callable[[Ticket], None]
    ) -> Self:
        """A view of this engine, whose calls have this client and adapter by default.

        `admit` gets the `Ticket` of each request, whatever its task, between tokenizing and
        computing. It may raise, to refuse the request.
        """
        view = copy.copy(self)
        view._client, view._adapter, view._admit = client, adapter, admit
        return view

    def generate(
        self,
        prompt: AnyPrompt,
        sampling: Sampling | None = None,
        *,
        adapter: str | None = None,
        client: Client | None = None,
    ) -> AbstractAsyncContextManager[Stream]:
        """Generate until the block exits. By then its KV blocks are free, however it exited.

        The prompt is a text to continue, token ids, a `Chat`, or a list of messages. `adapter` is
        one of `adapters`. Requests for different clients share the engine fairly.

        Raises:
            InvalidRequestError: if the prompt or a setting does not fit the model.
            OverloadedError: if the queue is full.
            EngineStoppedError: if the engine has closed or failed.
        """
        return self.generate_batch([prompt], sampling, adapter=adapter, client=client)

    def generate_batch(
        self,
        prompts: Sequence[AnyPrompt],
        sampling: Sampling | Sequence[Sampling] | None = None,
        *,
        adapter: str | None = None,
        client: Client | None = None,
    ) -> AbstractAsyncContextManager[Stream]:
        """`generate` for several prompts, which are admitted or refused as one.

        `sampling` is for all of them, or is a list with one for each. Replies are indexed in the
        prompts' order, `n` for each. An error about one prompt has that prompt's `index`.
        """
        call = GenerateCall.of(prompts, sampling)
        return self._run(Generation, call, adapter, client, sum(each.n for each in call.samplings))

    async def embed(
        self,
        inputs: Sequence[str | Sequence[int]],
        *,
        prompt_name: str | None = None,
        input_type: str | None = None,
        dimensions: int | None = None,
        normalize: bool | None = None,
        truncate: int | bool | None = None,
        client: Client | None = None,
    ) -> Embeddings:
        """A vector for each text, or list of token ids. If cancelled, it stops within a step.

        `prompt_name` chooses one of the model's saved prompts, in place of its default one. So does
        `input_type`, which also takes other APIs' names for a query and a document.

        `dimensions` truncates each vector, and `normalize` gives it a length of 1. An input that is
        too long is refused if `truncate` is false, and cut to `max_context` if it is true, or to
        that many tokens. It defaults to the engine's `truncate_inputs`.

        Raises:
            EngineError: as `generate` and its stream do.
        """
        call = EmbedCall(inputs, prompt_name, input_type, dimensions, normalize, truncate)
        async with self._run(Embedding, call, None, client) as embeddings:
            return embeddings

    async def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        instruction: str | None = None,
        max_tokens: int | None = None,
        max_query_tokens: int | None = None,
        max_document_tokens: int | None = None,
        max_windows: int | None = None,
        truncate: bool | None = None,
        adapter: str | None = None,
        client: Client | None = None,
    ) -> Ranking:
        """Score each document's relevance to the query. If cancelled, it stops within a step.

        The texts are first cut to their own limits. A document that then does not fit beside the
        query is scored in overlapping windows, up to `max_windows`, and the best one counts. With
        `truncate=True` or `max_tokens` the pair is cut instead, and with `truncate=False` refused.

        `instruction` says what counts as relevant, to a model whose prompt has a place for that.

        Raises:
            EngineError: as `generate` and its stream do.
        """
        total = self.max_context if max_tokens is None else max_tokens
        if truncate is None and max_tokens is not None:
            truncate = True
        limits = PairLimits(total, max_query_tokens, max_document_tokens, max_windows, truncate)
        call = RerankCall(query, documents, instruction, limits)
        async with self._run(Reranking, call, adapter, client) as ranking:  # type: ignore[type-abstract]
            return ranking

    async def transcribe(
        self,
        audio: bytes | str | os.PathLike[str] | BinaryIO,
        *,
        language: str | None = None,
        prompt: str = "",
        translate: bool = False,
        temperature: float = 0,
        on_segment: Callable[[Segment], object] = lambda segment: None,
        client: Client | None = None,
    ) -> Transcript:
        """The speech in an audio file: its contents, its path, or the open file, which must seek.

        `language` is a code such as `fr`, and is detected if it is left out. `prompt` shows the
        model a style, or how to spell names. With `translate`, the text is in English.
        `on_segment` gets each segment, in order, as soon as it is known.

        Raises:
            EngineError: as `generate` and its stream do.
        """
        with ExitStack() as stack:
            if isinstance(audio, str | os.PathLike):
                audio = stack.enter_context(await trio.to_thread.run_sync(Path(audio).open, "rb"))
            file = io.BytesIO(audio) if isinstance(audio, bytes | bytearray | memoryview) else audio
            call = TranscribeCall(file, language, prompt, translate, temperature, on_segment)
            async with self._run(Transcription, call, None, client) as transcript:  # type: ignore[type-abstract]
                return transcript

    async def tokenize(
        self,
        prompt: str | Chat | Sequence[Message],
        *,
        add_special_tokens: bool = True,
        special_tokens: SpecialTokens = "parse",
        adapter: str | None = None,
        client: Client | None = None,
    ) -> list[int]:
        """The tokens that the model would get, even if they are too many for its context.

        The first two keywords are for a text. A chat has its own setting, and its template, which
        may be an `adapter`'s own, adds the tokens.
        """
        inputs = self._inputs.for_adapter(self._adapter_index(adapter))
        with on_behalf_of(client or self._client):
            if isinstance(given := as_prompt(prompt), Chat):
                return await inputs.tokenize_chat(given)
            return await inputs.tokenize_text(given, add_special_tokens, special_tokens)

    async def detokenize(self, token_ids: Sequence[int], *, adapter: str | None = None) -> str:
        """The text of these tokens, special ones included. An `adapter` may have added some."""
        return await self._inputs.for_adapter(self._adapter_index(adapter)).detokenize(token_ids)

    async def flush(self) -> None:
        """With `kv_disk_bytes`, wait up to ten seconds for ended requests' prompts to be saved.

        Leaving `open_engine` does this too.
        """
        await self._core.flush()

    async def set_replicas(self, count: int) -> None:
        """For an engine that was opened with `replicas`. Those that leave hand their replies over.

        Raises:
            LoadError: if a new one cannot load. The others go on.
        """
        if not (isinstance(count, int) and count > 0):
            raise InvalidRequestError("replicas must be at least 1", "replicas")
        try:
            await self._core.leases.resize(count)
        finally:
            self._admission.limit = self._limit_for(len(self.replicas) or 1)

    @property
    def replicas(self) -> Sequence[ReplicaStatus]:
        """Each one's name, state and replies. It is empty without the option."""
        return self._core.leases.status()

    def tokenizer_info(self, adapter: str | None = None) -> dict[str, Any]:
        """The special tokens, under names such as `eos_token`; `chat_template`; `chat_format`."""
        inputs = self._inputs.for_adapter(self._adapter_index(adapter))
        return {
            **inputs.tokenizer.special_tokens,
            "chat_template": inputs.renderer.template.source or None,
            "chat_format": inputs.renderer.format.name if self.generates else None,
        }

    def token_bytes(self, token_id: int, *, adapter: str | None = None) -> bytes:
        """A token's UTF-8, which may be part of a character."""
        return self._inputs.for_adapter(self._adapter_index(adapter)).tokenizer.token_bytes(
            token_id
        )

    def statistics(self) -> Statistics:
        """Queues, blocks and totals, as of the start of the current step."""
        return self._core.leases.statistics()

    @property
    def step_seconds(self) -> float:
        """How long the current step has run. It is 0 while the engine is idle."""
        return self._core.leases.step_seconds

    @property
    def recovering(self) -> bool:
        """Whether its workers, or all its replicas, are being replaced. Requests wait meanwhile."""
        return self._core.is_recovering()

    @asynccontextmanager
    async def _run(
        self,
        kind: type[Task[Call, Result]],
        call: Call,
        adapter: str | None,
        client: Client | None,
        replies: int | None = None,
    ) -> AsyncIterator[Result]:
        """Every request's way, whatever its task: admit it, prepare it, charge it, and run it.

        Each of a stream's `replies` gives its room in the queue back when it ends. Any other
        request counts as one reply, until its block exits.
        """
        if (task := self._tasks.get(kind.capability)) is None:
            does = self._tasks[self.capabilities[0]].does
            raise InvalidRequestError(f"this model {does}, and cannot {kind.do}", "model")
        index, client = self._adapter_index(adapter), client or self._client
        self._core.leases.check_running()

        @asynccontextmanager
        async def open_lease(requests: Sequence[Any]) -> AsyncIterator[Lease]:
            async with task.open_lease(requests) as lease:
                ticket.attach(lease)
                if replies:
                    lease.on_reply_freed = ticket.end_reply
                yield lease

        with self._admission.admit(client, 1 if replies is None else replies) as ticket:
            with ticket.preparing():
                job = await task.prepare(call, index, client)
            ticket.prompt_tokens = job.prompt_tokens
            self._admit(ticket)
            async with job.run(open_lease) as result:
                yield result

    def _limit_for(self, replicas: int) -> int:
        return replicas * self.max_running + self._max_waiting

    def _adapter_index(self, adapter: str | None) -> int:
        adapter = self._adapter if adapter is None else adapter
        if adapter is not None and adapter not in self.adapters:
            raise InvalidRequestError(f"this model has no adapter {adapter!r:.100}", "adapter")
        return -1 if adapter is None else self.adapters.index(adapter)
