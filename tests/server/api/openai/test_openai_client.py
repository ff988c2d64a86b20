"""The official SDK, against a real process with a real model."""

import math
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from transformers import AutoTokenizer

# The SDK has deprecated text completions, which evaluation tools still use.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ANSWER = "The capital of France is Paris."


def test_the_model_card(client, smol):
    [card] = client.models.list().data
    assert (card.id, card.max_model_len, card.backend[:4]) == (smol, 8192, "cpu-")
    assert client.models.retrieve(smol) == card
    with pytest.raises(openai.NotFoundError, match=smol):
        client.chat.completions.create(model="gpt-4o", messages=QUESTION)


def test_a_whole_chat_reply(client, smol, smol_folder):
    reply = client.chat.completions.create(model=smol, messages=QUESTION, temperature=0)
    ChatCompletion.model_validate(reply.to_dict())
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (ANSWER, "stop")
    prompt = AutoTokenizer.from_pretrained(smol_folder).apply_chat_template(
        QUESTION, add_generation_prompt=True
    )
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        len(prompt["input_ids"]),
        8,
    )
    again = client.chat.completions.create(model=smol, messages=QUESTION, max_tokens=1)
    assert again.usage.prompt_tokens_details.cached_tokens == 32


def test_a_stream_has_each_role_and_ending_once_and_usage_last(client, smol):
    options = {"n": 2, "temperature": 0, "stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(
        model=smol, messages=QUESTION, stream=True, **options
    )
    assert (last.choices, last.usage.completion_tokens) == ([], 16)
    for chunk in chunks:
        ChatCompletionChunk.model_validate(chunk.to_dict())
        assert (chunk.id, chunk.usage) == (last.id, None)
    for index in range(2):
        choices = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        nothing = [None] * (len(choices) - 1)
        assert [choice.delta.role for choice in choices] == ["assistant", *nothing]
        assert [choice.finish_reason for choice in choices] == [*nothing, "stop"]
        assert "".join(choice.delta.content or "" for choice in choices) == ANSWER


def test_many_streams_at_once(client, smol):
    def ask(_):
        with client.chat.completions.stream(model=smol, messages=QUESTION, temperature=0) as stream:
            return stream.get_final_completion().choices[0].message.content

    with ThreadPoolExecutor(24) as pool:
        assert list(pool.map(ask, range(24))) == [ANSWER] * 24


def test_chat_logprobs(client, smol):
    reply = client.chat.completions.create(
        model=smol, messages=QUESTION, temperature=0, max_tokens=7, logprobs=True, top_logprobs=5
    )
    tokens = reply.choices[0].logprobs.content
    assert b"".join(bytes(token.bytes) for token in tokens).decode() == ANSWER
    for token in tokens:
        assert (token.token, token.logprob) == (
            token.top_logprobs[0].token,
            token.top_logprobs[0].logprob,
        )
        assert len(token.top_logprobs) == 5
        assert 0.5 < sum(math.exp(other.logprob) for other in token.top_logprobs) <= 1.0001


def test_text_completions_take_text_token_ids_and_lists_of_either(client, smol, smol_folder):
    texts = ["1, 2, 3, 4,", "a, b, c, d,"]
    token_ids = AutoTokenizer.from_pretrained(smol_folder)(texts)["input_ids"]
    for prompt, expected in [
        (texts[0], [" 5,"]),
        (token_ids[0], [" 5,"]),
        (texts, [" 5,", " e,"]),
        (token_ids, [" 5,", " e,"]),
    ]:
        reply = client.completions.create(
            model=smol, prompt=prompt, temperature=0, stop=[" 6, 7, 8", " f"], max_tokens=20
        )
        assert [choice.text for choice in reply.choices] == expected


def test_a_streamed_completion_holds_back_a_stop_and_has_logprobs(client, smol):
    request = {"model": smol, "prompt": "1, 2, 3, 4,", "temperature": 0, "logprobs": 2}
    chunks = list(client.completions.create(**request, stop=" 6, 7, 8", stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == " 5,"
    assert chunks[-1].choices[0].stop_reason == " 6, 7, 8"
    logprobs = client.completions.create(**request, max_tokens=3).choices[0].logprobs
    assert (logprobs.tokens, logprobs.text_offset) == ([" ", "5", ","], [0, 1, 2])
    assert [max(top.values()) for top in logprobs.top_logprobs] == logprobs.token_logprobs


def test_characters_that_span_tokens_stream_whole(client, smol):
    request = {"model": smol, "prompt": "漢字🚀" * 6, "temperature": 0, "max_tokens": 24}
    whole = client.completions.create(**request, stop="🚀漢字🚀").choices[0].text
    chunks = client.completions.create(**request, stop="🚀漢字🚀", stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole == "漢字"


@pytest.mark.parametrize("stream", [False, True])
def test_an_overflow_is_a_400_that_libraries_recognise(client, smol, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        client.completions.create(model=smol, prompt=" a" * 9000, stream=stream)
    assert caught.value.code == "context_length_exceeded"
    for phrase in "prompt is too long", "9000 tokens", "maximum context length is 8192 tokens":
        assert phrase in caught.value.message
    assert "exceeds the context window" in caught.value.message
