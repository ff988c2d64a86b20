"""Turns one reply's tokens into pieces: detokenize, parse, and find where it ends."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile

from tercet_engine.formats.parser import OutputParser
from tercet_engine.outputs.detokenizer import Detokenizer
from tercet_engine.outputs.parts import PartBuilder
from tercet_engine.outputs.repetition import LoopDetector
from tercet_engine.outputs.special_stops import SpecialStopMatcher, SpecialStops
from tercet_engine.types.errors import InvalidRequestError
from tercet_engine.types.pieces import FinishReason, Logprob, Piece, Reasoning, Text
from tercet_engine.types.plan import ChunkResult, Grammar, Output, ReplyOutput, Request, Token


class OutputProcessor:
    """`length_reason` is the reply's `stop_reason` if it reaches `max_tokens`."""

    def __init__(
        self,
        index: int,
        request: Request,
        detokenizer: Detokenizer,
        parser: OutputParser | None,
        special_stops: SpecialStops | None,
        echo: str,
        length_reason: str | None,
    ) -> None:
        sampling = request.sampling
        forced_prefix = request.grammar.forced_prefix if request.grammar else ()
        self.request = request
        self.prompt = request.prompt[: len(request.prompt) - len(forced_prefix)]
        self.prompt_tokens = len(self.prompt)
        self.cached_tokens: int | None = None
        self.completion_tokens = 0
        self.reasoning_tokens = 0
        self.unenforced = request.grammar.unenforced if request.grammar else ()
        self._length = 0  # with the resumed tokens, which count as part of the prompt
        self._index = index
        self._detokenizer = detokenizer
        self._special_stops = special_stops and SpecialStopMatcher(
            special_stops, sampling.include_stop_str_in_output
        )
        self._parser = parser
        self._parts = PartBuilder(sampling, echo)
        self._length_reason = length_reason
        # A caller who sets `max_tokens` or ignores the end tokens has chosen the length.
        uncapped = sampling.max_tokens is None and not sampling.ignore_eos
        self._loops = LoopDetector() if uncapped else None
        self._tokens_in_reasoning = 0  # may include part of the closing tag, so not yet reported
        self._rescored: list[Logprob] = []
        # Since the last piece:
        self._logprobs = [self._logprob(request.prompt[0], math.nan)] * sampling.scores_prompt
        self._token_ids: list[int] = []
        for token_id in forced_prefix:
            self._parse(self._decode(token_id))
        self.resumed = (
            self._replay(sampling.resume_token_ids) if sampling.resume_token_ids else None
        )
        """What the caller of a resumed reply already has."""

    @property
    def has_ended(self) -> bool:
        """Whether the resumed tokens were the whole reply, so that nothing need be computed."""
        return bool(self.resumed and self.resumed.finish_reason)

    def add(self, outputs: Sequence[ReplyOutput]) -> Piece:
        for token in self._single_tokens(outputs):
            if self.request.sampling.max_tokens == 0:
                break
            self._token_ids.append(token.id)
            self._length += 1
            self.completion_tokens += 1
            if token.logprob is not None:
                self._logprobs.append(self._logprob(token.id, token.logprob, token.top_logprobs))
            if token.id in self.request.end_tokens:
                return self._finish_at(token)
            text = self._decode(token.id, token.logprob)
            if self._special_stops and self._has_min_tokens:
                text = self._special_stops.add(self._detokenizer.token_bytes(token.id), text)
            self._parse(text)
            ended = token.completes_grammar or (self._parser and self._parser.done)
            if ended or self._matched_stop is not None:
                return self._finish("stop", None)
            if self._loops and self._loops.add(token.id) and self._has_min_tokens:
                return self._finish("length", "repetition")
        if outputs[-1].end:
            return self._finish("length", self._length_reason)
        return self._piece(None, None)

    def cut(self, stop_reason: str) -> Piece:
        """The last piece of a reply that is ended from outside. It has the held-back text."""
        last = self._finish("length", stop_reason)
        if not self.request.sampling.resumable:
            return last
        bare = Piece(self._index, "", (), (), "length", stop_reason)
        return replace(bare, held_back=last if last.parts else None, unenforced=self.unenforced)

    def _single_tokens(self, outputs: Sequence[ReplyOutput]) -> Iterator[Token]:
        """Yields the tokens that have to be looked at one by one, and adds the others in turn.

        A reply's first output is always a `ChunkResult`.
        """
        for output in outputs:
            if isinstance(result := output.result, list):
                if not self._add_prose(result):
                    yield from map(Token, result)
                continue
            self.cached_tokens = min(output.cached_tokens, self.prompt_tokens)
            if result.prompt_logprobs:
                self._add_scored(result.prompt_logprobs)
            yield from result.tokens

    def _add_prose(self, token_ids: list[int]) -> bool:
        """Add plain decodes' tokens at once, if they are sure to be only more of the same text."""
        detokenizer, count = self._detokenizer, len(token_ids)
        if count == 1 or self.request.sampling.stop_strings:
            return False
        if (text := detokenizer.preview(token_ids)) is None:
            return False
        if self._parser:
            # Whitespace counts as reasoning only once a word follows it.
            last = detokenizer.token_bytes(token_ids[-1]).decode(errors="ignore")
            if not (last.strip() and self._parser.is_prose(text)):
                return False
        if self._loops and not self._loops.add_unless_loop(token_ids):
            return False
        self._token_ids += token_ids
        self._length += count
        self.completion_tokens += count
        self._parse(detokenizer.add_all(token_ids), count)
        return True

    def _finish_at(self, end: Token) -> Piece:
        sampling = self.request.sampling
        shown = end if sampling.include_stop_str_in_output else None
        if end.id not in sampling.stop_token_ids:
            return self._finish("stop", None, shown)
        whole = end.completes_grammar and end.id in self._detokenizer.added_tokens
        return self._finish("stop" if whole else self._reason_at_custom_stop, end.id, shown)

    def _finish(
        self, reason: FinishReason, stop_reason: str | int | None, end: Token | None = None
    ) -> Piece:
        """`end` is an end token to show. The parser would take it for more of a call."""
        text = self._flush_detokenizer()
        if self._special_stops:
            text = self._special_stops.add(b"", text) + self._special_stops.flush()
        self._parse(text)
        if self._parser:
            cut_off = reason != "stop"
            self._parts.add(self._parser.finish(cut_off=cut_off), may_stop=self._has_min_tokens)
        self._parts.end_text()
        if end and (text := self._decode(end.id, end.logprob) + self._flush_detokenizer()):
            self._parts.add([Text(text)], may_stop=False)
        if self._matched_stop is not None:
            reason, stop_reason = self._reason_at_custom_stop, self._matched_stop
        if reason == "stop" and self._parts.called_tool:
            reason = "tool_calls"
        return self._piece(reason, stop_reason)

    def _replay(self, token_ids: Sequence[int]) -> Piece:
        """Process tokens that the caller has had. What was held back from it is still held."""
        request, count = self.request, len(token_ids)
        if count > request.max_tokens:
            raise _cannot_resume(f"has {count} tokens, and the reply may have {request.max_tokens}")
        grammar, end = request.grammar, count == request.max_tokens
        tokens = _follow(grammar, token_ids) if grammar else [*map(Token, token_ids)]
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
        if self._parts.logprobs:  # the held-back text has yet to be sent with its logprobs
            self.request = replace(request, rescored_tokens=self._parts.logprobs.pending)
        return piece

    def _add_scored(self, tokens: Sequence[Token]) -> None:
        """The logprobs of an echoed prompt, or else of the last resumed tokens."""
        logprobs = [self._logprob(t.id, t.logprob or 0.0, t.top_logprobs) for t in tokens]
        if not (self.request.rescored_tokens and self._parts.logprobs):
            self._logprobs += logprobs
            return
        self._rescored += logprobs
        if len(self._rescored) == self.request.rescored_tokens:
            self._parts.logprobs.rescore(self._rescored)

    @property
    def _has_min_tokens(self) -> bool:
        return self._length >= (self.request.sampling.min_tokens or 0)

    @property
    def _matched_stop(self) -> str | None:
        special = self._special_stops.matched if self._special_stops else None
        return self._parts.stops.matched or special

    @property
    def _reason_at_custom_stop(self) -> FinishReason:
        """`stop` promises that a constraint was met, but a caller's stop may have cut it short."""
        return "length" if self.request.grammar and self.request.grammar.covers_reply else "stop"

    def _decode(self, token_id: int, logprob: float | None = None) -> str:
        text, skipped = self._detokenizer.add(token_id), False
        if not text and (added := self._detokenizer.added_tokens.get(token_id)) and added.special:
            skipped = self.request.sampling.skip_special_tokens
            text = "" if skipped else added.content
        if self._parts.logprobs:
            if logprob is not None:
                self._parts.logprobs.add(self._logprobs[-1], skipped=skipped)
            self._parts.logprobs.decoded(text)
        return text

    def _flush_detokenizer(self) -> str:
        text = self._detokenizer.flush()
        if self._parts.logprobs:
            self._parts.logprobs.decoded(text)
        return text

    def _parse(self, text: str, tokens: int = 1) -> None:
        if self._parser is None:
            self._parts.add([Text(text)] if text else [], may_stop=self._has_min_tokens)
            return
        was_reasoning = self._parser.in_reasoning
        self._parts.add(events := self._parser.feed(text), may_stop=self._has_min_tokens)
        reasoned = any(isinstance(event, Reasoning) for event in events)
        self._tokens_in_reasoning += tokens * (reasoned or was_reasoning)
        if reasoned:
            self.reasoning_tokens = self._tokens_in_reasoning

    def _piece(self, reason: FinishReason | None, stop_reason: str | int | None) -> Piece:
        token_ids, self._token_ids = self._token_ids, []
        logprobs, self._logprobs = self._logprobs, []
        parts, deltas = self._parts.take()
        text = "".join([part.text for part in parts if isinstance(part, Text)])
        piece = Piece(self._index, text, token_ids, logprobs, reason, stop_reason, parts, deltas)
        return replace(piece, unenforced=self.unenforced) if reason else piece

    def _logprob(
        self, token_id: int, logprob: float, top: Sequence[tuple[int, float]] = ()
    ) -> Logprob:
        others = tuple(self._logprob(*other) for other in top)
        return Logprob(token_id, self._detokenizer.token_bytes(token_id), logprob, others)


def _follow(grammar: Grammar, token_ids: Sequence[int]) -> list[Token]:
    """The start of a reply, as far as the grammar allows it."""
    matcher = grammar.matcher.deep_copy()
    allowed = takewhile(matcher.consume_token, token_ids)
    return [Token(each, completes_grammar=matcher.is_stopped()) for each in allowed]


def _cannot_resume(problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"resume_token_ids {problem}", "resume_token_ids")
