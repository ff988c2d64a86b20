"""What a caller can ask of a loaded model, and the scope that holds a request."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, TypeVar

import trio

from tercet_engine.embedding.inputs import EmbeddingInputs, Embeddings
from tercet_engine.inputs.processor import Replies
from tercet_engine.inputs.prompts import ModelText, Prompt, check_ids, param_of
from tercet_engine.runtime.bridge import Bridge
from tercet_engine.stream import Stream
from tercet_engine.types.chat import Chat
from tercet_engine.types.errors import GenerationError, InvalidRequestError
from tercet_engine.types.plan import Failure
from tercet_engine.types.sampling import Sampling
from tercet_engine.types.statistics import Statistics

MAX_TOKENIZED_CHARACTERS = 2**21
_TEXT_THREADS = 8

T = TypeVar("T")


class Engine:
    """A loaded model, from `open_engine`. Any number of tasks may use it at once."""

    def __init__(
        self,
        bridge: Bridge,
        text: ModelText | EmbeddingInputs,
        backend: str,
        default_max_tokens: int,
        adapters: Sequence[str] = (),
        recovering: Callable[[], bool] = bool,
    ) -> None:
        self.backend = backend
        """The back end in use, such as `cpu-avx2` or `reference`."""
        self.max_context = text.context
        """The most tokens that a prompt and its reply may have together."""
        self.embeds = isinstance(text, EmbeddingInputs)
        """Whether the model makes embeddings. If not, it generates."""
        self.sees = isinstance(text, ModelText) and text.image_encoder is not None
        """Whether a `Chat` may have images."""
        self.adapters = tuple(adapters)
        """The names of its LoRA adapters."""
        self._bridge = bridge
        self._recovering = recovering
        self._text = text
        self._text_threads = trio.CapacityLimiter(_TEXT_THREADS)
        self._replies = None
        if isinstance(text, ModelText):
            self._replies = Replies(bridge, text, default_max_tokens, self._text_threads)

    def generate(
        self, prompt: Prompt, sampling: Sampling | None = None, *, adapter: str | None = None
    ) -> AbstractAsyncContextManager[Stream]:
        """Generate until the block exits. By then its KV blocks are free, however it exited.

        The prompt is a text to continue, token ids, or a `Chat`. `adapter` is one of `adapters`.

        Raises:
            InvalidRequestError: if the prompt or a setting does not fit the model.
            OverloadedError: if the queue is full.
            EngineStoppedError: if the engine has closed or failed.
        """
        return self.generate_batch([prompt], sampling, adapter=adapter)

    @asynccontextmanager
    async def generate_batch(
        self,
        prompts: Sequence[Prompt],
        sampling: Sampling | None = None,
        *,
        adapter: str | None = None,
    ) -> AsyncIterator[Stream]:
        """`generate` for several prompts, which are admitted or refused as one.

        Reply `j` to prompt `i` has the index `i * sampling.n + j`.
        """
        if self._replies is None:
            raise InvalidRequestError("this model makes embeddings, and cannot generate", "model")
        if adapter is not None and adapter not in self.adapters:
            raise InvalidRequestError(f"this model has no adapter {adapter!r:.100}", "adapter")
        index = -1 if adapter is None else self.adapters.index(adapter)
        self._bridge.check_capacity(1)  # before the costly work, and again when the lease is taken
        choices = await self._replies.prepare(prompts, sampling or Sampling(), index)
        requests = [choice.request for choice in choices]
        # It would be a waste to refuse a request whose images have just been computed.
        admitted = any(request.input_embeddings for request in requests)
        async with self._bridge.lease(requests, admitted=admitted) as lease:
            yield Stream(lease, choices)

    async def embed(
        self,
        inputs: Sequence[str | Sequence[int]],
        *,
        dimensions: int | None = None,
        truncate: int | None = None,
    ) -> Embeddings:
        """A vector for each text, or list of token ids. If cancelled, it stops within a step.

        `dimensions` keeps the start of each vector. An input that is too long is refused, unless
        `truncate` is given: then each is cut to that many tokens, or to `max_context`.

        Raises:
            EngineError: as `generate` and its stream do.
        """
        if not isinstance(text := self._text, EmbeddingInputs):
            raise InvalidRequestError("this model generates, and cannot make embeddings", "model")
        text.check_dimensions(dimensions)
        self._bridge.check_capacity(1)
        requests = await self._beside(lambda: text.requests(inputs, truncate))
        vectors: dict[int, Any] = {}
        for batch in text.batches(requests):
            expected = len(vectors) + len(batch)
            async with self._bridge.lease(batch, admitted=bool(vectors)) as lease:
                while len(vectors) < expected:
                    for output in await lease.receive():
                        if isinstance(output.end, Failure):
                            raise GenerationError(output.end.message)
                        vectors[output.request_id] = text.shortened(
                            output.result.embedding, dimensions
                        )
        tokens = sum(len(request.prompt) for request in requests)
        return Embeddings([vectors[request.id] for request in requests], tokens)

    async def tokenize(self, prompt: str | Chat, *, add_special_tokens: bool = True) -> list[int]:
        """The tokens that the model would get, even if they are too many for its context.

        A chat's template writes its own special tokens.
        """
        images = await self._replies.open_images(prompt, must_fit=False) if self._replies else ()

        def encode() -> list[int]:
            text = prompt
            if isinstance(text, Chat):
                renderer = self._text if isinstance(self._text, ModelText) else self._text.tokenizer
                text = renderer.render(text)
            if len(text) > MAX_TOKENIZED_CHARACTERS:
                limit = f"at most {MAX_TOKENIZED_CHARACTERS} characters are tokenized at once"
                raise InvalidRequestError(limit, param_of(prompt))
            if (
                isinstance(prompt, Chat)
                and isinstance(self._text, ModelText)
                and self._text.image_encoder
            ):
                return self._text.image_encoder.lay_out(text, images)[0]
            special = add_special_tokens and not isinstance(prompt, Chat)
            return self._text.tokenizer.encode(text, add_special_tokens=special)

        return await self._beside(encode)

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        """The text of these tokens, special ones included."""

        def decode() -> str:
            check_ids(token_ids, self._text.vocabulary, "tokens")
            return self._text.tokenizer.decode(token_ids)

        return await self._beside(decode)

    def tokenizer_info(self) -> dict[str, Any]:
        """The special tokens, under names such as `eos_token`, and the `chat_template`."""
        return self._text.tokenizer.template.describe()

    def token_bytes(self, token_id: int) -> bytes:
        """A token's UTF-8, which may be part of a character."""
        return self._text.tokenizer.token_bytes(token_id)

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

    async def _beside(self, work: Callable[[], T]) -> T:
        return await trio.to_thread.run_sync(
            work, limiter=self._text_threads, abandon_on_cancel=True
        )
