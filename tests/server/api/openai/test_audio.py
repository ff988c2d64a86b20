"""Speech to text, through OpenAI's SDK."""

import re
from contextlib import asynccontextmanager

import httpx
import numpy as np
import openai
import pytest

from tests.helpers import until
from tests.server.harness import post, serving
from tests.support.client import open_request, read_metrics
from tests.support.speech import SENTENCES, recorded, spoken, word_errors

ROUTE = "/v1/audio/transcriptions"


@pytest.fixture(scope="module")
def sound(whisper):
    return np.concatenate([spoken(each, pause=1) for each in SENTENCES[:2]])


@asynccontextmanager
async def listening(*models, **flags):
    async with serving(*models, **flags) as server:
        url = f"http://127.0.0.1:{server.port}/v1"
        async with openai.AsyncOpenAI(base_url=url, api_key="k", max_retries=0) as client:
            yield server, client.audio


@pytest.mark.filterwarnings("ignore:deprecated")  # as the SDK marks its translations
async def test_every_format_and_a_stream_have_the_same_text(whisper, sound):
    asked = {"model": "tiny", "file": ("wrong.wav", recorded(sound, "webm", "libopus", 48000))}
    async with listening(whisper) as (server, audio):
        create = audio.transcriptions.create
        whole = await create(**asked, response_format="verbose_json")
        assert word_errors(whole.text, " ".join(SENTENCES[:2])) < 0.15
        assert (whole.language, round(whole.duration)) == ("english", round(len(sound) / 16000))
        assert (await create(**asked, language="en")).text == whole.text
        assert await create(**asked, response_format="text") == whole.text + "\n"
        for kind, head, point in ("srt", "1\n", ","), ("vtt", "WEBVTT\n\n", "."):
            cues = await create(**asked, response_format=kind)
            assert cues.startswith(f"{head}00:00:00{point}000 --> 00:00:")
            assert re.findall(r"--> .*\n(.*)", cues) == [s.text.strip() for s in whole.segments]
        *deltas, done = [event async for event in await create(**asked, stream=True)]
        assert "".join(each.delta for each in deltas) == done.text == whole.text
        assert "train" in (await audio.translations.create(**asked)).text
        assert (await read_metrics(server.port))["requests_total"] == 7


async def test_a_refusal_names_its_cause(whisper, tiny, sound):
    file = recorded(sound[:16000])
    flags = {"max_audio_seconds": 5, "max_upload_bytes": 500_000, "max_body_bytes": 10_000}
    async with listening(whisper, tiny, **flags) as (server, audio):
        for fields, status, cause in [
            ({"timestamp_granularities": ["word"]}, 400, "word"),
            ({"include": ["logprobs"]}, 400, "include"),
            ({"response_format": "diarized_json"}, 400, "diarized_json"),
            ({"stream": True, "response_format": "srt"}, 400, "srt"),
            ({"stream": True, "file": b"text"}, 400, "not WAV"),
            ({"file": b""}, 400, "empty"),
            ({"file": recorded(sound)}, 400, "--max-audio-seconds"),
            ({"file": bytes(600_000)}, 413, "--max-upload-bytes"),
            ({"model": str(tiny)}, 400, "cannot transcribe"),
        ]:
            with pytest.raises(openai.APIStatusError, match=cause) as refused:
                await audio.transcriptions.create(**{"model": "tiny", "file": file} | fields)
            assert refused.value.status_code == status
        assert "multipart" in (await post(server.port, {}, ROUTE))[1]["error"]["message"]


async def test_a_hang_up_frees_the_windows(whisper, sound):
    request = httpx.Request("POST", "http://x", files={"file": recorded(np.tile(sound, 40))})
    headers = {"content-type": request.headers["content-type"]}
    async with serving(whisper) as server:
        async with open_request(server.port, ROUTE, request.read(), headers):
            await until(lambda: server.statistics.blocks_held)
        await until(lambda: not server.live_requests)
        assert (server.statistics.blocks_held, server.statistics.prompt_tokens < 4000) == (0, True)
