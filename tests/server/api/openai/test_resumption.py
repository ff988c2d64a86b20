"""A client that loses its stream after any chunk gets exactly the rest."""

import pytest

from tests.chat_formats import hermes
from tests.server.api.openai.test_tools import TOOLS
from tests.server.harness import chat, events, post
from tests.support.transports import CHAT, TEXT, open_socket

LONG_CALL = hermes("weather", city="Llanfairpwllgwyngyll, on Anglesey, in Wales")
CALLS = f"<think>Hm é.</think>One moment.\n{hermes('clock')}\n{LONG_CALL}\n{hermes('clock')}"


def gather(choices):
    """As a client puts chunks together."""
    reply = {"token_ids": [], "text": "", "content": "", "reasoning": "", "calls": {}, "end": None}
    for choice in choices:
        delta = choice.get("delta", choice)
        reply["token_ids"] += choice.get("token_ids", [])
        reply["end"] = choice.get("finish_reason") or reply["end"]
        for field in "text", "content", "reasoning":
            reply[field] += delta.get(field, "")
        for call in delta.get("tool_calls", []):
            assert ("id" in call) == (call["index"] not in reply["calls"])
            text = call["function"].get("name", "") + call["function"]["arguments"]
            reply["calls"][call["index"]] = reply["calls"].get(call["index"], "") + text
    return reply


async def assert_every_cut_resumes(port, body, path=CHAT):
    body |= {"return_token_ids": True}
    chunks = await events(port, body, path)
    choices = [chunk["choices"][0] for chunk in chunks]
    [seed] = {chunk["seed"] for chunk in chunks}
    for cut in range(1, len(choices)):
        again = body | {"seed": seed, "resume_token_ids": gather(choices[:cut])["token_ids"]}
        rest = [chunk["choices"][0] for chunk in await events(port, again, path)]
        assert gather(choices[:cut] + rest) == gather(choices), cut
    return gather(choices), len(choices)


@pytest.fixture
def token_by_token(monkeypatch):
    """Each step waits for its reader, so that there is a chunk to cut at after every token."""
    for module in "lease", "leases":
        monkeypatch.setattr(f"tercet_engine.runtime.{module}.CREDIT", 2)


@pytest.mark.slow
@pytest.mark.parametrize("choice", ["auto", "required"])
async def test_reasoning_and_half_written_calls(token_by_token, agent, script, choice):
    script(CALLS if choice == "auto" else f"<think>Hm.</think>{LONG_CALL}")
    body = chat(tools=TOOLS, tool_choice=choice, max_tokens=200, ignore_eos=False)
    whole, chunks = await assert_every_cut_resumes(agent.port, body)
    assert whole["end"] == "tool_calls"
    assert any("Anglesey" in call for call in whole["calls"].values())
    assert chunks > 20


async def test_a_sampled_completion_with_held_back_text(token_by_token, server):
    stops = [f"{letter}\N{SNOWMAN}" for letter in "etaoin "]
    body = {"prompt": "fox", "max_tokens": 30, "stop": stops, "ignore_eos": True}
    whole, _ = await assert_every_cut_resumes(server.port, body, TEXT)
    assert len(whole["token_ids"]) == 30


async def test_a_websocket_and_a_whole_response_resume_too(server):
    body = chat(seed=None, return_token_ids=True)
    async with open_socket(server.port) as socket:
        await socket.send("a", body)
        deltas = []
        while (message := await socket.receive())["type"] == "delta":
            deltas.append(message)
        token_ids = gather(deltas)["token_ids"]
        body |= {"seed": deltas[0]["seed"], "resume_token_ids": token_ids[:5]}
        await socket.send("b", body)
        text, done = await socket.ending()
    _, whole = await post(server.port, body)
    assert whole["choices"][0]["token_ids"] == token_ids[5:]
    assert whole["choices"][0]["message"]["content"] == text
    assert done["usage"]["completion_tokens"] == 7
    status, refusal = await post(server.port, chat(resume_token_ids=[5]), "/v1/messages")
    assert (status, "resume_token_ids" in refusal["error"]["message"]) == (400, True)


@pytest.mark.parametrize("echo", [False, True])
async def test_text_offsets_go_on_past_held_back_text_and_half_characters(server, echo):
    stops = [f"{letter}\N{SNOWMAN}" for letter in "etaoin "]
    body = {"prompt": "fox é", "max_tokens": 20, "stop": stops, "ignore_eos": True, "seed": 1}
    body |= {"logprobs": 1, "echo": echo, "return_token_ids": True}
    [whole] = (await post(server.port, body, TEXT))[1]["choices"]
    for cut in range(1, 20):
        again = body | {"resume_token_ids": whole["token_ids"][:cut]}
        [rest] = (await post(server.port, again, TEXT))[1]["choices"]
        assert rest["logprobs"] == {name: v[cut - 20 :] for name, v in whole["logprobs"].items()}
