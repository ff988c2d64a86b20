"""Renders Markdown as HTML that is safe to show: CommonMark, with tables, code and formulas."""

import html
import json
import re
import resource
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from typing import TypedDict

import nh3
from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, table
from markdown_it.rules_block.table import getLine
from markdown_it.rules_core import StateCore
from markdown_it.rules_inline import StateInline, emphasis
from markdown_it.token import Token
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

from tercet_server.ui.formulas import formulas_plugin, match_formula

_HTML_TAGS = """a blockquote br code em figcaption figure h3 h4 h5 h6 hr li ol p pre s span strong
    table tbody td th thead tr ul"""
_MATH_TAGS = """math menclose mfrac mi mn mo mover mpadded mphantom mroot mrow mspace msqrt mstyle
    msub msubsup msup mtable mtd mtext mtr munder munderover"""
_MATH_ATTRIBUTES = """accent alttext columnalign display displaystyle fence form largeop
    linethickness lspace mathvariant maxsize minsize movablelimits notation rspace scriptlevel
    stretchy width"""
# Each is matched at the start of a run of asterisks or underscores.
_OPENS_NOTHING = re.compile(
    r"""
      (?<=[\w)\]]) \* [\w(]                          # 2*π*r, (a+b)*(c+d)
    | (?<=[A-Za-z0-9)\]]) \*+ [A-Za-z0-9(]           # a**2; Chinese has no spaces around bold
    | \* (?: [)\]/,;] | \.\w ) | (?<=\.) \* (?!\*)    # COUNT(*), *.py, .*
    | \*\* / \* | (?<=/) \*\* /                      # **/*.py, a/**/b
    | (?<=(["'])) \*+ \1                             # "*"
    | __ (?: [a-z]+ __ (?: \( | \.\w | \s== ) | (?:init|main|name) __ )  # Python's names
    """,
    re.VERBOSE,
)
_CLOSES_NOTHING = re.compile(r"(?<=[\w)\]])\*[\w(]|(?<=[(/])\*(?!\*)")
_BAR = re.compile(r"\\.|(\|)")
_BAR_OR_SPAN = re.compile(r"\\[^(\[]|`[^`]+`|[\\$|]")
_OPTIONS = {"breaks": True, "linkify": True, "inline_definitions": True}

_CPU_SECONDS = 3  # for one text
_MEMORY_BYTES = 2**29
_MAX_ANSWER_BYTES = 2**23  # link references and LaTeX macros can multiply a text


class Block(TypedDict):
    line: int
    """Where its source starts. A stream's finished blocks need not be sent again."""
    html: str


class MarkdownRenderer:
    def __init__(self) -> None:
        self._parser = parser = _Parser("js-default", _OPTIONS).disable("entity")
        parser.linkify.set({"fuzzy_link": False})  # type: ignore[union-attr]  # main.py is no link
        parser.use(formulas_plugin)
        parser.block.ruler.at("table", _table, {"alt": ["paragraph", "reference"]})
        parser.inline.ruler.at("emphasis", _emphasis)
        parser.core.ruler.push("fit_page", _fit_page)
        for kind in "fence", "code_block":
            parser.add_render_rule(kind, _code)
        parser.add_render_rule("definition", _definition)
        parser.add_render_rule("image", _image_as_link)
        # The parser escapes all HTML. This is a second guard, and the only one on MathML.
        self._cleaner = nh3.Cleaner(
            tags={*_HTML_TAGS.split(), *_MATH_TAGS.split()},
            attributes={
                **{tag: {*_MATH_ATTRIBUTES.split()} for tag in _MATH_TAGS.split()},
                **{tag: {"class"} for tag in ("span", "td", "th")},
                "a": {"href", "title"},
                "ol": {"start"},
                "li": {"value"},
            },
            set_tag_attribute_values={
                "a": {"target": "_blank"},
                **{tag: {"tabindex": "0"} for tag in ("pre", "table")},  # they scroll
            },
        )

    def render(self, text: str) -> list[Block]:
        """The top-level blocks, each of which is one element."""
        tokens = self._parser.parse(text)
        starts = [at for at, token in enumerate(tokens) if token.level == 0 and token.nesting >= 0]
        return [self._block(tokens[start:end]) for start, end in pairwise([*starts, len(tokens)])]

    def _block(self, tokens: Sequence[Token]) -> Block:
        markup = self._parser.renderer.render(tokens, self._parser.options, {})
        return {"line": (tokens[0].map or [0])[0], "html": self._cleaner.clean(markup).strip()}


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:  # noqa: N802
        """Any other link stays as it was written."""
        return url.lower().startswith(("http://", "https://", "mailto:"))


