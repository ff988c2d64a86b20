"""Speech to text, on real weights."""

from functools import partial

import numpy as np
import pytest
import trio

from tercet_engine import BlockingEngine, InvalidRequestError, open_engine
from tests.helpers import together, until
from tests.support.speech import RATE, SENTENCES, recorded, silence, spoken, word_errors, words


@pytest.fixture(scope="module")
def engine(whisper):
    with BlockingEngine(whisper) as engine:
        assert engine._thread.engine.backend.startswith("cpu")
        yield engine


@pytest.fixture(scope="module")
def meeting(whisper):
    return recorded(np.concatenate([spoken(each) for each in SENTENCES]))


def test_a_long_recording_loses_and_repeats_no_words(engine, meeting):
    heard, said = engine.transcribe(meeting), " ".join(SENTENCES)
    assert (heard.language, heard.duration > 60) == ("en", True)
    assert word_errors(heard.text, said) < 0.12
    assert abs(len(words(heard.text)) - len(words(said))) <= 3
    times = [time for each in heard.segments for time in (each.start, each.end)]
    assert times == sorted(times)
    assert heard.duration - 2 < times[-1] <= heard.duration


def test_silence_and_noise_give_no_text_and_do_not_shift_the_times(engine):
    hiss = np.random.default_rng(0).normal(0, 0.02, 35 * RATE)
    for quiet in silence(35), hiss, hiss[: RATE - 1000]:
        assert engine.transcribe(recorded(quiet)).text == ""
    late = engine.transcribe(
        recorded(np.concatenate([silence(47), spoken(SENTENCES[0], pause=20)]))
    )
    assert word_errors(late.text, SENTENCES[0]) < 0.2
    assert 46.5 < late.segments[0].start < 47.5


@pytest.mark.parametrize("pause", [3, 15, 22])
def test_a_short_answer_after_a_pause_is_heard_at_its_time(engine, pause):
    first = spoken(SENTENCES[0], pause=pause)
    heard = engine.transcribe(recorded(np.concatenate([first, spoken("Yes, thank you.")])))
    assert words(heard.text)[-2:] == ["thank", "you"]
    assert max(each.end - each.start for each in heard.segments) < 10


def test_the_language_is_detected_or_given_and_a_prompt_is_only_text(engine):
    french = recorded(spoken("Bonjour, je voudrais un café et un verre d'eau, merci.", "fr-fr"))
    assert engine.transcribe(french).language == "fr"
    assert engine.transcribe(french, language="German").language == "de"
    plain = engine.transcribe(french, language="fr-CA")
    assert engine.transcribe(french, language="fr", translate=True).text != plain.text
    before = engine.statistics().prompt_tokens
    engine.transcribe(french, language="fr", prompt="<|endoftext|>")
    assert engine.statistics().prompt_tokens - before > 1500 + 5
    with pytest.raises(InvalidRequestError, match="this model knows"):
        engine.transcribe(french, language="klingon")
    with pytest.raises(InvalidRequestError, match="transcribes speech, and cannot generate"):
        engine.generate("a")


async def test_a_transcript_does_not_depend_on_its_batch(whisper, engine):
    files = [recorded(spoken(each)) for each in SENTENCES[:4]]
    alone = [engine.transcribe(file) for file in files]
    async with open_engine(whisper, max_running=3, threads=1) as other:
        assert await together(*(partial(other.transcribe, file) for file in files)) == alone
        assert other.statistics().steps < other.statistics().generated_tokens


async def test_a_cancel_frees_the_windows_within_two_steps(whisper, meeting):
    async with open_engine(whisper) as engine:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(partial(engine.transcribe, meeting, language="en"))
            await until(lambda: engine.statistics().running > 1)
            steps = engine.statistics().steps
            nursery.cancel_scope.cancel()
        after = engine.statistics()
        assert (after.blocks_held, after.waiting, after.steps <= steps + 2) == (0, 0, True)


@pytest.mark.parametrize("options", [{"quantize": "int8"}, {"isolate": True}], ids=str)
def test_it_runs_quantized_and_in_a_worker(whisper, forked_workers, options):
    with BlockingEngine(whisper, **options) as engine:
        assert (
            word_errors(engine.transcribe(recorded(spoken(SENTENCES[1]))).text, SENTENCES[1]) < 0.2
        )
