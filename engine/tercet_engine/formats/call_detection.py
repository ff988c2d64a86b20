"""Finds a format of tool calls in the text that a chat template wrote for the sample calls."""

import re

from tercet_engine.formats.markup import INDEX, KEY, NAME, WORD, Splitter
from tercet_engine.formats.samples import ARGUMENTS, NAMES
from tercet_engine.formats.tool_calls import KeywordArguments, ToolCallFormat, XmlArguments

_KEY_A, _KEY_B, _KEY_C, _ = ARGUMENTS
_FIRST, _NUMBER, _, _LAST = map(str, ARGUMENTS.values())
_ID = re.compile(r"call_sampleid(one|two)|\b(?=[0-9a-f]*\d)[0-9a-f]{9}\b")
_ID_AFTER = f', "id": "{WORD}"'
_JSON = re.compile(rf'\{{\s*"{_KEY_A}"\s*:.*"{_LAST}"\s*\}}', re.DOTALL)
_KEYWORDS = re.compile(
    rf"(?P<open>[({{])\s*{_KEY_A}(?P<assign>\s*[=:]\s*)(?P<quote>\S+?){_FIRST}(?P=quote)"
    rf"(?P<separator>\s*,\s*){_KEY_B}.*{_LAST}(?P=quote)\s*(?P<close>[)}}])",
    re.DOTALL,
)


def call_format_of(turn: str, splitter: Splitter) -> ToolCallFormat:
    """For one call or two. It raises `ValueError` if their arguments are in no known syntax."""
    turn = _ID.sub(WORD, turn)
    turn, optional_id = turn.replace(_ID_AFTER, ""), _ID_AFTER * (_ID_AFTER in turn)
    turn = "".join(INDEX if piece in ("0", "1", "2") else piece for piece in splitter.split(turn))
    first, rest = turn.split(NAMES[0], 1)
    one, has_two, two = rest.replace(NAMES[0], NAME).partition(NAMES[1])
    middle, arguments, after = _split_call(one, splitter)
    last = _split_call(two.replace(NAMES[1], NAME), splitter)[2] if has_two else after
    return ToolCallFormat(
        first=first,
        middle=middle,
        between=after if has_two else None,
        last=last,
        arguments=arguments,
        optional_id=optional_id,
    )


def _split_call(
    text: str, splitter: Splitter
) -> tuple[str, XmlArguments | KeywordArguments | None, str]:
    """From after a tool's name: the markup before the arguments, their syntax, and the rest."""
    if found := _JSON.search(text):
        return text[: found.start()], None, text[found.end() :]
    if found := _KEYWORDS.search(text):
        quote = "" if found["quote"] in ('"', "'") else found["quote"]
        brackets = found["open"] + found["close"]
        keywords = KeywordArguments(brackets, found["assign"], found["separator"], quote)
        return text[: found.start()], keywords, text[found.end() :]
    return _split_xml(text, splitter)


def _split_xml(text: str, splitter: Splitter) -> tuple[str, XmlArguments, str]:
    marks = _KEY_A, _FIRST, _KEY_B, _NUMBER, _KEY_C, "(?:true|True)", _LAST
    if not (found := re.fullmatch("(.*?)".join(["", *marks, ""]), text, re.DOTALL)):
        raise ValueError
    head, middle, gap, of_number, _, of_boolean, _, tail = (
        re.sub("|".join(ARGUMENTS), KEY, part) for part in found.groups()
    )
    after = splitter.common_prefix(gap, tail)
    before = splitter.common_suffix(head, gap.removeprefix(after))
    if not (before.strip() and after.strip()):
        raise ValueError
    # Some formats name each value's type.
    pairs = zip(splitter.split(of_number), splitter.split(of_boolean), strict=True)
    json_middle = "".join(one if one == other else WORD for one, other in pairs)
    separator = gap.removeprefix(after).removesuffix(before)
    xml = XmlArguments(
        before, middle, after, separator, None if json_middle == middle else json_middle
    )
    return head.removesuffix(before), xml, tail.removeprefix(after)
