"""A conversation in the terminal, for `tercet chat` and `tercet run`."""

import os
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from rich.console import Console

Messages = list[dict[str, str]]

TEMPERATURE = 0.5  # small models ramble at 1

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_QUOTES = '"""'
_HELP = """\
/system TEXT  sets the system message; alone, it removes it
/new          starts over, as does /clear
/help         shows this
/quit         quits, as do /exit, /bye and Ctrl-D
Ctrl-C        stops a reply
Alt-Enter     begins a new line; or put several lines between \"\"\" and \"\"\"
Up, Ctrl-R    bring back what you typed earlier"""


class ChatError(Exception):
    """There can be no reply. The message is one line."""

    def __init__(self, message: str, *, is_full: bool = False) -> None:
        super().__init__(message + (" /new starts over." if is_full else ""))


def printable(text: str) -> str:
    """A model's text must not send escape sequences to the terminal."""
    return _CONTROL.sub("", text)


class TerminalChat(ABC):
    def __init__(self, system: str | None) -> None:
        self._system, self._turns = system, Messages()
        self._reply = ""
        self._notes = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)

    @abstractmethod
    def _generate(self, messages: Messages) -> str | None:
        """Pass the reply to `_show` as it comes. Returns why it was cut short, as by Ctrl-C."""

    def converse(self, *, keeps_history: bool) -> None:
        is_interactive = sys.stdin.isatty()
        read = _editor(keeps_history) if is_interactive else lambda _: input()
        if is_interactive:
            self._notes.print("Type a message, or /help.", style="dim")
        while True:
            try:
                if not self._handle(read):
                    return
            except EOFError:
                return
            except KeyboardInterrupt:
                if not is_interactive:
                    raise
                # It may have been meant for a reply that has just ended.
                self._notes.print("Ctrl-D quits.", style="dim")
            except ChatError as error:
                if not is_interactive:
                    raise
                self._notes.print(f"error: {error}", style="red")

    def ask_once(self, words: Sequence[str]) -> None:
        self._ask(" ".join(f"\n{sys.stdin.read()}" if w == "-" else w for w in words).strip())

    def _handle(self, read: Callable[[str], str]) -> bool:
        """Read one message or command. Returns whether to go on."""
        line = read("> ").strip()
        if system := re.match(r"(/set\s+|/)system(\s+|$)", line):
            self._system = _unquoted(line[system.end() :], read)
            done = "set" if self._system else "removed"
            self._notes.print(f"The system message is {done}.", style="dim")
        elif line in ("/exit", "/quit", "/bye"):
            return False
        elif line in ("/new", "/clear"):
            self._turns = []
        elif line in ("/help", "/?"):
            print(_HELP, flush=True)
        elif re.fullmatch(r"/[a-z]+|/(set|show) .*", line):
            self._notes.print(f"{line} is not a command; /help lists them.", style="dim")
        elif text := _unquoted(line, read):
            self._ask(text)
        return True

    def _ask(self, text: str) -> None:
        opening = [{"role": "system", "content": self._system}] if self._system else []
        turns, self._reply = [*self._turns, {"role": "user", "content": text}], ""
        try:
            cause = self._generate([*opening, *turns])
        finally:
            if self._reply:
                print(flush=True)
        if cause:
            self._notes.print(f"[stopped: {cause}]", style="dim")
        self._turns = [*turns, {"role": "assistant", "content": self._reply}]

    def _show(self, reasoning: str, text: str) -> None:
        if reasoning:
            self._notes.print(printable(reasoning), style="dim", end="")
        self._reply += text
        print(printable(text), end="", flush=True)


def _unquoted(text: str, read: Callable[[str], str]) -> str:
    """If it opens with triple quotes, read on until they close."""
    if not text.startswith(_QUOTES):
        return text
    lines = [text.removeprefix(_QUOTES)]
    if _QUOTES in lines[0].removesuffix(_QUOTES):  # it only begins with a docstring
        return text
    with suppress(EOFError):
        while not lines[-1].rstrip().endswith(_QUOTES):
            lines.append(read(". "))
    return "\n".join(lines).rstrip().removesuffix(_QUOTES).strip("\n")


def _editor(keeps_history: bool) -> Callable[[str], str]:
    """Reads with line editing. What is pasted stays one message."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.history import FileHistory
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    history, keys = None, KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    with suppress(OSError, RuntimeError):  # there may be no home, or none that can be written
        if keeps_history:
            state = Path(
                os.environ.get("XDG_STATE_HOME") or "~/.local/state", "tercet"
            ).expanduser()
            state.mkdir(parents=True, exist_ok=True)
            (state / "history").touch(0o600)
            history = FileHistory(state / "history")
    os.environ.setdefault("PROMPT_TOOLKIT_NO_CPR", "1")  # only menus need the cursor's position
    output = create_output(always_prefer_tty=True)
    session = PromptSession[str](history=history, key_bindings=keys, output=output)
    return partial(session.prompt, prompt_continuation=". ")
