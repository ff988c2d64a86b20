"""From a window's tokens to its segments."""

import numpy as np

from tercet_engine.audio.clips import Clip
from tercet_engine.audio.segments import read_window
from tercet_engine.types.speech import Choice, SpeechTokens
from tests.support.speech import RATE

END, FIRST = 1000, 2000
TOKENS = SpeechTokens(END, END + 1, FIRST, FIRST + 50, (), ())


def read(seconds, *parts, logprob=-0.1, no_speech=0.0):
    """A part is a time or a text."""
    clip = Clip(100, np.sin(np.arange(seconds * RATE, dtype=np.float32)), 0)
    ids = [i for p in parts for i in (p.encode() if isinstance(p, str) else [FIRST + int(p * 50)])]
    choices = [Choice(token, logprob, 0) for token in (*ids, END)]
    return read_window(clip, choices, no_speech, TOKENS, lambda own: bytes(own).decode())


def test_a_window_that_loops_is_heard_again_in_halves_and_a_short_one_says_it_once():
    first, second = read(20, 0, " thank you" * 20, 20)
    assert (first.start, second.start + second.seconds) == (100, 120)
    assert first.start + first.seconds == second.start
    assert [each.text for each in read(3, 0, " thank you" * 20, 3)] == [" thank you"]


def test_sound_after_an_unfinished_segment_is_heard_again():
    segment, rest = read(20, 0, " one", 8, 8)
    assert (segment.start, segment.end, segment.text) == (100, 108, " one")
    assert abs(rest.start - 108) < 0.3


def test_unlikely_text_where_the_model_hears_no_speech_is_dropped():
    assert read(3, 0, " you", 3, logprob=-2, no_speech=0.9) == []
