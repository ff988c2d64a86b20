"""Finds Markdown code in a reply, where a call's tags are only quoted.

The patterns are each for one line. `grammar/quotes.py` uses them too, so they have no lookarounds.
"""

import re

FENCES = [sign * length for sign in "`~" for length in (3, 4, 5)]
"""A longer one counts as the longest."""

_CLOSED_SPANS = r"[^`\n]*(?:`+[^`\n]+`+[^`\n]+)*"
OPEN_SPAN = rf"{_CLOSED_SPANS}(?:`(?:[^` \t\n][^`\n]*)?|``+[^`\n]*)"
"""The start of a line, up to a place within inline code. A lone backtick opens none."""


def opening_line(fence: str) -> str:
    """It may be in a list or a block quote. Models also put backticks at the end of a sentence."""
    indent, run = r"[-+*>0-9.) \t]*", fence + f"{fence[0]}*" * (len(fence) == len(FENCES[-1]))
    if fence[0] == "~":
        return rf"{indent}{run}(?:[^~\n][^\n]*)?"
    return rf"(?:{indent}{run}[^`\n]*|{_CLOSED_SPANS}{run}(?:[A-Za-z0-9][^`\n]*|[ \t\r]*))"


def closing_line(fence: str) -> str:
    """Models also put backticks at the end of the last line of code, or go on after them."""
    if fence[0] == "~":
        return rf"[> \t]*{fence}+[ \t\r]*"
    return rf"(?:[> \t]*{fence}+(?: [^`\n]*|[\t\r]*)|[^`\n]*[^` \t\n]{fence}+[ \t\r]*)"


class CodeTracker:
    """Follows a reply's text. Inline code ends with its line, unless it quotes the `trigger`."""

    def __init__(self, trigger: str) -> None:
        quote = f"(?>{OPEN_SPAN}{re.escape(trigger)})[^`]*+"
        self._closed_quotes = re.compile(rf"\A(?:{quote}`++)*")
        self._open_quote = re.compile(quote)
        self._fence = self._line = ""

    @property
    def in_code(self) -> bool:
        if self._fence:  # some models write a call just after the closing fence, on its line
            return not re.fullmatch(closing_line(self._fence), self._line)
        line = self._closed_quotes.sub("", self._line)
        return bool(self._open_quote.match(line) or re.fullmatch(OPEN_SPAN, line))

    def add(self, text: str) -> None:
        first, *others = text.split("\n")
        self._line += first
        for line in others:
            self._end_line()
            self._line += line

    def reset(self) -> None:
        self._fence = self._line = ""

    def _end_line(self) -> None:
        line, self._line = self._line, ""
        if self._fence:
            self._fence = "" if re.fullmatch(closing_line(self._fence), line) else self._fence
        elif self._open_quote.match(line := self._closed_quotes.sub("", line)):
            self._line = line + "\n"
        else:
            opened = (each for each in FENCES if re.fullmatch(opening_line(each), line))
            self._fence = next(opened, "")
