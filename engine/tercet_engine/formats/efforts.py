"""Finds the nearest reasoning effort that a chat template takes, for each that a client may ask."""

import re

from tercet_engine.formats.samples import ASKED, Samples

NO_EFFORTS = ("none", "no_think")
"""Templates' words for not thinking."""
_LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")
_UNKNOWN = "sample_effort"


def nearest_efforts(samples: Samples, source: str) -> dict[str, str]:
    """Empty if the template has no use for an effort, or prints whichever it is given."""
    if "reasoning_effort" not in source:
        return {}
    prompts = {
        word: samples.render([ASKED], **samples.thinking_switch[True] | {"reasoning_effort": word})
        for word in (*NO_EFFORTS, *_LEVELS, _UNKNOWN)
    }
    unknown = prompts.pop(_UNKNOWN)  # it is empty if the template refuses
    known = [word for word, prompt in prompts.items() if prompt not in ("", unknown)]
    if not known or _UNKNOWN in unknown.lower():
        return {}
    if unknown:  # it gives its default, which is an effort too, whether or not it has a name
        others = [word for word, prompt in prompts.items() if prompt == unknown]
        named = [word for word in others if re.search(f"['\"]{word}['\"]", source)]
        known += named or [word for word in ("medium", "high", "low") if word in others][:1]
    # No level turns thinking off. Of two that are as near, `min` takes the higher.
    levels = [level for level in reversed(_LEVELS) if level in known]
    nearest = {
        level: min(levels, key=lambda other: abs(_LEVELS.index(other) - place), default=level)
        for place, level in enumerate(_LEVELS)
    }
    return nearest | {"none": next((w for w in NO_EFFORTS if w in known), nearest["minimal"])}
