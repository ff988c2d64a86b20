"""Recordings that espeak-ng speaks, for the tests and the benchmark of speech to text."""

import io
import re
import subprocess

import av
import numpy as np

RATE = 16000
SENTENCES = [
    "The morning train was late again, so we walked to the office.",
    "Please put the green folder on the table near the window.",
    "My sister wants to buy a small house close to the river.",
    "After dinner the children played in the garden until it was dark.",
    "The doctor said that he should drink more water every day.",
    "We need another week to finish the report for the customer.",
    "Nobody knew why the lights in the old library were still on.",
    "She opened the letter slowly and began to read it to her father.",
    "The weather will be cold tomorrow, with some rain in the evening.",
    "If you have any questions, you can call me later this afternoon.",
    "They were talking about music when the telephone started to ring.",
    "A good teacher always listens before giving an answer.",
    "The market is open every morning, and it sells fresh bread and fruit.",
    "He forgot his keys, and had to wait outside for an hour.",
    "Our company will move to a larger building early next year.",
    "It is important to check the numbers before you sign the contract.",
]


def spoken(text, voice="en-us", pause=0.0):
    """Mono samples at `RATE`, and then so many seconds of silence."""
    command = ["espeak-ng", "--stdout", "-v", voice, "-s", "150", text]
    wav = subprocess.run(command, capture_output=True, check=True).stdout
    return np.concatenate([decoded(wav), silence(pause)])


def silence(seconds):
    return np.zeros(round(seconds * RATE), np.float32)


def decoded(data):
    resampler = av.AudioResampler("flt", "mono", RATE)
    with av.open(io.BytesIO(data)) as container:
        frames = [*container.decode(audio=0), None]
    return np.concatenate([each.to_ndarray()[0] for f in frames for each in resampler.resample(f)])


def recorded(samples, container="wav", codec="pcm_s16le", rate=RATE, layout="mono"):
    """A file's contents."""
    frame = av.AudioFrame.from_ndarray(samples[None].astype(np.float32), "flt", "mono")
    frame.sample_rate = RATE
    with av.open(file := io.BytesIO(), "w", container) as output:
        stream = output.add_stream(codec, rate, layout=layout)
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def words(text):
    return re.findall(r"[\w']+", text.lower())


def word_errors(heard, said):
    """The edit distance in words, over the words that were said."""
    row = range(len(expected := words(said)) + 1)
    for count, word in enumerate(words(heard), 1):
        above, row = row, [count]
        for at, other in enumerate(expected):
            row.append(min(above[at] + (word != other), above[at + 1] + 1, row[at] + 1))
    return row[-1] / len(expected)
