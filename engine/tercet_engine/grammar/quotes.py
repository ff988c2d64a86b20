"""Lets a reply quote a call's tags in Markdown code, just where the parser takes them for text.

Each `&` or `~` here is within one line. On a whole text, llguidance would run out of fuel.
"""

import json
from typing import NamedTuple

from tercet_engine.formats.markdown import FENCES, OPEN_SPAN, closing_line, opening_line
from tercet_engine.grammar.rules import Rules

_LINE, _NEWLINE = r"/[^\n]*/", r'"\n"'


class Triggers(NamedTuple):
    """Lark expressions. Each begins with text, outside any code, and goes on to a trigger."""

    call: str
    """The trigger is outside code too, and ends the expression."""
    quote: str
    """It is in code, and the expression ends where that code does."""
    last_quote: str
    """It is in code that no more text follows, closed or not."""


def write_triggers(rules: Rules, trigger: str, markup: str) -> Triggers:
    """`markup` is all that of calls."""
    spelled, tags = json.dumps(trigger), rules.special_tokens_in(markup)

    def to_trigger(text: str) -> str:
        """One of these lazy rules matches at any trigger that is spelled out, so none is passed."""
        ways = [rules.rule(f"{text} {spelled}", "[lazy]")]
        if rules.special_prefixes(trigger):
            ways.append(f"{rules.lexeme(text)} {rules.literal(trigger)}")
        return f"({' | '.join(ways)})"

    def quoted(before: str, code: str) -> str:
        """Up to its last special token, as no lexeme can hold one."""
        return rules.rule(to_trigger(before) + f" ({code} {rules.one_of(tags)})*" * bool(tags))

    def other_line(pattern: str) -> str:
        return rules.lexeme(f"{_LINE} & ~({pattern})")

    openings = {fence: f"/{opening_line(fence)}/" for fence in FENCES}
    closings = {fence: f"/{closing_line(fence)}/" for fence in FENCES}
    inside = {fence: other_line(closings[fence]) for fence in FENCES}
    begun = {f: f"{openings[f]} {_NEWLINE} ({inside[f]} {_NEWLINE})*" for f in FENCES}
    block = rules.lexeme(" | ".join(f"{begun[fence]} {closings[fence]}" for fence in FENCES))
    lines = rules.lexeme(f"(({other_line(' | '.join(openings.values()))} | {block}) {_NEWLINE})*")

    span = quoted(f"{lines} /{OPEN_SPAN}/", "/[^`]*/")
    quotes, last_quotes = [f"{span} /[^`]*`+/"], [f"{span} /[^`]*/"]
    for fence, closing in closings.items():
        later_line = other_line(f"{closing} ({spelled} {_LINE})?")
        code = rules.lexeme(f"{_LINE} ({_NEWLINE} {later_line})*")
        start = quoted(f"{lines} {begun[fence]} {inside[fence]}", code)
        end = f"{_NEWLINE} {closing}"
        quotes.append(f"{start} {rules.lexeme(f'{code} {end} {_NEWLINE}')}")
        last_quotes.append(f"{start} {rules.lexeme(f'{code} ({end})?')}")
    call = to_trigger(f"{lines} ({other_line(f'/{OPEN_SPAN}/')} | {block})")
    return Triggers(call, rules.rule(" | ".join(quotes)), rules.rule(" | ".join(last_quotes)))
