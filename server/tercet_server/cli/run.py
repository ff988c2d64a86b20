"""`tercet run`: a conversation with a model in this process."""

from contextlib import closing
from dataclasses import replace

from tercet_engine import BlockingEngine, Chat, ContextLengthError, EngineError, Sampling
from tercet_server.cli.settings import Settings
from tercet_server.cli.terminal import TEMPERATURE, ChatError, Messages, TerminalChat


class LocalChat(TerminalChat):
    def __init__(self, settings: Settings, system: str | None, sampling: Sampling) -> None:
        super().__init__(system)
        source, own = next(settings.served_models())
        with self._notes.status(f"loading {source}"):
            self._engine = BlockingEngine(source, **own.engine_options())
        if (task := self._engine.info.task) != "chat":
            raise ChatError(f"{source} is for {task}, and cannot chat; `tercet serve` serves it")
        if sampling.temperature is None and "temperature" not in self._engine.info.samplers:
            sampling = replace(sampling, temperature=TEMPERATURE)
        self._sampling, self._adapter = sampling, next(iter(own.engine_options()["lora"]), None)

    def _generate(self, messages: Messages) -> str | None:
        stream = self._engine.stream(Chat(messages), self._sampling, adapter=self._adapter)
        try:
            with closing(stream):
                for piece in stream:
                    self._show(piece.reasoning, piece.text)
        except KeyboardInterrupt:
            return "cancelled"
        except EngineError as error:
            raise ChatError(str(error), is_full=isinstance(error, ContextLengthError)) from None
        return str(piece.stop_reason or "length") if piece.finish_reason == "length" else None
