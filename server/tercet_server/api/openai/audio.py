"""OpenAI's speech to text: `POST /v1/audio/transcriptions` and `/v1/audio/translations`."""

import html
import io
import math
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import PlainValidator, model_validator
from quart import Response

from tercet_engine import Segment, Transcript
from tercet_server.api.common.dialect import Dialect, Route
from tercet_server.api.common.fields import AnyCase, Many, OneOrMany, by_name
from tercet_server.api.common.generation import ModelRequest
from tercet_server.api.common.progress import Send, stream_events
from tercet_server.api.common.rendering import SERVER_SENT_EVENTS, Json
from tercet_server.http.errors import invalid, unsupported
from tercet_server.requests.scope import RequestScope

_FRAMING = SERVER_SENT_EVENTS._replace(end="data: [DONE]\n\n")
_OFF = "false", "False", "0", "0.0"
_REFUSED = {
    "include": ("logprobs", ()),
    "known_speaker_names known_speaker_references diarize": ("telling speakers apart", _OFF),
    "keywords hotwords initial_prompt": ("a prompt in a field other than prompt", ()),
    "languages": ("a list of languages", ()),
    "to_language target_language": ("translating into a language other than English", ("en",)),
    "word_timestamps": ("a time for each word", _OFF),
    "translate": ("translating outside /v1/audio/translations", _OFF),
    "beam_size best_of num_beams use_beam_search n": ("beam search", ("1", *_OFF)),
    "top_k top_p min_p seed repetition_penalty presence_penalty frequency_penalty": (
        "a sampling setting other than temperature",
        ("1", "1.0", *_OFF),
    ),
}


def _as_file(value: Any) -> Any:
    if not isinstance(value, io.IOBase):
        raise ValueError("Input should be an uploaded file; with curl, write file=@PATH")
    return value


class AudioRequest(ModelRequest):
    refused = by_name(_REFUSED)

    file: Annotated[Any, PlainValidator(_as_file, json_schema_input_type=bytes)]
    language: str | None = None
    prompt: str = ""
    temperature: float = 0
    response_format: Annotated[Literal["json", "text", "srt", "vtt", "verbose_json"], AnyCase] = (
        "json"
    )
    timestamp_granularities: Annotated[Many[str], OneOrMany] = []
    chunking_strategy: Literal["auto"] = "auto"
    stream: bool = False

    @model_validator(mode="before")
    @classmethod
    def _check_options(cls, form: dict[str, Any]) -> dict[str, Any]:
        if any(name.startswith("chunking_strategy[") for name in form):
            raise unsupported("choosing how the audio is cut", "chunking_strategy", "auto")
        if form.get("response_format") == "diarized_json":
            raise unsupported("diarized_json, which tells speakers apart,", "response_format")
        return form


async def _answer(
    request: AudioRequest, scope: RequestScope, *, translate: bool
) -> Json | Response:
    if other := {*request.timestamp_granularities} - {"segment"}:
        raise unsupported(
            f"the granularity {min(other)!r:.40}", "timestamp_granularities", "segment"
        )

    async def hear(on_segment: Callable[[Segment], None] = lambda segment: None) -> Transcript:
        async with scope.engine(request.common, {"audio": "file"}, task="transcription") as engine:
            options = request.model_dump(include={"language", "prompt", "temperature"})
            return await engine.transcribe(
                request.file, translate=translate, on_segment=on_segment, **options
            )

    async def send_events(send: Send) -> None:
        sent: list[Segment] = []

        def on_segment(segment: Segment) -> None:
            send(
                {
                    "type": "transcript.text.delta",
                    "delta": segment.text if sent else segment.text.lstrip(),
                }
            )
            sent.append(segment)

        send({"type": "transcript.text.done", "text": (await hear(on_segment)).text})

    if not request.stream:
        return _formatted(await hear(), request, translate)
    if request.response_format not in ("json", "text"):
        raise invalid(f"stream gives only text, and not {request.response_format}", "stream")
    return await stream_events(scope, _FRAMING, lambda error: error.body, send_events)


def _formatted(transcript: Transcript, request: AudioRequest, translate: bool) -> Json | Response:
    usage = {"type": "duration", "seconds": math.ceil(transcript.duration)}
    match request.response_format:
        case "json":
            return {"text": transcript.text, "usage": usage}
        case "text":
            return Response(f"{transcript.text}\n", content_type="text/plain; charset=utf-8")
        case "srt":
            cues = (f"{n}\n{_cue(each, ',')}" for n, each in enumerate(transcript.segments, 1))
            return Response("".join(cues), content_type="text/plain; charset=utf-8")
        case "vtt":
            cues = (
                _cue(each, ".", partial(html.escape, quote=False)) for each in transcript.segments
            )
            return Response("WEBVTT\n\n" + "".join(cues), content_type="text/vtt; charset=utf-8")
    return {
        "task": "translate" if translate else "transcribe",
        "language": "english" if translate else transcript.language_name or "",
        "duration": transcript.duration,
        "text": transcript.text,
        "segments": [
            _segment(*each, request.temperature) for each in enumerate(transcript.segments)
        ],
        "usage": usage,
    }


def _segment(index: int, segment: Segment, temperature: float) -> Json:
    names = "start", "end", "text", "avg_logprob", "compression_ratio", "no_speech_prob"
    fields = {name: getattr(segment, name) for name in names}
    place = {"id": index, "seek": round(100 * segment.start)}
    return place | fields | {"tokens": segment.token_ids, "temperature": temperature}


def _cue(segment: Segment, point: str, escape: Callable[[str], str] = str) -> str:
    """Its text is one line, as a blank one or an arrow would begin another cue."""

    def time(seconds: float) -> str:
        whole, milliseconds = divmod(round(1000 * seconds), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{milliseconds:03}"

    text = escape(" ".join(segment.text.split()).replace("-->", "->"))
    return f"{time(segment.start)} --> {time(segment.end)}\n{text}\n\n"


async def transcribe(request: AudioRequest, scope: RequestScope) -> Json | Response:
    """OpenAI's transcriptions."""
    return await _answer(request, scope, translate=False)


async def translate(request: AudioRequest, scope: RequestScope) -> Json | Response:
    """OpenAI's translations, into English."""
    return await _answer(request, scope, translate=True)


AUDIO = Dialect(
    paths=("/v1/audio/",),
    takes_forms=True,
    routes=[
        Route("POST", "/v1/audio/transcriptions", transcribe, AudioRequest),
        Route("POST", "/v1/audio/translations", translate, AudioRequest),
    ],
)
