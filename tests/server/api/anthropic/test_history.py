"""What a Messages request's history and settings do to the prompt."""

import json
import re

from anthropic.types.beta import BetaMessage

from tests.chat_formats import CITY, TEMPLATES, hermes
from tests.server.harness import post, serving

PATH = "/v1/messages"


def user(*content):
    return {"role": "user", "content": content}


def assistant(*content):
    return {"role": "assistant", "content": content}


def system(*content, **fields):
    return {"role": "system", "content": content, **fields}


def tool(name, **fields):
    return {"name": name, "input_schema": CITY, **fields}


def change(kind, name):
    return {"type": f"tool_{kind}", "tool": {"type": "tool_reference", "name": name}}


def use(call_id, result, name="weather", **fields):
    return (
        assistant({"type": "tool_use", "id": call_id, "name": name, "input": {"city": call_id}}),
        user({"type": "tool_result", "tool_use_id": call_id, "content": result, **fields}),
    )


async def prompt_of(agent, *messages, **fields):
    status, reply = await post(agent.port, {"messages": messages, "max_tokens": 1, **fields}, PATH)
    assert status == 200, reply
    agent.reply = BetaMessage.model_validate(reply)
    return agent.last_prompt()


def offered(prompt):
    listed = re.search(r"<\|im_start\|>tools\n(.*?)<\|im_end\|>", prompt)
    return [each["function"]["name"] for each in json.loads(listed[1])] if listed else []


async def test_an_effort_reaches_the_template_from_every_place(
    marked, marked_tokenizer, steps, tmp_path
):
    (template := tmp_path / "t.jinja").write_text("[{{ reasoning_effort }}]" + TEMPLATES["hermes"])
    low, high = ({"output_config": {"effort": effort}} for effort in ("low", "high"))
    async with serving(marked, chat_template=template) as server:
        server.last_prompt = lambda: marked_tokenizer.decode(steps.plans[-1][0].request.prompt)
        for before, fields in [
            ((), high),
            ((), high | {"thinking": {"type": "adaptive"}}),
            ((), high | {"thinking": {"type": "disabled"}}),
            ((), {"reasoning_effort": "high"}),
            ((), {"reasoning": {"effort": "high"}}),
            ((system(**low), {"role": "system", **high}, system("", output_config={})), low),
        ]:
            prompt = await prompt_of(server, *before, user("Go"), **fields)
            assert prompt.startswith("[high]<|im_start|>user")


async def test_omitted_thinking_comes_back_in_its_signature(agent, script):
    ask = {"model": "tiny", "max_tokens": 99, "messages": [user("Go")]}
    ask["thinking"] = {"type": "adaptive", "display": "omitted"}
    script("<think>Plum é.</think>Yes.")
    whole = await agent.anthropic.messages.create(**ask)
    async with agent.anthropic.messages.stream(**ask) as stream:
        streamed = await stream.get_final_message()
    block = whole.content[0].to_dict()
    assert (block["thinking"], streamed.content[0].to_dict()) == ("", block)

    signature = block["signature"]
    for sent, reasoning in [
        (block, "<think>Plum é.</think>"),
        ({"type": "redacted_thinking", "data": signature}, "<think>Plum é.</think>"),
        (block | {"thinking": "Edited."}, "<think>Edited.</think>"),
        *((block | {"signature": bad}, "") for bad in (signature[:-4], "unsigned", "é=", None)),
    ]:
        prompt = await prompt_of(agent, user("Go"), assistant(sent, "Yes."), user("So?"))
        assert f"assistant\n{reasoning}Yes." in prompt


async def test_tools_come_and_go(agent):
    tools = [tool("a"), tool("b"), tool("c", defer_loading=True)]
    inline = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool("d")}}
    found = use("1", [{"type": "tool_reference", "tool_name": "c"}], name="a")
    for history, expected in [
        ((), "ab"),
        ((system(change("removal", "a"), change("addition", "c"), inline),), "bcd"),
        ((system(change("removal", "a"), inline), system(change("addition", "a"))), "abd"),
        ((system(inline), system(change("removal", "d"))), "ab"),
        (found, "abc"),
    ]:
        prompt = await prompt_of(agent, user("Go"), *history, tools=tools)
        assert offered(prompt) == [*expected]
        assert not re.search("cannot take|system", prompt)
    search = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
    assert offered(await prompt_of(agent, user("Go"), tools=[*tools, search])) == [*"abc"]


async def test_the_tools_that_anthropic_defines_are_offered(agent, script):
    tools = [
        {"type": "bash_20250124", "name": "bash", "input_examples": [{"command": "pwd"}]},
        {"type": "text_editor_20250728", "name": "str_replace_based_edit_tool"},
        {"type": "memory_20250818", "name": "memory"},
    ]
    script(hermes("bash", command="ls"))
    prompt = await prompt_of(agent, user("Go"), tools=tools, max_tokens=99)
    assert (offered(prompt), "pwd" in prompt) == ([each["name"] for each in tools], True)
    assert [(b.name, b.input) for b in agent.reply.content] == [("bash", {"command": "ls"})]


