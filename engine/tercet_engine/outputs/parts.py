"""Gathers what the parser finds into a piece's parts, and ends the answer at a stop string."""

from collections.abc import Sequence

from tercet_engine.formats.parser import CutOffCall, Event
from tercet_engine.outputs.detokenizer import StopMatcher
from tercet_engine.outputs.text_logprobs import TextLogprobs
from tercet_engine.types.pieces import Delta, Part, Reasoning, Text, ToolCall, ToolCallDelta, merged
from tercet_engine.types.sampling import Sampling


class PartBuilder:
    """Stop strings apply only to the answer: one in the reasoning would leave no answer."""

    def __init__(self, sampling: Sampling, echo: str) -> None:
        self.stops = StopMatcher(sampling.stop_strings, sampling.include_stop_str_in_output)
        self.logprobs = None if sampling.logprobs is None else TextLogprobs()
        self.called_tool = False
        self._include_reasoning = sampling.include_reasoning
        self._parts: list[Part] = [Text(echo)] if echo else []
        self._deltas: list[Delta] = [*self._parts]

    def add(self, events: Sequence[Event], *, may_stop: bool) -> None:
        # Merged, as a longer text is surer to be found in the right place among the tokens.
        for event in merged(events) if self.logprobs else events:
            if self.stops.matched is not None:
                return
            if not isinstance(event, Text):
                self.end_text()
            if self.logprobs and isinstance(event, Text | Reasoning | CutOffCall):
                self.logprobs.parsed(event.text, is_answer=not isinstance(event, Reasoning))
            match event:
                case Text():
                    self._add_text(self.stops.add(event.text) if may_stop else event.text)
                case Reasoning() if self._include_reasoning:
                    self._append(event)
                case ToolCall():
                    self.called_tool = True
                    self._append(event)
                case ToolCallDelta():
                    self._deltas.append(event)
                case CutOffCall(text):
                    logprobs = self.logprobs.sent(text) if self.logprobs else ()
                    self._parts.append(Text(text, logprobs))

    def end_text(self) -> None:
        """Release what was held back, as no more of this text follows."""
        self._add_text(self.stops.flush())
        if self.logprobs and (logprobs := self.logprobs.interrupt()):
            self._append(Text("", logprobs))

    def take(self) -> tuple[list[Part], list[Delta]]:
        parts, deltas, self._parts, self._deltas = self._parts, self._deltas, [], []
        return (merged(parts), merged(deltas)) if parts[1:] or deltas[1:] else (parts, deltas)

    def _add_text(self, text: str) -> None:
        logprobs = self.logprobs.sent(text) if self.logprobs else ()
        if text or logprobs:
            self._append(Text(text, logprobs))

    def _append(self, part: Part) -> None:
        self._parts.append(part)
        self._deltas.append(part)
