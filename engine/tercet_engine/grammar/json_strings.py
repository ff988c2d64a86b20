"""Rewrites a Lark grammar so that it matches its texts as they are written within a JSON string.

A recursive grammar, or one with `%ignore`, cannot have a newline after a terminal that can match a
quote.
"""

import json
import re
import warnings
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter

from llguidance import regex_to_lark

# Those of a JSON string, with no needless escape, so that a key has one spelling.
CHARACTERS = r'([^"\\\x00-\x1F\x7F]|\\(["\\bfnrt]|u00([01][0-9a-fA-F]|7[fF])))*'

_ESCAPED = '"\\\n\r\t'
_UNESCAPED = r'[^"\\\x00-\x1f]'
_TERMINAL = re.compile(
    r'(?P<comment>(//|#).*)|(?P<string>"(\\.|[^"\\\n])*")|/(?P<regex>(\\.|[^/\\\n])+)/(?P<flags>[a-z]*)'
)
# What a regex matches one character with. The first group is for syntax that only looks like that.
_ATOM = re.compile(
    r"(\(\?[a-zA-Z]*[:)]|\(\?P?<\w+>|\{[\d, ]*\}|[()|*+?^$]|\\[AbBzZ])"
    r"|\[\^?\]?(?:\[:\w+:\]|\\.|[^\]\\])*\]|\\[pPxu]\{\w+\}|\\x\w\w|\\u\w{4}|\\[pP]?.|.",
)
_RULE = re.compile(
    rf'%import.*|"(\\.|[^"\\])*"i?|{_TERMINAL.pattern}|(?P<alias>->\s*\w+)'
    r"|(^[ \t]*[?!]+)?\b(?P<rule>_?[a-z]\w*)(\.\d+)?",
    re.MULTILINE,
)
_IMPORT = re.compile(r"%import\s+common\s*(?:\.(\w+)(?:\s*->\s*(\w+))?|\(([\w\s,]+)\))")
# Those of Lark's common terminals that match a character which JSON escapes.
_COMMON = {
    "LF": r"/\n/",
    "CR": r"/\r/",
    "NEWLINE": r"/(\r?\n)+/",
    "WS": r"/[ \t\r\n]+/",
    "WS_INLINE": r"/[ \t]+/",
    "ESCAPED_STRING": r'/"([^"\\\n]|\\.)*"/',
}


def json_escaped(grammar: str) -> str:
    """Raises a `ValueError` that names a directive which it cannot rewrite."""
    grammar = _TERMINAL.sub(_terminal, _IMPORT.sub(_import, grammar))
    skeleton = _TERMINAL.sub('""', grammar)
    if found := re.search(r"%(json|regex|lark)\b", skeleton):
        raise ValueError(found[0])
    return _as_one_lexeme(grammar) if _is_regular(skeleton) else grammar


def quoted_matches(pattern: str) -> str:
    """A regex for the JSON strings, with their quotes, in which a schema's `pattern` is found."""

    def rewrite(atom: re.Match[str]) -> str:
        if atom[0] in ("^", "$"):
            return '"'
        return atom[1] or _atom(r"[^\n]" if atom[0] == "." else atom[0])

    found = _ATOM.sub(rewrite, regex_to_lark(pattern, "dw"))
    return f'/("{CHARACTERS})?(?:{found})({CHARACTERS}")?/'


def _is_regular(skeleton: str) -> bool:
    """`skeleton` is a grammar without the text of its terminals."""
    if re.search(r"%(?!import)|^\W*\w+\[", skeleton, re.MULTILINE):  # %ignore, or a rule's options
        return False
    _, *pieces = re.split(
        r"^\s*[?!]*(\w+)(?:\.\d+)?\s*:", re.sub(r"->\s*\w+", "", skeleton), flags=re.MULTILINE
    )
    uses = {
        name: re.findall(r"\w+", body) for name, body in zip(pieces[::2], pieces[1::2], strict=True)
    }
    try:
        TopologicalSorter(uses).prepare()
    except CycleError:
        return False
    return True


def _as_one_lexeme(grammar: str) -> str:
    """The lexer never backs up: `/.*/` would take the backslash of the newline after it."""

    def as_terminal(found: re.Match[str]) -> str:
        if found["rule"]:
            return f"RULE_{found['rule'].upper()}"
        return "" if found["alias"] else found[0]

    return f"start: RULE_START\n{_RULE.sub(as_terminal, grammar)}"


def _import(found: re.Match[str]) -> str:
    one, renamed, several = found.groups()
    pairs = [(one, renamed or one)] if one else [(n, n) for n in re.findall(r"\w+", several)]
    return "\n".join(
        f"{alias}: {_COMMON[name]}" if name in _COMMON else f"%import common.{name} -> {alias}"
        for name, alias in pairs
    )


def _terminal(found: re.Match[str]) -> str:
    if found["string"]:
        return json.dumps(_in_json(json.loads(found["string"], strict=False)))
    if not found["regex"]:
        return ""
    dot = r"[\s\S]" if "s" in found["flags"] or "(?s" in found["regex"] else r"[^\n]"
    regex = _ATOM.sub(
        lambda atom: atom[1] or _atom(dot if atom[0] == "." else atom[0]), found["regex"]
    )
    return f"/{regex}/{found['flags']}"


def _atom(atom: str) -> str:
    """Its characters that need no escape, or the escape of one that does."""
    escapes = [re.escape(_in_json(each)) for each in _ESCAPED if _matches(atom, each)]
    if len(atom) == 1 and not escapes:
        return atom
    return f"(?:{'|'.join([f'[{atom}&&{_UNESCAPED}]', *escapes])})"


def _matches(atom: str, character: str) -> bool:
    with suppress(re.error), warnings.catch_warnings(action="ignore"):  # such as \p{L}
        return re.fullmatch(atom, character) is not None
    return False


def _in_json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
