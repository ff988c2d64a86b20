"""What a caller can ask of a loaded model, and the scope that holds a request."""

from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from tercet_engine.fair_limiter import on_behalf_of
from tercet_engine.formats.chat import Chat, Prompt, SpecialTokens
from tercet_engine.inputs.processor import InputProcessor
from tercet_engine.inputs.text import TextInputs
from tercet_engine.runtime.admission import Admission, Ticket
from tercet_engine.runtime.bridge import Bridge
from tercet_engine.stream import Stream
from tercet_engine.tasks.document_windows import PairLimits
from tercet_engine.tasks.embedding import EmbeddingInputs, Embeddings
from tercet_engine.tasks.reranking import Ranking, Reranker, encode_pairs
from tercet_engine.types.client import ANONYMOUS, Client
from tercet_engine.types.errors import GenerationError, InvalidRequestError
from tercet_engine.types.plan import ChunkResult, Failure, Request
from tercet_engine.types.sampling import Sampling
from tercet_engine.types.statistics import Statistics

if TYPE_CHECKING:
    from tercet_engine.disk_cache.prefixes import DiskPrefixes
    from tercet_engine.loading.spec import MemoryProfile


class Engine:
    """A loaded model, from `open_engine`. Any number of tasks may use it at once."""

    def __init__(
        self,
        bridge: Bridge,
        inputs: TextInputs,
        profile: "MemoryProfile",
        max_waiting: int,
        adapters: Sequence[str],
        recovering: Callable[[], bool],
        prefixes: "DiskPrefixes | None" = None,
        reranker: Reranker | None = None,
    ) -> None:
        self.backend = profile.backend
        """The backend in use, such as `cpu-avx2` or `reference`."""
        self.dtype = profile.dtype
        """Of the weights that are not quantized, such as `bfloat16`."""
        self.weight_bytes = profile.weight_bytes
        """An estimate of the weights' memory. With several workers, it is for each."""
        self.kv_cache_bytes = profile.blocks * profile.block_bytes
        """The KV cache's memory once it is full. With several workers, it is for each."""
        self.max_running = profile.max_running
        """The most replies that are generated at once."""
        self.max_context = inputs.context
        """The most tokens that a prompt and its reply may have together."""
        self.generates = isinstance(inputs, InputProcessor)
        """Whether it is a language model, for `generate`."""
        self.embeds = isinstance(inputs, EmbeddingInputs)
        """Whether the model makes embeddings."""
        self.reranks = reranker is not None
        """Whether it can `rerank`: a reranker, or a language model of Qwen3-Reranker's kind."""
        self.sees = inputs.images is not None
        """Whether a `Chat` may have images."""
        self.chat_format = inputs.renderer.format.name if self.generates else None
        """The name of the format that its tool calls are read in."""
        self.adapters = tuple(adapters)
        """The names of its LoRA adapters."""
        self._bridge = bridge
        self._prefixes = prefixes
        self._lease = (prefixes or bridge).lease
        self._inputs = inputs
        self._reranker = reranker
        self._recovering = recovering
        self._admission = Admission(profile.max_running + max_waiting)

    def generate(
        self,
        prompt: Prompt,
        sampling: Sampling | None = None,
        *,
        adapter: str | None = None,
        client: Client = ANONYMOUS,
    ) -> AbstractAsyncContextManager[Stream]:
        """Generate until the block exits. By then its KV blocks are free, however it exited.

        The prompt is a text to continue, token ids, or a `Chat`. `adapter` is one of `adapters`.
        Requests for different clients share the engine fairly.

        Raises:
            InvalidRequestError: if the prompt or a setting does not fit the model.
            OverloadedError: if the queue is full.
            EngineStoppedError: if the engine has closed or failed.
        """
        return self.generate_batch([prompt], sampling, adapter=adapter, client=client)

    @asynccontextmanager
    async def generate_batch(
        self,
        prompts: Sequence[Prompt],
        sampling: Sampling | None = None,
        *,
        adapter: str | None = None,
        client: Client = ANONYMOUS,
    ) -> AsyncIterator[Stream]:
        """`generate` for several prompts, which are admitted or refused as one.

        Reply `j` to prompt `i` has the index `i * sampling.n + j`.
        """
        if not isinstance(inputs := self._inputs_for(adapter), InputProcessor):
            raise self._cannot("generate")
        index, sampling = self._adapter_index(adapter), sampling or Sampling()
        with self._admit(client, len(prompts) * sampling.n) as ticket:
            with ticket.preparing():
                processors = await inputs.process(prompts, sampling, index, client)
            requests = [each.request for each in processors if not each.has_ended]
            async with self._lease(requests) as lease:
                ticket.attach(lease)
                yield Stream(lease, processors)

    async def embed(
        self,
        inputs: Sequence[str | Sequence[int]],
        *,
        prompt_name: str | None = None,
        input_type: str | None = None,
        dimensions: int | None = None,
        normalize: bool | None = None,
        truncate: int | None = None,
        client: Client = ANONYMOUS,
        admit: Callable[[int], None] = lambda prompt_tokens: None,
    ) -> Embeddings:
        """A vector for each text, or list of token ids. If cancelled, it stops within a step.

        `prompt_name` chooses one of the model's saved prompts, in place of its default one. So does
        `input_type`, which also takes other APIs' names for a query and a document.

        `dimensions` truncates each vector, and `normalize` gives it a length of 1. An input that is
        too long is refused, unless `truncate` is given: then each is cut to that many tokens, or to
        `max_context`. `admit` gets the count of tokens before any is computed, and may raise.

        Raises:
            EngineError: as `generate` and its stream do.
        """
        if not isinstance(processor := self._inputs, EmbeddingInputs):
            raise self._cannot("make embeddings")
        processor.check_output(dimensions, normalize)
        tokenize = partial(processor.tokenize, inputs, truncate, prompt_name, input_type)
        with self._admit(client, 1) as ticket, ticket.preparing():
            requests = processor.as_requests(await processor.threads.run(tokenize, inputs), client)
            admit(tokens := sum(len(request.prompt) for request in requests))
            results = await self._run(processor.batches(requests))
        vectors = (results[request.id].embedding for request in requests)
        return Embeddings([processor.output(v, dimensions, normalize) for v in vectors], tokens)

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
        client: Client = ANONYMOUS,
        admit: Callable[[int], None] = lambda prompt_tokens: None,
    ) -> Ranking:
        """Score each document's relevance to the query. If cancelled, it stops within a step.

        The texts are first cut to their own limits. A document that then does not fit beside the
        query is scored in overlapping windows, up to `max_windows`, and the best one counts. With
        `truncate=True` or `max_tokens` the pair is cut instead, and with `truncate=False` refused.

        `instruction` says what counts as relevant, to a model whose prompt has a place for that.
        `admit` is as for `embed`.

        Raises:
            EngineError: as `generate` and its stream do.
        """
        if (reranker := self._reranker) is None:
            raise self._cannot("rerank")
        index, context = self._adapter_index(adapter), self.max_context - self.generates
        total = context if max_tokens is None else min(max_tokens, context)
        if truncate is None and max_tokens is not None:
            truncate = True
        limits = PairLimits(total, max_query_tokens, max_document_tokens, max_windows, truncate)
        encode = partial(encode_pairs, reranker.pairs, query, documents, instruction, limits)
        with self._admit(client, 1) as ticket, ticket.preparing():
            indices, pairs = zip(
                *await self._inputs.threads.run(encode, [query, *documents]), strict=True
            )
            admit(tokens := sum(len(pair.token_ids) for pair in pairs))
            logits = await reranker.logits(pairs, index, client, self._run)
        return Ranking.from_windows(zip(indices, logits, strict=True), tokens)

    async def tokenize(
        self,
        prompt: str | Chat,
        *,
        add_special_tokens: bool = True,
        special_tokens: SpecialTokens = "parse",
        adapter: str | None = None,
        client: Client = ANONYMOUS,
    ) -> list[int]:
        """The tokens that the model would get, even if they are too many for its context.

        The first two keywords are for a text. A chat has its own setting, and its template, which
        may be an `adapter`'s own, adds the tokens.
        """
        inputs = self._inputs_for(adapter)
        with on_behalf_of(client):
            if isinstance(prompt, Chat):
                return await inputs.tokenize_chat(prompt)
            return await inputs.tokenize_text(prompt, add_special_tokens, special_tokens)

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        """The text of these tokens, special ones included."""
        return await self._inputs.detokenize(token_ids)

    async def flush(self) -> None:
        """With `kv_disk_bytes`, wait up to ten seconds for ended requests' prompts to be saved.

        Leaving `open_engine` does this too.
        """
        if self._prefixes:
            await self._prefixes.flush()

    def tokenizer_info(self, adapter: str | None = None) -> dict[str, Any]:
        """The special tokens, under names such as `eos_token`; `chat_template`; `chat_format`."""
        inputs = self._inputs_for(adapter)
        return {
            **inputs.tokenizer.special_tokens,
            "chat_template": inputs.renderer.template.source or None,
            "chat_format": inputs.renderer.format.name if self.generates else None,
        }

    def token_bytes(self, token_id: int) -> bytes:
        """A token's UTF-8, which may be part of a character."""
        return self._inputs.tokenizer.token_bytes(token_id)

    def statistics(self) -> Statistics:
        """Queues, blocks and totals, as of the start of the current step."""
        return self._bridge.statistics

    @property
    def step_seconds(self) -> float:
        """How long the current step has run. It is 0 while the engine is idle."""
        return self._bridge.step_seconds

    @property
    def recovering(self) -> bool:
        """Whether its workers are being replaced. Requests wait meanwhile."""
        return self._recovering()

    async def _run(self, batches: Iterable[Sequence[Request]]) -> dict[int, ChunkResult]:
        """Requests that have one output each, by id."""
        results: dict[int, ChunkResult] = {}
        for batch in batches:
            async with self._bridge.lease(batch) as lease:
                while any(request.id not in results for request in batch):
                    for request_id, result, end, _ in await lease.receive():
                        if isinstance(end, Failure):
                            raise GenerationError(end.message)
                        results[request_id] = result
        return results

    def _admit(self, client: Client, replies: int) -> AbstractContextManager[Ticket]:
        self._bridge.check_running()
        return self._admission.admit(client, replies)

    def _adapter_index(self, adapter: str | None) -> int:
        if adapter is not None and adapter not in self.adapters:
            raise InvalidRequestError(f"this model has no adapter {adapter!r:.100}", "adapter")
        return -1 if adapter is None else self.adapters.index(adapter)

    def _inputs_for(self, adapter: str | None) -> TextInputs:
        self._adapter_index(adapter)  # it refuses an unknown name
        return self._inputs.for_adapter(adapter)

    def _cannot(self, task: str) -> InvalidRequestError:
        does = "generates" if self.generates else "makes embeddings" if self.embeds else "reranks"
        return InvalidRequestError(f"this model {does}, and cannot {task}", "model")
