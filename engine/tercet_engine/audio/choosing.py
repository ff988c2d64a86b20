"""Chooses a window's next token. Its text comes in segments, each between two timestamps."""

import numpy as np
from numpy.typing import NDArray

from tercet_engine.types.speech import Choice, SpeechTokens, WindowPass

Logits = NDArray[np.float32]


def choose(logits: Logits, window: WindowPass, tokens: SpeechTokens) -> Choice:
    """It changes the logits. The choice depends on no other window."""
    (forced, temperature, seed), done = window.decoding, len(window.output)
    no_speech = 0.0 if done else float(np.exp(logits[tokens.no_speech] - _log_sum_exp(logits)))
    if done < len(forced):
        token = forced[done] or tokens.languages[int(logits[[*tokens.languages]].argmax())]
        return Choice(token, 0.0, no_speech)
    _ban(logits, window.output[len(forced) :], tokens)
    text, timestamps = np.split(logits, [tokens.first_timestamp])
    if _log_sum_exp(timestamps) > text.max():  # no single timestamp may be likely, yet one is due
        text[:] = -np.inf
    scores = logits
    if temperature:
        noise = np.random.default_rng([seed, done]).gumbel(size=len(logits))
        scores = logits + temperature * noise.astype(np.float32)
    token = int(scores.argmax())
    return Choice(token, float(logits[token] - _log_sum_exp(logits)), no_speech)


def _ban(logits: Logits, output: tuple[int, ...], tokens: SpeechTokens) -> None:
    first = tokens.first_timestamp
    logits[[*tokens.suppressed]] = logits[tokens.end + 1 : first] = -np.inf
    if not output:
        logits[:first] = logits[tokens.latest_start + 1 :] = -np.inf
        return
    latest = max(output)
    if output[-1] < first:  # within a segment, which must take some time
        logits[first : latest + 1] = -np.inf
    elif len(output) == 1 or output[-2] >= first:  # one has begun
        logits[first:] = -np.inf
    else:  # one has ended, and the next cannot begin earlier
        logits[: tokens.end] = logits[first:latest] = -np.inf


def _log_sum_exp(logits: Logits) -> float:
    if (highest := logits.max()) == -np.inf:
        return -np.inf
    return float(highest + np.log(np.exp(logits - highest).sum()))
