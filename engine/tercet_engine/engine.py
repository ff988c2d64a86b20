"""The engine's two scopes: one that holds a model, and one that holds a request."""

import itertools
import os
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Literal

import trio

from tercet_engine.bridge import Bridge
from tercet_engine.chat import Chat
from tercet_engine.choice import Choice
from tercet_engine.errors import InvalidRequestError
from tercet_engine.plan import Request
from tercet_engine.prompts import ModelText, Prompt
from tercet_engine.sampling import Sampling, keyed_bits
from tercet_engine.scheduler import Statistics
from tercet_engine.stream import Stream

if TYPE_CHECKING:
    from tercet_engine.loading import LoadedModel

_TEXT_THREADS = 8
_BITS = {None: None, "int8": 8, "int4": 4}


class Engine:
    """A loaded model, from `open_engine`. Any number of tasks may generate at once."""

    def __init__(self, bridge: Bridge, text: ModelText, backend: str, default_max_tokens: int):
        self.backend = backend
        """The back end in use, such as `cpu-avx2` or `reference`."""
        self.max_context = text.context
        """The most tokens that a prompt and its reply may have together."""
        self._bridge = bridge
        self._text = text
        self._default_max_tokens = default_max_tokens
        self._text_threads = trio.CapacityLimiter(_TEXT_THREADS)
        self._request_ids = itertools.count()

    def generate(
        self, prompt: Prompt, sampling: Sampling | None = None
    ) -> AbstractAsyncContextManager[Stream]:
        """Generate until the block exits. By then its KV blocks are free, however it exited.

        The prompt is a text to continue, token ids, or a `Chat`.

        Raises:
            InvalidRequestError: if the prompt or a setting does not fit the model.
            OverloadedError: if the queue is full.
            EngineStoppedError: if the engine has closed or failed.
        """
        return self.generate_batch([prompt], sampling)

    @asynccontextmanager
    async def generate_batch(
        self, prompts: Sequence[Prompt], sampling: Sampling | None = None
    ) -> AsyncIterator[Stream]:
        """`generate` for several prompts, which are admitted or refused as one.

        Reply `j` to prompt `i` has the index `i * sampling.n + j`.
        """
        self._bridge.check_room(1)  # before the costly work, and again when the lease is taken
        choices = await trio.to_thread.run_sync(
            partial(self._prepare, prompts, sampling or Sampling()),
            limiter=self._text_threads,
            abandon_on_cancel=True,
        )
        async with self._bridge.lease([choice.request for choice in choices]) as lease:
            yield Stream(lease, choices)

    def statistics(self) -> Statistics:
        """Queues, blocks and totals, as of the start of the current step."""
        return self._bridge.statistics

    @property
    def step_seconds(self) -> float:
        """How long the current step has run. It is 0 while the engine is idle."""
        return self._bridge.step_seconds

    def _prepare(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[Choice]:
        if isinstance(prompts, str) or not prompts:
            raise InvalidRequestError("a batch must be a list of at least one prompt", "prompt")
        sampling = self._text.resolve(sampling)
        end_tokens = frozenset(sampling.stop_token_ids)
        if not sampling.ignore_eos:
            end_tokens |= self._text.end_tokens
        choices: list[Choice] = []
        group = next(self._request_ids)
        for prompt in prompts:
            token_ids = self._text.encode(prompt)
            max_tokens, length_reason = self._limit(len(token_ids), sampling)
            seed = secrets.randbits(64) if sampling.seed is None else sampling.seed
            for reply in range(sampling.n):
                request_id, its_seed = next(self._request_ids), keyed_bits(seed, reply)
                choice = Choice(
                    len(choices),
                    Request(
                        request_id, token_ids, max_tokens, end_tokens, sampling, its_seed, group
                    ),
                    self._text.tokenizer,
                    continues=not isinstance(prompt, Chat),
                    length_reason=length_reason,
                )
                choices.append(choice)
        return choices

    def _limit(self, prompt_tokens: int, sampling: Sampling) -> tuple[int, str | None]:
        """The most tokens that a reply may have, and the `stop_reason` if it gets there."""
        cap, reason = sampling.max_tokens, None
        if cap is None:
            cap, reason = max(self._default_max_tokens, sampling.min_tokens), "default_max_tokens"
        room = self.max_context - prompt_tokens
        return (room, "context") if room < cap else (cap, reason)


@asynccontextmanager
async def open_engine(
    model: str | os.PathLike[str],
    *,
    backend: str = "auto",
    device: str = "auto",
    dtype: str = "auto",
    quantize: Literal["int8", "int4"] | None = None,
    speculate: Literal["off", "ngram"] = "off",
    threads: int | None = None,
    max_context: int | None = None,
    kv_cache_tokens: int | None = None,
    max_running: int | None = None,
    max_waiting: int = 2048,
    step_tokens: int | None = None,
    step_timeout: float = 120.0,
    default_max_tokens: int = 8192,
    chat_template: str | None = None,
    overlap: bool | None = None,
    random_weights: bool = False,
) -> AsyncIterator[Engine]:
    """Load a model from a Hugging Face id or a folder, and run it until the block exits.

    The options are those of `tercet serve`, but `chat_template` is the template's text. Those that
    are None or "auto" are chosen for the machine and the model.

    Raises:
        LoadError: if the model cannot be served.
        EngineStoppedError: if the engine fails. The block is cancelled first.
    """
    sizes = {
        "threads": threads,
        "max_context": max_context,
        "kv_cache_tokens": kv_cache_tokens,
        "max_running": max_running,
        "step_tokens": step_tokens,
    }
    limits = {"step_timeout": step_timeout, "default_max_tokens": default_max_tokens}
    for name, value in {**sizes, **limits}.items():
        if value is not None and not value > 0:
            raise ValueError(f"{name} must be above 0, not {value}")
    if max_waiting < 0:
        raise ValueError(f"max_waiting must be at least 0, not {max_waiting}")
    if quantize not in _BITS:
        raise ValueError(f"quantize must be 'int8', 'int4' or None, not {quantize!r}")
    if speculate not in ("off", "ngram"):
        raise ValueError(f"speculate must be 'off' or 'ngram', not {speculate!r}")

    def load() -> "LoadedModel":
        # Importing torch takes seconds, in which a server should already answer health checks.
        from tercet_engine.loading import load_model

        return load_model(
            os.fspath(model),
            backend_name=backend,
            device=device,
            dtype=dtype,
            chat_template=chat_template,
            random_weights=random_weights,
            bits=_BITS[quantize],
            speculate=speculate == "ngram",
            **sizes,
        )

    loaded = await trio.to_thread.run_sync(load, abandon_on_cancel=True)
    bridge = Bridge(
        loaded.scheduler,
        loaded.runner,
        capacity=loaded.max_running + max_waiting,
        step_timeout=step_timeout,
        overlap=loaded.asynchronous if overlap is None else overlap,
    )
    async with running(bridge):
        yield Engine(bridge, loaded.text, loaded.backend, default_max_tokens)


@asynccontextmanager
async def running(bridge: Bridge) -> AsyncIterator[None]:
    """Run the step thread beside the block."""
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(bridge.run)
            try:
                yield
            finally:
                bridge.close()
    except BaseExceptionGroup as group:
        # The nursery is our own business, so callers catch their errors without `except*`. If the
        # engine failed, its error is the first, and the block's is only a consequence.
        error = group.exceptions[0]
    else:
        return
    raise error
