"""A markdown-it plugin that turns LaTeX formulas into MathML. In doubt, text stays as written.

mdit-py-plugins' rule finds `$...$`. Its rules for the other delimiters drop the text that follows a
closing one, and cannot start a formula right below a paragraph.
"""

import html
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from xml.etree.ElementTree import tostring

from latex2mathml.converter import convert_to_element
from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from mdit_py_plugins.dollarmath.index import math_inline_dollar

_DOLLAR_RULE = math_inline_dollar(allow_space=True, allow_digits=True, allow_double=False)
_OTHER_DELIMITERS = re.compile(
    r"""
      \$\$ (?! [^$\\^_=+<>(]* [A-Za-z]{3} [^$\\^_=+<>(]* \$ )  # not words: echo $$ and kill $$
           (?P<dollars> [^`]+? ) \$\$
    | \\\[ (?! [^\W_] (?: [^\W_] | [ ,.-] )* \\\] )           # not escaped brackets: \[see 1\]
           (?P<brackets> [^`]+? ) \\\]
    | \\\( ( [^`]+? ) \\\)
    """,
    re.VERBOSE,
)
# Each is matched at the first of two dollar signs, and shows that they are prices or variables.
_NOT_A_FORMULA = re.compile(
    r"""
      \$ [^$]* `                                          # code
    | \$ (?: \S [^$]* \s | \s [^$]* \S | \s ) \$          # a space on one side: $5 and $6
    | \$ \s (?! \w \s \$ ) [^$\\^_=+<>(]* \$              # 5 $ or 6 $
    | \$ [^$\\]* [\w)] \s+ [A-Za-z]{2,} \s+ \w [^$\\]* \$  # words: $5 or in CA$
    | \$ [^$]* [^$^_\\] [-+=<>/:&@(\[{] \$                # it stops at an operator: $a=$b
    | (?<= [A-Za-z0-9] ) \$ (?! [_^\\] )                  # US$ and 20$, but not 10$^3$
    | \$ \d [^$\\^=]* (?: [,;] \s+ [A-Za-z]{2} | \*\* )     # $20, now 15$
    | \$ (?: [@*?!\#] ["'] | _ [A-Z]{3} )                 # "$@", $_GET
    | \$ (?! [_^\\] ) [^$]* \$ (?! (?:th|st|nd|rd|s) \b ) [A-Za-z0-9_{(]  # $a.$b, but not $n$th
    """,
    re.VERBOSE,
)
_BRACKET = re.compile(r"(?<!\\)[(\[{]|(?<!\\)([)\]}])")
# With the arguments that only say how to lay a formula out.
_COMMAND = re.compile(
    r"""
      \\begin \{ (?:array|alignat\*?) \} \{ [^}]* \}
    | \\ (?:begin|end|color|textcolor|[hv]space\*?|[hv]?phantom) \s* \{ [^}]* \}
    | \\\\ (?: \[ [\d.]+ [a-z]{2} \] )?
    | \\ [A-Za-z]+
    """,
    re.VERBOSE,
)
_INNERMOST_ROWS = re.compile(r"\\begin\{(?:(?!\\begin\{).)*?\\end\{|\\substack\{.*\}", re.DOTALL)
_CLOSERS = {"$$": "$$", r"\[": r"\]"}
# latex2mathml lays these out only under their other names.
_ENVIRONMENTS = {"aligned": "align*", "gathered": "matrix", "gather": "matrix"}


def formulas_plugin(parser: MarkdownIt) -> None:
    parser.inline.ruler.before("escape", "formula", _inline)
    parser.block.ruler.before("table", "formula", _block, {"alt": ["paragraph"]})
    parser.add_render_rule("formula", _render)


def match_formula(state: StateInline) -> tuple[str, str, int] | None:
    """The LaTeX, display and end of a formula at the state's position, which does not move."""
    text, start = state.src, state.pos
    if match := _OTHER_DELIMITERS.match(text, start, state.posMax):
        return match[match.lastindex or 0], "block" if match.lastgroup else "inline", match.end()
    if not _DOLLAR_RULE(state, True):
        return None
    end, state.pos = state.pos, start
    latex = text[start + 1 : end - 1]
    depths = [0, *accumulate(-1 if each[1] else 1 for each in _BRACKET.finditer(latex))]
    is_doubtful = min(depths) < 0 or depths[-1] or _NOT_A_FORMULA.match(text, start, end + 3)
    return None if is_doubtful or end > state.posMax else (latex.strip(), "inline", end)


def _inline(state: StateInline, silent: bool) -> bool:
    if not (found := match_formula(state)):
        return False
    latex, display, end = found
    if not silent:
        token = state.push("formula", "math", 0)
        token.content, token.info, token.markup = latex, display, state.src[state.pos : end]
    state.pos = end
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
    as_written = f"<code>{html.escape(token.markup)}</code>"
    try:
        math = convert_to_element(_prepared(token.content), display=token.info)
    except Exception:  # its errors have no common base
        return as_written
    # Its own serializer would turn `\text{<b>}` into a tag. Its tree holds character references.
    for node in math.iter():
        node.text = node.text and re.sub(r"&#x\w+;", lambda m: html.unescape(m[0]), node.text)
        if node.tag == "mtext" and node.text:
            node.text = re.sub(r"\\([%$&#_{}])", r"\1", node.text)
            node.text = re.sub(r"(?<=\S)\xa0(?=\S)", " ", node.text)
    if _letters(_COMMAND.sub("", token.content)) - _letters("".join(math.itertext())):
        return as_written  # the converter has dropped what it did not understand
    math.set("alttext", token.content.strip())
    return tostring(math, encoding="unicode", short_empty_elements=False)


def _prepared(latex: str) -> str:
    """What a model means, in the form that latex2mathml lays out that way."""
    latex = re.sub(r"(?<!\\)%", r"\\%", latex)  # per cent, not a comment
    for name, known in _ENVIRONMENTS.items():
        latex = re.sub(rf"(\\begin|\\end)\{{{name}\*?\}}", rf"\1{{{known}}}", latex)
    outside = latex = re.sub(r"\\(begin|end)\{equation\*?\}", "", latex)
    while (inner := _INNERMOST_ROWS.sub("", outside)) != outside:
        outside = inner
    if "\\\\" in outside:  # a browser breaks lines only between a table's rows
        rows = "align*" if re.search(r"(?<!\\)&", outside) else "matrix"
        latex = rf"\begin{{{rows}}}{latex}\end{{{rows}}}"
    return latex


def _letters(text: str) -> Counter[str]:
    """And digits. A bold or a double-struck one counts as the plain one."""
    return Counter(filter(str.isalnum, unicodedata.normalize("NFKC", text)))
