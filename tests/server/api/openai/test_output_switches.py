"""vLLM's output switches, prefixes, and logprobs that line up with the content."""

from tests.chat_formats import hermes
from tests.server.api.openai.test_tools import TOOLS
from tests.server.harness import answer, chat, events, post
from tests.support.transports import TEXT, open_socket

TAG = "<|python_tag|>"


def ask(**fields):
    return chat(**{"max_tokens": 200, "ignore_eos": False, **fields})


def begun(content, **fields):
    return [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": content, **fields}]


async def test_special_tokens_stops_and_reasoning_are_shown_as_asked(agent, script):
    script(f"<think>Hm.</think>a{TAG}b.c")
    shown = {"skip_special_tokens": False, "include_stop_str_in_output": True, "stop": "b."}
    [choice], _ = await answer(agent.port, ask(**shown, include_reasoning=False))
    assert choice["message"] == {"role": "assistant", "content": f"a{TAG}b.", "refusal": None}
    _, message = await post(agent.port, ask(stop_sequences=[TAG]), "/v1/messages")
    assert (message["content"][-1]["text"], message["stop_sequence"]) == ("a", TAG)


async def test_tokens_are_named_by_id_and_the_prompts_are_returned(agent):
    ids = {"return_tokens_as_token_ids": True, "return_token_ids": True, "logprobs": True}
    _, reply = await post(agent.port, chat(**ids, logit_bias={70: 100}, top_logprobs=1))
    [choice], prompt = reply["choices"], [*agent.last_prompt_ids()]
    assert [each["token"] for each in choice["logprobs"]["content"]] == ["token_id:70"] * 12
    assert choice["logprobs"]["content"][0]["top_logprobs"][0]["token"].startswith("token_id:")
    assert choice["token_logprobs"] == [each["logprob"] for each in choice["logprobs"]["content"]]
    chunks = await events(agent.port, chat(**ids))
    assert [chunk.get("prompt_token_ids") for chunk in [reply, *chunks[:2]]] == [prompt] * 2 + [
        None
    ]
    [choice], _ = await answer(agent.port, chat(**ids, prompt=[9, 8]), TEXT)
    assert choice["logprobs"]["tokens"] == [f"token_id:{each}" for each in choice["token_ids"]]
    assert choice["prompt_token_ids"] == [9, 8]


async def test_a_prefix_is_continued_and_may_be_echoed(agent, script):
    script(" a time")
    for flag in "prefix", "partial":
        [choice], _ = await answer(agent.port, ask(messages=begun("Once upon", **{flag: True})))
        assert agent.last_prompt().endswith("assistant\nOnce upon")
        assert choice["message"]["content"] == " a time"
    echoing = ask(messages=begun("Once upon", prefix=True), echo=True)
    [choice], _ = await answer(agent.port, echoing)
    deltas = [chunk["choices"][0]["delta"] for chunk in await events(agent.port, echoing)]
    streamed = "".join(delta.get("content", "") for delta in deltas)
    assert choice["message"]["content"] == streamed == "Once upon a time"
    for messages in begun("", prefix=True), [*begun("Once", prefix=True), *begun("")[:1]]:
        await answer(agent.port, ask(messages=messages))
        assert agent.last_prompt().endswith("Hi<|im_end|><|im_start|>assistant\n")
    for fields in [
        {"messages": begun("Once", prefix=True, role="user")},
        {"messages": begun("", prefix=True, reasoning_content="Hm")},
        {"messages": begun("Once", prefix=True), "add_generation_prompt": True},
    ]:
        status, refusal = await post(agent.port, ask(**fields))
        assert (status, refusal["error"]["param"]) == (400, "messages[1].prefix")


async def test_an_empty_object_asks_for_web_search_too(server):
    status, refusal = await post(server.port, chat(web_search_options={}))
    assert (status, refusal["error"]["param"]) == (400, "web_search_options")


async def test_logprobs_line_up_with_the_content(agent, script):
    script(f"<think>The fox.</think>\n\nThe fox é.\n{hermes('clock')}\nSee the end")
    body = ask(tools=TOOLS, logprobs=True, top_logprobs=2, stop="he end")
    [whole], _ = await answer(agent.port, body)
    tokens, content = whole["logprobs"]["content"], whole["message"]["content"]
    assert (content[:10], content[-5:]) == ("The fox é.", "See t")
    assert b"".join(bytes(token["bytes"]) for token in tokens).decode() == content
    async with open_socket(agent.port) as socket:
        await socket.send("a", body)
        messages = []
        while (message := await socket.receive())["type"] == "delta":
            messages.append(message)
    for choices in messages, [chunk["choices"][0] for chunk in await events(agent.port, body)]:
        logprobs = [choice["logprobs"] for choice in choices if choice.get("logprobs")]
        assert [token for each in logprobs for token in each["content"]] == tokens


async def test_a_cut_reply_keeps_its_held_back_text_apart_only_if_it_can_be_resumed(server):
    [choice], _ = await answer(server.port, chat(logit_bias={70: 100}, max_tokens=1))
    letter = choice["message"]["content"]
    body = chat(logit_bias={70: 100}, stop=letter * 3 + "!", max_tokens=100_000, prompt="a")
    resumable = body | {"return_token_ids": True}
    async with open_socket(server.port) as socket:
        await socket.send("a", resumable)
        while not (delta := await socket.receive())["delta"]["content"]:
            pass
        await socket.send("a", kind="cancel")
        text, done = await socket.ending()
    assert (done["finish_reason"], done["held_back"]) == ("cancelled", {"content": letter * 3})
    assert len(delta["delta"]["content"] + text) == done["usage"]["completion_tokens"] - 3

    _, plain = await post(server.port, body | {"deadline_seconds": 0.5}, TEXT)
    assert plain["choices"][0]["text"] == letter * plain["usage"]["completion_tokens"]
    [cut], _ = await answer(server.port, resumable | {"deadline_seconds": 0.5}, TEXT)
    assert (cut["stop_reason"], cut["held_back"]) == ("deadline", {"text": letter * 3})
    again = {"resume_token_ids": cut["token_ids"], "max_tokens": len(cut["token_ids"]) + 2}
    [rest], _ = await answer(server.port, resumable | again, TEXT)
    assert cut["text"] + rest["text"] == letter * again["max_tokens"]
