"""A markdown-it plugin that turns LaTeX formulas into MathML.

The delimiters are found here, as mdit-py-plugins' rules drop the text that follows `\\]` on its
line, cannot start a formula right below a paragraph, and take either `$ x $` and `$A and $B` or
neither.
"""

import html
import re
from collections.abc import Sequence
from xml.etree.ElementTree import tostring

from latex2mathml.converter import convert_to_element
from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

_INLINE = re.compile(
    r"""
      \$\$ (?P<dollars> [^`]+? ) \$\$
    | \\\[ (?! [^\W_] (?: [^\W_] | [ ,.-] )* \\\] )           # not escaped brackets: \[see 1\]
           (?P<brackets> [^`]+? ) \\\]
    | \\\( ( [^`]+? ) \\\)
    | \$ (?!\s) ( (?: \\. | [^\\$`] )+ ) (?<![\s/:]) \$ (?![0-9A-Z_{])  # not $5-$10, or $A/$B
    | \$ [ ] (?= \w[ ]\$ | [^$]*[\\^_=+<>(] ) ( [^$`\n]+ ) [ ] \$ (?![\w{])  # not 5 $ or 6 $
    """,
    re.VERBOSE,
)
_CLOSERS = {"$$": "$$", r"\[": r"\]"}
# latex2mathml lays these out only under their other names.
_ENVIRONMENTS = {"aligned": "align*", "gathered": "matrix", "gather": "matrix"}


def formulas_plugin(parser: MarkdownIt) -> None:
    parser.inline.ruler.before("escape", "formula", _inline)
    parser.block.ruler.before("table", "formula", _block, {"alt": ["paragraph"]})
    parser.add_render_rule("formula", _render)


def _inline(state: StateInline, silent: bool) -> bool:
    if not (match := _INLINE.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        token = state.push("formula", "math", 0)
        token.content, token.markup = match[match.lastindex or 0], match[0]
        token.info = "block" if match.lastgroup else "inline"
    state.pos = match.end()
    return True


def _block(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """A formula on lines of its own, which may look like list items or a heading's underline."""
    lines = [_line(state, start)]
    if state.is_code_block(start) or not (closer := _CLOSERS.get(lines[0][:2])):
        return False
    while closer not in lines[-1][2 if len(lines) == 1 else 0 :]:
        if (at := start + len(lines)) >= end or state.isEmpty(at):
            return False
        lines.append(_line(state, at))
    if len(lines) == 1:
        return False
    if not silent:
        state.line = start + len(lines)
        # As a paragraph, so that any text after the closing delimiter is kept.
        state.push("paragraph_open", "p", 1).map = [start, state.line]
        inline = state.push("inline", "", 0)
        inline.content, inline.children = "\n".join(lines), []
        state.push("paragraph_close", "p", -1)
    return True


def _line(state: StateBlock, number: int) -> str:
    return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]]


def _render(_: object, tokens: Sequence[Token], index: int, *rest: object) -> str:
    token = tokens[index]
    latex = re.sub(r"(?<!\\)%", r"\\%", token.content)  # a model means per cent, not a comment
    for name, known in _ENVIRONMENTS.items():
        latex = re.sub(rf"(\\begin|\\end)\{{{name}\*?\}}", rf"\1{{{known}}}", latex)
    try:
        math = convert_to_element(latex, display=token.info)
    except Exception:  # its errors have no common base
        return f"<code>{html.escape(token.markup)}</code>"
    # Its own serializer would turn `\text{<b>}` into a tag. Its tree holds character references.
    for node in math.iter():
        node.text = node.text and re.sub(r"&#x\w+;", lambda m: html.unescape(m[0]), node.text)
    math.set("alttext", token.content.strip())
    return tostring(math, encoding="unicode", short_empty_elements=False)
