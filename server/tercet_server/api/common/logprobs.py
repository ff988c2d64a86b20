"""Logprobs in the shape of OpenAI's chat completions, which other APIs have taken over."""

import math
from collections.abc import Callable, Sequence

from tercet_engine import Logprob
from tercet_server.api.common.rendering import Json


def text_as_name(token: Logprob) -> str:
    return token.token.decode(errors="replace")


def logprobs_json(
    tokens: Sequence[Logprob], name: Callable[[Logprob], str] = text_as_name
) -> list[Json]:
    return [
        {**_entry(token, name), "top_logprobs": [_entry(other, name) for other in token.likeliest]}
        for token in tokens
    ]


def _entry(token: Logprob, name: Callable[[Logprob], str]) -> Json:
    return {
        "token": name(token),
        # Unknown only if a resumed reply is cancelled before its first step.
        "logprob": None if math.isnan(token.logprob) else token.logprob,
        "bytes": list(token.token),
    }