def _emphasis(state: StateInline, silent: bool) -> bool:
    """As in CommonMark, except that the asterisks of arithmetic and of globs are themselves."""
    start, before = state.pos, len(state.delimiters)
    found = emphasis.tokenize(state, silent)
    for delimiter in state.delimiters[before:]:
        delimiter.open &= not _OPENS_NOTHING.match(state.src, start)
        delimiter.close &= not _CLOSES_NOTHING.match(state.src, start)
    return found


def _table(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Fits a table to what models write."""
    first = len(state.tokens)
    found = table(state, start, end, silent)
    rows: dict[int, list[Token]] = {}
    for token in state.tokens[first:]:
        if token.type == "inline" and token.map:
            rows.setdefault(token.map[0], []).append(token)
        elif style := token.attrs.pop("style", None):  # the page allows no inline style
            token.attrs["class"] = str(style).removeprefix("text-align:")
    for number, cells in rows.items():
        row = getLine(state, number).strip().removeprefix("|").removesuffix("|")
        _keep_whole_row(StateInline(row, state.md, state.env, []), cells)
    return found


def _keep_whole_row(row: StateInline, cells: list[Token]) -> None:
    """The parser drops the cells beyond the header's, as when `$P(A|B)$` counts as two."""
    if sum(bool(match[1]) for match in _BAR.finditer(row.src)) < len(cells):
        return
    bars = [*_bars_outside_spans(row)][: len(cells) - 1]  # the last cell takes any surplus
    texts = [row.src[a + 1 : b] for a, b in zip([-1, *bars], [*bars, None], strict=True)]
    for cell, text in zip(cells, texts + [""] * len(cells), strict=False):
        cell.content = text.strip().replace(r"\|", "|")


def _bars_outside_spans(row: StateInline) -> Iterator[int]:
    while match := _BAR_OR_SPAN.search(row.src, row.pos):
        row.pos = match.start()
        if match[0] == "|":
            yield row.pos
        formula = match_formula(row)
        row.pos = formula[2] if formula else match.end()


def _fit_page(state: StateCore) -> None:
    lines = state.src.split("\n")
    for at, token in enumerate(state.tokens):
        if token.type in ("heading_open", "heading_close"):
            token.tag = f"h{min(int(token.tag[1]) + 2, 6)}"  # below the page's own headings
        elif token.type == "list_item_open" and token.info:
            token.attrs["value"] = token.info  # a browser would count on from the first
        elif token.type == "definition" and token.map:  # it may be a list of sources
            token.content = "\n".join(lines[slice(*token.map)]).strip()
        elif token.type in ("th_open", "td_open"):
            for child in state.tokens[at + 1].children or ():
                if child.type == "text":  # a cell has no other way to break a line
                    child.content = re.sub(r"<br ?/?>", "\n", child.content)


def _code(_: object, tokens: Sequence[Token], index: int, *rest: object) -> str:
    token = tokens[index]
    language = next(iter(token.info.split()), "")
    code = highlight(token.content, _lexer(language.lower()), HtmlFormatter(nowrap=True))
    code = code.removesuffix("\n")
    caption = f"<figcaption><span>{html.escape(token.info.strip())}</span></figcaption>"
    return f"<figure>{caption}<pre><code>{code}</code></pre></figure>"


@lru_cache(256)  # an unknown name makes Pygments search every installed package
def _lexer(language: str) -> Lexer:
    try:
        return get_lexer_by_name(language, stripnl=False)
    except ClassNotFound:
        return get_lexer_by_name("text", stripnl=False)


def _definition(_: object, tokens: Sequence[Token], index: int, *rest: object) -> str:
    url, text = tokens[index].meta["url"], tokens[index].content
    return f'<p><a href="{html.escape(url)}">{html.escape(text)}</a></p>'


def _image_as_link(_: object, tokens: Sequence[Token], index: int, *rest: object) -> str:
    """Loading it would tell another host what the conversation holds."""
    url = str(tokens[index].attrs["src"])
    text = f"{tokens[index].content} {tokens[index].attrs.get('title', '')}".strip()
    return f'<a href="{html.escape(url)}">{html.escape(text or url)}</a>'


def main() -> None:
    """The process of `MarkdownProcess`. It answers each line of JSON, until its input ends."""
    with suppress(ValueError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    renderer = MarkdownRenderer()
    for line in sys.stdin:
        # With no handler, the signal ends the process, even inside a regular expression.
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
        answer = json.dumps({"blocks": renderer.render(json.loads(line))})
        if len(answer) > _MAX_ANSWER_BYTES:
            return
        print(answer, flush=True)


if __name__ == "__main__":
    main()
