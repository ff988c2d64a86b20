"""Turns one reply's tokens into pieces: detokenize, parse, and find where it ends."""

import math
from collections.abc import Sequence

from tercet_engine.formats.parser import CutOffCall, Event, OutputParser
from tercet_engine.outputs.detokenizer import Detokenizer, StopMatcher
from tercet_engine.outputs.repetition import LoopDetector
from tercet_engine.types.errors import InvalidRequestError
from tercet_engine.types.pieces import (
    Delta,
    FinishReason,
    Logprob,
    Part,
    Piece,
    Reasoning,
    Text,
    ToolCall,
    ToolCallDelta,
    merged,
)
from tercet_engine.types.plan import ChunkResult, Output, Request, Token


class OutputProcessor:
    """`length_reason` is the reply's `stop_reason` if it reaches `max_tokens`."""

    def __init__(
        self,
        index: int,
        request: Request,
        detokenizer: Detokenizer,
        parser: OutputParser | None,
        echo: str,
        length_reason: str | None,
    ) -> None:
        sampling = request.sampling
        forced_prefix = request.grammar.forced_prefix if request.grammar else ()
        self.request = request
        self.prompt_tokens = len(request.prompt) - len(forced_prefix)
        self.cached_tokens: int | None = None
        self.completion_tokens = 0
        self.reasoning_tokens = 0
        self._length = 0  # with the resumed tokens, which count as part of the prompt
        self._index = index
        self._detokenizer = detokenizer
        self._parser = parser
        self._length_reason = length_reason
        self._stops = StopMatcher(sampling.stop_strings)
        # A caller who sets `max_tokens` or ignores the end tokens has chosen the length.
        uncapped = sampling.max_tokens is None and not sampling.ignore_eos
        self._loops = LoopDetector() if uncapped else None
        self._called_tool = False
        self._tokens_in_reasoning = 0  # may include part of the closing tag, so not yet reported
        # Since the last piece:
        self._events: list[Event] = [Text(echo)] if echo else []
        self._prompt_logprobs = [Token(request.prompt[0], math.nan)] * sampling.scores_prompt
        self._tokens: list[Token] = []
        for token_id in forced_prefix:
            self._parse(detokenizer.add(token_id))
        self.resumed = (
            self._replay(sampling.resume_token_ids) if sampling.resume_token_ids else None
        )
        """What the caller of a resumed reply already has."""

    @property
    def has_ended(self) -> bool:
        """Whether the resumed tokens were the whole reply, so that nothing need be computed."""
        return bool(self.resumed and self.resumed.finish_reason)

    def add(self, outputs: Sequence[Output]) -> Piece:
        sampling = self.request.sampling
        self.cached_tokens = min(outputs[0].cached_tokens, self.prompt_tokens)
        self._prompt_logprobs += [t for output in outputs for t in output.result.prompt_logprobs]
        for token in (token for output in outputs for token in output.result.tokens):
            if sampling.max_tokens == 0:
                break
            self._tokens.append(token)
            self._length += 1
            self.completion_tokens += 1
            if token.id in self.request.end_tokens:
                if token.id not in sampling.stop_token_ids:
                    return self.finish("stop", None)
                whole = token.completes_grammar and token.id in self._detokenizer.added_tokens
                return self.finish("stop" if whole else self._reason_at_custom_stop, token.id)
            self._parse(self._detokenizer.add(token.id))
            ended = token.completes_grammar or (self._parser and self._parser.done)
            if ended or self._stops.matched is not None:
                return self.finish("stop", None)
            if self._loops and self._loops.add(token.id) and self._has_min_tokens:
                return self.finish("length", "repetition")
        if outputs[-1].end:
            return self.finish("length", self._length_reason)
        return self._piece(None, None)

    def finish(self, reason: FinishReason, stop_reason: str | int | None) -> Piece:
        """The last piece, with all the text that was held back."""
        self._parse(self._detokenizer.flush())
        if self._parser:
            self._add_parts(self._parser.finish(cut_off=reason != "stop"))
        self._add_text(self._stops.flush())
        if self._stops.matched is not None:
            reason, stop_reason = self._reason_at_custom_stop, self._stops.matched
        if reason == "stop" and self._called_tool:
            reason = "tool_calls"
        return self._piece(reason, stop_reason)

    def _replay(self, token_ids: Sequence[int]) -> Piece:
        """Process tokens that the caller has had. What was held back from it is still held."""
        request, count = self.request, len(token_ids)
        if count > request.max_tokens:
            raise _cannot_resume(f"has {count} tokens, and the reply may have {request.max_tokens}")
        grammar, end = request.grammar, count == request.max_tokens
        tokens = grammar.follow(token_ids) if grammar else [*map(Token, token_ids)]
        if request.sampling.logprobs is not None:  # unknown, but a caller counts offsets by them
            tokens = [token._replace(logprob=math.nan) for token in tokens]
        scored = request.prompt[1:] if request.sampling.scores_prompt else ()
        result = ChunkResult(tokens, [Token(token_id, math.nan) for token_id in scored])
        piece = self.add([Output(request.id, result, "length" if end else None)])
        if (taken := len(piece.token_ids)) < count:
            fault = "has ended" if len(tokens) > taken else "cannot go on like that"
            raise _cannot_resume(f"is not this request's reply, which {fault} after {taken} tokens")
        self.prompt_tokens += count
        self.completion_tokens = self.reasoning_tokens = self._tokens_in_reasoning = 0
        return piece

    @property
    def _has_min_tokens(self) -> bool:
        return self._length >= self.request.sampling.min_tokens

    @property
    def _reason_at_custom_stop(self) -> FinishReason:
        """`stop` promises that a constraint was met, but a caller's stop may have cut it short."""
        return "length" if self.request.grammar and self.request.grammar.covers_reply else "stop"

    def _parse(self, text: str) -> None:
        if self._parser is None:
            self._add_answer(text)
            return
        was_reasoning = self._parser.in_reasoning
        self._add_parts(parts := self._parser.feed(text))
        reasoned = any(isinstance(part, Reasoning) for part in parts)
        self._tokens_in_reasoning += reasoned or was_reasoning
        if reasoned:
            self.reasoning_tokens = self._tokens_in_reasoning

    def _add_parts(self, parts: Sequence[Event]) -> None:
        """Stop strings apply only to the answer: one in the reasoning would leave no answer."""
        for part in parts:
            if self._stops.matched is not None:
                return
            if isinstance(part, Text):
                self._add_answer(part.text)
            else:
                self._add_text(self._stops.flush())
                self._events.append(part)
                self._called_tool |= isinstance(part, ToolCall)

    def _add_answer(self, text: str) -> None:
        if self._stops.matched is None:
            self._add_text(self._stops.add(text) if self._has_min_tokens else text)

    def _add_text(self, text: str) -> None:
        if text:
            self._events.append(Text(text))

    def _piece(self, reason: FinishReason | None, stop_reason: str | int | None) -> Piece:
        events, prompt_logprobs, tokens = self._events, self._prompt_logprobs, self._tokens
        self._events, self._prompt_logprobs, self._tokens = [], [], []
        parts, deltas = _parts_and_deltas(events)
        text = "".join([part.text for part in parts if isinstance(part, Text)])
        logprobs = [
            self._logprob(token.id, token.logprob, token.top_logprobs)
            for token in prompt_logprobs + tokens
            if token.logprob is not None
        ]
        token_ids = [token.id for token in tokens]
        return Piece(self._index, text, token_ids, logprobs, reason, stop_reason, parts, deltas)

    def _logprob(
        self, token_id: int, logprob: float, top: Sequence[tuple[int, float]] = ()
    ) -> Logprob:
        others = tuple(self._logprob(*other) for other in top)
        return Logprob(token_id, self._detokenizer.token_bytes(token_id), logprob, others)


def _cannot_resume(problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"resume_token_ids {problem}", "resume_token_ids")


def _parts_and_deltas(events: Sequence[Event]) -> tuple[list[Part], list[Delta]]:
    parts: list[Part] = []
    deltas: list[Delta] = []
    for event in events:
        if isinstance(event, CutOffCall):
            parts.append(Text(event.text))
            continue
        deltas.append(event)
        if not isinstance(event, ToolCallDelta):
            parts.append(event)
    return (merged(parts), merged(deltas)) if len(events) > 1 else (parts, deltas)
