"""One reply: from its tokens to its pieces, and where it ends."""

import math
from collections.abc import Sequence

from tercet_engine.formats.parser import OutputParser
from tercet_engine.inputs.briefs import ProcessedPrompt
from tercet_engine.inputs.tokenizer import Tokenizer
from tercet_engine.outputs.detokenizer import StopMatcher
from tercet_engine.outputs.repetition import LoopDetector
from tercet_engine.types.pieces import (
    FinishReason,
    Logprob,
    Part,
    Piece,
    Reasoning,
    Text,
    ToolCall,
    merged,
)
from tercet_engine.types.plan import Output, Request, Token


class OutputProcessor:
    """One of a request's `n` replies. `length_reason` is its `stop_reason` at `max_tokens`."""

    def __init__(
        self,
        index: int,
        request: Request,
        brief: ProcessedPrompt,
        tokenizer: Tokenizer,
        length_reason: str | None,
    ) -> None:
        sampling, reading = request.sampling, brief.reading
        self.request = request
        self.prompt_tokens = len(brief.token_ids)
        self.cached_tokens: int | None = None
        self.length = 0
        self.reasoning_tokens = 0
        self._index = index
        self._tokenizer = tokenizer
        self._detokenizer = tokenizer.detokenizer(
            continues=brief.continues, markup=reading.markup if reading else ""
        )
        self._length_reason = length_reason
        self._stops = StopMatcher(sampling.stop_strings)
        # A caller who sets a cap or ignores the end tokens has chosen the length.
        uncapped = sampling.max_tokens is None and not sampling.ignore_eos
        self._loops = LoopDetector() if uncapped else None
        self._reader = OutputParser(reading) if reading else None
        self._called = False
        self._thought_tokens = 0  # some of which may yet turn out to be its closing tag
        # Since the last piece:
        self._parts: list[Part] = [Text(brief.echo)] if brief.echo else []
        self._scored = [Token(request.prompt[0], math.nan)] if sampling.scores_prompt else []
        self._tokens: list[Token] = []
        for token_id in request.grammar.forced_prefix if request.grammar else ():
            self._take(self._detokenizer.add(token_id))

    def add(self, outputs: Sequence[Output]) -> Piece:
        sampling = self.request.sampling
        self.cached_tokens = min(outputs[0].cached_tokens, self.prompt_tokens)
        self._scored += [token for output in outputs for token in output.result.prompt_logprobs]
        for token in (token for output in outputs for token in output.result.tokens):
            if sampling.max_tokens == 0:
                break
            self._tokens.append(token)
            self.length += 1
            if token.id in self.request.end_tokens:
                if token.id not in sampling.stop_token_ids:
                    return self.finish("stop", None)
                whole = (
                    token.completes_grammar and token.id in self._tokenizer.added_tokens.values()
                )
                return self.finish("stop" if whole else self._reason_at_stop, token.id)
            self._take(self._detokenizer.add(token.id))
            ended = token.completes_grammar or (self._reader and self._reader.done)
            if ended or self._stops.matched is not None:
                return self.finish("stop", None)
            if self._loops and self._loops.add(token.id) and self._may_end:
                return self.finish("length", "repetition")
        if outputs[-1].end:
            return self.finish("length", self._length_reason)
        return self._piece(None, None)

    def finish(self, reason: FinishReason, stop_reason: str | int | None) -> Piece:
        self._take(self._detokenizer.flush())
        if self._reader:
            self._pass(self._reader.finish(cut_off=reason != "stop"))
        self._say(self._stops.flush())
        if self._stops.matched is not None:
            reason, stop_reason = self._reason_at_stop, self._stops.matched
        if reason == "stop" and self._called:
            reason = "tool_calls"
        return self._piece(reason, stop_reason)

    @property
    def _may_end(self) -> bool:
        return self.length >= self.request.sampling.min_tokens

    @property
    def _reason_at_stop(self) -> FinishReason:
        """`stop` promises that a constraint was met, and a client's own stop cuts into it."""
        return "length" if self.request.grammar and self.request.grammar.covers_reply else "stop"

    def _take(self, text: str) -> None:
        if self._reader is None:
            self._pass([Text(text)])
            return
        self._pass(parts := self._reader.feed(text))
        reasoned = any(isinstance(part, Reasoning) for part in parts)
        self._thought_tokens += reasoned or self._reader.thinking
        if reasoned:
            self.reasoning_tokens = self._thought_tokens

    def _pass(self, parts: Sequence[Part]) -> None:
        """Stop strings are for the answer: one in a thought or a call would leave nothing."""
        for part in parts:
            if self._stops.matched is not None:
                return
            if isinstance(part, Text):
                self._say(self._stops.add(part.text) if self._may_end else part.text)
            else:
                self._say(self._stops.flush())
                self._parts.append(part)
                self._called |= isinstance(part, ToolCall)

    def _say(self, text: str) -> None:
        if text:
            self._parts.append(Text(text))

    def _piece(self, reason: FinishReason | None, stop_reason: str | int | None) -> Piece:
        parts, scored, tokens = self._parts, self._scored, self._tokens
        self._parts, self._scored, self._tokens = [], [], []
        parts = merged(parts) if len(parts) > 1 else parts
        text = "".join([part.text for part in parts if isinstance(part, Text)])
        logprobs = [
            self._logprob(token.id, token.logprob, token.top_logprobs)
            for token in scored + tokens
            if token.logprob is not None
        ]
        token_ids = [token.id for token in tokens]
        return Piece(self._index, text, token_ids, logprobs, reason, stop_reason, parts)

    def _logprob(
        self, token_id: int, logprob: float, likeliest: Sequence[tuple[int, float]] = ()
    ) -> Logprob:
        others = tuple(self._logprob(*other) for other in likeliest)
        return Logprob(token_id, self._tokenizer.token_bytes(token_id), logprob, others)
