"""A markdown-it plugin that fits its tables to what models write."""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, table
from markdown_it.rules_block.table import getLine
from markdown_it.token import Token

_BAR = re.compile(r"\\.|(\|)")
_BAR_OUTSIDE_SPANS = re.compile(r"\\.|`[^`]+`|\$[^$]+\$(?!\d)|(\|)")


def tables_plugin(parser: MarkdownIt) -> None:
    parser.block.ruler.at("table", _table, {"alt": ["paragraph", "reference"]})


def _table(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    first = len(state.tokens)
    found = table(state, start, end, silent)
    rows: dict[int, list[Token]] = {}
    for token in state.tokens[first:]:
        if token.type == "inline" and token.map:
            rows.setdefault(token.map[0], []).append(token)
        elif style := token.attrs.pop("style", None):  # the page allows no inline style
            token.attrs["class"] = str(style).removeprefix("text-align:")
    for number, cells in rows.items():
        _keep_whole_row(getLine(state, number), cells)
    return found


def _keep_whole_row(line: str, cells: list[Token]) -> None:
    """The parser drops the cells beyond the header's, as when `$P(A|B)$` counts as two."""
    row = line.strip().removeprefix("|").removesuffix("|")
    if len(_bars(_BAR, row)) < len(cells):
        return
    bars = _bars(_BAR_OUTSIDE_SPANS, row)[: len(cells) - 1]  # the last cell takes any surplus
    texts = [row[a + 1 : b] for a, b in zip([-1, *bars], [*bars, len(row)], strict=True)]
    for cell, text in zip(cells, texts + [""] * len(cells), strict=False):
        cell.content = text.strip().replace(r"\|", "|")


def _bars(pattern: re.Pattern[str], row: str) -> list[int]:
    return [match.start() for match in pattern.finditer(row) if match[1]]
