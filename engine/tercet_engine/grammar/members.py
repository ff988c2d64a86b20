"""Writes the order of an object's members, or of a call's arguments, in any syntax.

llguidance's rules take a parameter of 64 bits. Its low bits count the required members that are
written, and each of the others marks an optional one. No grammar can track many more than that.
"""

from collections.abc import Collection, Container, Mapping, Sequence
from itertools import count

from tercet_engine.grammar.rules import Rules

_BITS = 64


def is_wide(members: Collection[str], required: Container[str]) -> bool:
    """Whether the bits are too few. Unless the schema is strict, a key may then be repeated."""
    ordered = sum(key in required for key in members)
    return ordered.bit_length() + len(members) - ordered > _BITS


def in_any_order(
    rules: Rules,
    members: Mapping[str, str],
    required: Container[str],
    other: str | None,
    separator: str,
    closing: str = '""',
    *,
    strict: bool,
) -> str | None:
    """One member or more, and then `closing`. None if there is no member to write.

    The required keep their order, as a schema may ask for the reasons before the answer. The
    optional come anywhere. Any number of `other`s may come once the required are written.
    """
    ordered = [text for key, text in members.items() if key in required]
    optional = [text for key, text in members.items() if key not in required]
    if not optional:
        more = f"({separator} {other})*" if other else ""
        first = f" {separator} ".join(ordered) or other
        return first and f"{first} {more} {closing}"

    member, rest, low = rules.declare(), rules.declare(), len(ordered).bit_length()
    if_wide = _in_groups if strict else _marked_or_counted
    track = if_wide if is_wide(members, required) else _marked
    options, all_written = track(rules, optional, rest, low)
    options += [
        f"{text} {rest}::incr([0:{low}]) %if eq([0:{low}], {index})"
        for index, text in enumerate(ordered)
    ]
    if_complete = f" %if eq([0:{low}], {len(ordered)})" if ordered else ""
    if other:
        options.append(f"{other} {rest}::_{if_complete}")
    if_any_left = "" if other else f" %if ne(_, {all_written | len(ordered):#x})"
    rules.define(member, " | ".join(options), "::_")
    rules.define(rest, f"{separator} {member}::_{if_any_left} | {closing}{if_complete}", "::_")
    return f"{member}::0x0"


# Each of these gives a rule's options for the optional members, which go on to the rule `rest` and
# use the bits from `low` up, and the value of those bits when no member is left.


def _marked(rules: Rules, members: Sequence[str], rest: str, low: int) -> tuple[list[str], int]:
    options = [
        f"{text} {rest}::set_bit({bit}) %if bit_clear({bit})"
        for bit, text in enumerate(members, low)
    ]
    return options, (2 ** len(members) - 1) << low


def _marked_or_counted(
    rules: Rules, members: Sequence[str], rest: str, low: int
) -> tuple[list[str], int]:
    """Those for which no bit is left are only counted, so none is lost, but one may be repeated."""
    high = _BITS - len(members).bit_length()
    options, all_written = _marked(rules, members[: high - low], rest, low)
    counted, bits = members[high - low :], f"[{high}:{_BITS}]"
    text = rules.rule(" | ".join(counted))
    options.append(f"{text} {rest}::incr({bits}) %if lt({bits}, {len(counted)})")
    return options, all_written | len(counted) << high


def _in_groups(rules: Rules, members: Sequence[str], rest: str, low: int) -> tuple[list[str], int]:
    """They are dealt into groups, and only within its group does each keep its order.

    So none is repeated, and neighbours may still swap. A group's bits hold its last one's number.
    """
    width = next(w for w in count(1) if (_BITS - low) // w * (2**w - 1) >= len(members))
    starts, options, last = range(low, _BITS - width + 1, width), [], {}
    for index, text in enumerate(members):
        start, number = starts[index % len(starts)], index // len(starts) + 1
        others, last[start] = 2**_BITS - 1 ^ (2**width - 1) << start, number << start
        bits = f"[{start}:{start + width}]"
        # Its condition always holds. Without one, llguidance inlines the rule and drops `bit_or`.
        store = rules.rule(f"{rest}::bit_or({last[start]:#x}) %if is_zeros({bits})", "::_")
        options.append(f"{text} {store}::bit_and({others:#x}) %if lt({bits}, {number})")
    return options, sum(last.values())