async def test_a_summary_stands_in_for_what_came_before_it(agent):
    summary = {"type": "compaction", "content": "Plums.", "tool_changes": [change("removal", "a")]}
    before = user("Old."), system(change("removal", "b"))
    fields = {"system": "Be brief.", "tools": [tool("a"), tool("b")]}
    prompt = await prompt_of(
        agent, *before, assistant("Older.", summary, "Well."), user("So?"), **fields
    )
    assert (offered(prompt), "Old" in prompt) == (["b"], False)
    assert re.search("Be brief.*user\n.*Plums.*assistant\nWell.*So", prompt, re.DOTALL)

    marks = {"type": "compaction", "content": None}, {"type": "fallback", "to": {"model": "m"}}
    plain = await prompt_of(agent, user("Old."), assistant("Well."), user("So?"))
    assert await prompt_of(agent, user("Old."), assistant(*marks, "Well."), user("So?")) == plain


async def test_a_system_message_can_be_for_one_turn(agent):
    first = user("Go"), system("Hurry.", clear_at="next_user_message")
    assert "Hurry." in await prompt_of(agent, *first)
    assert "system" not in await prompt_of(agent, *first, assistant("Well."), user("So?"))


async def test_old_thinking_is_cleared_by_the_turn(agent):
    def thought(text):
        return assistant({"type": "thinking", "thinking": text, "signature": ""})

    history = user("Go"), thought("A"), user("On"), thought("B"), *use("1", "sun"), thought("C")
    turns = {"type": "thinking_turns", "value": 2}
    for edit, expected in [({"keep": "all"}, "ABC"), ({"keep": turns}, "ABC"), ({}, "BC")]:
        edits = {"edits": [{"type": "clear_thinking_20251015", **edit}]}
        prompt = await prompt_of(agent, *history, user("So?"), context_management=edits)
        assert re.findall("<think>(.)", prompt) == [*expected]
    assert agent.reply.context_management.applied_edits[0].cleared_thinking_turns == 1


async def test_old_tool_results_are_cleared_once_the_prompt_is_past_the_trigger(agent):
    history = [user("Go"), *(m for i in range(5) for m in use(f"c{i}", f"r{i}" + " sun" * 30))]
    await prompt_of(agent, *history)
    tokens = agent.reply.usage.input_tokens

    def amount(kind, value):
        return {"type": kind, "value": value}

    due = {"trigger": amount("input_tokens", tokens - 1)}
    for edit, results, inputs in [
        ({}, 5, 5),
        ({"trigger": amount("input_tokens", tokens)}, 5, 5),
        ({"trigger": amount("tool_uses", 5)}, 5, 5),
        (due | {"exclude_tools": ["weather"]}, 5, 5),
        (due | {"clear_at_least": amount("input_tokens", tokens)}, 5, 5),
        ({"trigger": amount("tool_uses", 4), "clear_tool_inputs": ["weather"]}, 3, 3),
        (due | {"keep": amount("tool_uses", 1)}, 1, 5),
    ]:
        edits = {"context_management": {"edits": [{"type": "clear_tool_uses_20250919", **edit}]}}
        prompt = await prompt_of(agent, *history, **edits)
        assert re.findall(r"r(\d)", prompt) == [*"01234"[-results:]]
        assert re.findall(r"c(\d)", prompt) == [*"01234"[-inputs:]]
    [applied], left = agent.reply.context_management.applied_edits, agent.reply.usage.input_tokens
    assert (applied.cleared_tool_uses, applied.cleared_input_tokens) == (4, tokens - left)
    _, count = await post(agent.port, {"messages": history, **edits}, f"{PATH}/count_tokens")
    assert count["input_tokens"] == left


async def test_old_results_are_cleared_by_position_when_their_ids_repeat(agent):
    history = [user("Go"), *(message for n in range(4) for message in use("call_0", f"r{n}" * 20))]
    edit = {"type": "clear_tool_uses_20250919", "trigger": {"type": "tool_uses", "value": 1}}
    prompt = await prompt_of(agent, *history, context_management={"edits": [edit]})
    assert {*re.findall(r"r(\d)", prompt)} == {*"123"}


async def test_choosing_a_deferred_tool_loads_it(agent):
    tools, choice = [tool("later", defer_loading=True)], {"type": "tool", "name": "later"}
    assert "later" in await prompt_of(agent, user("Go"), tools=tools, tool_choice=choice)


async def test_a_result_may_fail_by_its_status(agent):
    assert "Error: no" in await prompt_of(agent, user("Go"), *use("1", "no", status="failed"))


async def test_what_cannot_be_applied_is_refused_by_name(agent):
    mcp = {"type": "tool_addition", "tool": {"type": "mcp_toolset_reference", "server_name": "s"}}
    client_run = "computer_20251124", "browser_toolset_20260801", "wait_20261101"
    for fields, complaint in [
        *(({"tools": [{"type": kind}]}, kind) for kind in client_run),
        ({"tools": [tool("a", allowed_callers=["code_execution_20260120"])]}, "allowed_callers"),
        ({"messages": [user("Go"), system(change("addition", "ghost"))]}, "ghost"),
        ({"messages": [user("Go"), system(mcp)]}, "mcp_toolset_reference"),
        ({"messages": use("1", "soon", status="running")}, "running"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"output_config": {"task_budget": {"type": "tokens", "total": 9}}}, "task_budget"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "compact"),
    ]:
        status, reply = await post(agent.port, {"messages": [user("Go")]} | fields, PATH)
        assert (status, complaint in reply["error"]["message"]) == (400, True), reply
