"""The Responses API's built-in tools, and the items that change a conversation."""

import json
import re

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.chat_formats import CITY, TEMPLATES, hermes
from tests.server.harness import post, serving

PATH = "/v1/responses"
GO = {"role": "user", "content": "Go"}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
EXITED = {"stdout": "a.txt\n", "stderr": "late", "outcome": {"type": "exit", "exit_code": 2}}
BUILTIN_CALLS = [
    (
        {"type": "shell"},
        {"commands": ["ls", "pwd"]},
        {"action": {"commands": ["ls", "pwd"]}},
        {"type": "shell_call_output", "output": [EXITED, {"outcome": {"type": "timeout"}}]},
        "a.txt\nlate\n[Exit code 2]\n[Timed out]",
    ),
    (
        {"type": "local_shell"},
        {"command": ["ls"]},
        {"action": {"type": "exec", "command": ["ls"], "env": {}}},
        {"type": "local_shell_call_output", "output": "a.txt"},
        "a.txt",
    ),
    (
        {"type": "apply_patch"},
        {"operation": "create_file", "path": "a", "diff": "+b\n"},
        {"operation": {"type": "create_file", "path": "a", "diff": "+b\n"}},
        {"type": "apply_patch_call_output", "status": "completed"},
        "Applied.",
    ),
    (
        {"type": "apply_patch"},
        {"operation": "delete_file", "path": "a", "diff": ""},
        {"operation": {"type": "delete_file", "path": "a"}},
        {"type": "apply_patch_call_output", "status": "failed", "output": "No such file."},
        "Failed.\nNo such file.",
    ),
    (
        {"type": "tool_search", "execution": "client", "parameters": CITY},
        {"city": "Oslo"},
        {"arguments": {"city": "Oslo"}, "execution": "client"},
        {"type": "tool_search_output", "tools": [{"type": "function", "name": "clock"}]},
        "Now among your tools: clock",
    ),
]


def function(name, **fields):
    return {"type": "function", "name": name, **fields}


def update(**tools):
    return {"type": "configuration_update", "tools": tools}


def offered(prompt):
    listed = re.search(r"<\|im_start\|>tools\n(.*?)<\|im_end\|>", prompt)
    return [each["function"]["name"] for each in json.loads(listed[1])] if listed else []


async def create(server, *items, **fields):
    status, reply = await post(server.port, {"input": items, "max_output_tokens": 1} | fields, PATH)
    assert status == 200, reply
    return reply


async def test_a_builtin_tool_has_its_own_items_both_ways(agent, script):
    for tool, arguments, fields, output, result in BUILTIN_CALLS:
        script(said := hermes(name := tool["type"], **arguments))
        ask = {"model": "tiny", "tools": [tool], "parallel_tool_calls": False}
        stream = await agent.openai.responses.create(input="Go", stream=True, **ask)
        *_, added, done, last = [EVENT.validate_python(e.to_dict()) async for e in stream]
        call = done.item.to_dict()
        assert call.items() >= {"type": f"{name}_call", "status": "completed", **fields}.items()
        assert (added.item.id, last.response.output) == (call["id"], [done.item])

        output = output | {"id" if name == "local_shell" else "call_id": call["call_id"]}
        for history, more in [((GO, call), {}), ((), {"previous_response_id": last.response.id})]:
            await create(agent, *history, output, **ask, **more)
            assert f"{said}<|im_end|><|im_start|>tool\n{result}<|im_end|>" in agent.last_prompt()


async def test_a_builtin_tool_can_be_demanded_beside_a_function_of_its_name(agent, script):
    skills = [{"name": "plums", "description": "Jam.", "path": "/skills/plums"}]
    shell = {"type": "shell", "environment": {"type": "local", "skills": skills}}
    ask = {"tools": [function("shell"), shell], "parallel_tool_calls": False}
    script(hermes("builtin.shell", commands=["ls"]))
    only = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "shell"}]}
    for choice in {"type": "shell"}, only:
        reply = await create(agent, GO, **ask, tool_choice=choice, max_output_tokens=99)
        assert Response.model_validate(reply).output[0].action.commands == ["ls"]
    assert "/skills/plums" in agent.last_prompt()


async def test_a_builtin_call_that_is_cut_off_is_not_offered_to_be_run(agent, script):
    script(hermes("shell", commands=["rm -r " + "a/" * 99]))
    stream = await agent.openai.responses.create(
        model="tiny", input="Go", tools=[{"type": "shell"}], max_output_tokens=90, stream=True
    )
    *_, last = [EVENT.validate_python(event.to_dict()) async for event in stream]
    assert (last.response.status, last.response.output) == ("incomplete", [])


async def test_tools_come_and_go_and_stay_so_along_a_chain(agent):
    space = {"type": "namespace", "name": "n", "tools": [function("c"), function("d")]}
    hosted = [{"type": "shell", "environment": {"type": "container_auto"}}, {"type": "tool_search"}]
    tools = [function("a"), function("b", defer_loading=True), space, *hosted]
    c, whole = function("c", namespace="n"), {"type": "namespace", "name": "n"}
    for items, expected in [
        ([], "abcd"),
        ([update(remove=[function("a"), c], add=[{"definition": function("e")}])], "bde"),
        ([update(remove=[whole]), update(add=[{"reference": c}])], "abc"),
        ([update(replace=[{"reference": whole}])], "cd"),
        ([{"type": "additional_tools", "tools": [function("e")]}], "abcde"),
        ([update(replace=[])], ""),
    ]:
        first = await create(agent, GO, *items, tools=tools)
        assert offered(agent.last_prompt()) == [*expected]
        await create(agent, GO, tools=tools, previous_response_id=first["id"])
        assert offered(agent.last_prompt()) == [*expected]
        assert "cannot take" not in agent.last_prompt()
    await create(agent, GO, tools=[*tools[:2], {"type": "tool_search", "execution": "client"}])
    assert offered(agent.last_prompt()) == ["a", "tool_search"]


async def test_an_update_sets_the_effort_and_the_format(
    marked, marked_tokenizer, steps, script, tmp_path
):
    (template := tmp_path / "t.jinja").write_text("[{{ reasoning_effort }}]" + TEMPLATES["hermes"])
    text = {"format": {"type": "json_schema", "name": "n", "schema": {"const": "plum"}}}
    item = {"type": "configuration_update", "reasoning": {"effort": "high"}, "text": text}
    script("<think>Hm.</think>Pear.")
    async with serving(marked, chat_template=template) as server:
        first = await create(server, item, GO)
        fields = {"reasoning": {"effort": "low"}, "max_output_tokens": 50}
        last = await create(server, GO, previous_response_id=first["id"], **fields)
    assert marked_tokenizer.decode(steps.plans[-1][0].request.prompt).startswith("[high]")
    assert last["output"][-1]["content"][0]["text"].strip() == '"plum"'


async def test_reasoning_comes_back_in_its_encrypted_content(agent, script):
    script("<think>Plum.</think>Yes.")
    thought, said = (await create(agent, GO, max_output_tokens=50))["output"]
    bare = {"type": "reasoning", "summary": [], "encrypted_content": thought["encrypted_content"]}
    for item, fields, reasoning in [
        (bare, {}, "<think>Plum.</think>"),
        (bare | {"encrypted_content": "gAAAAAB-another_server"}, {}, ""),
        (thought, {"reasoning": {"context": "current_turn"}}, ""),
    ]:
        await create(agent, GO, item, said, GO, **fields)
        assert f"assistant\n{reasoning}Yes." in agent.last_prompt()


async def test_a_last_assistant_message_can_be_continued(agent, script):
    script("l")
    first = await create(agent, GO, {"role": "assistant", "content": "The sky", "prefix": True})
    assert agent.last_prompt().endswith("assistant\nThe sky")
    await create(agent, GO, previous_response_id=first["id"])
    assert "The skyl<" in agent.last_prompt()


async def test_each_response_of_a_chain_adds_as_many_bytes(agent, script):
    script("A")
    sizes, previous = [], {}
    for _ in range(6):
        previous = {"previous_response_id": (await create(agent, GO, **previous))["id"]}
        sizes.append(agent.state.store.size)
    assert sizes[5] - sizes[4] <= sizes[1] - sizes[0] + 8  # a count of tokens may gain a digit
    assert agent.last_prompt().count("Go") == 6
    with pytest.raises(openai.BadRequestError, match="stream"):
        await agent.openai.responses.retrieve(*previous.values(), stream=True)
    assert await agent.openai.responses.retrieve(*previous.values(), stream=False)


async def test_what_cannot_be_applied_is_refused_by_name(agent):
    video = {"type": "video_read", "execution": "client"}
    whole = {"type": "allowed_tools", "tools": [{"type": "namespace", "name": "n"}]}
    for fields, complaint in [
        *(({"tools": [{"type": kind}]}, kind) for kind in ("computer", "computer_use_preview")),
        ({"tools": [video]}, "video_read"),
        ({"tool_choice": whole}, "namespace"),
        ({"input": [{"type": "compaction", "encrypted_content": "a"}, GO]}, "compaction"),
        ({"input": [GO, {"type": "compaction_trigger"}]}, "compaction"),
        ({"input": [GO, update(add=[{"reference": function("ghost")}])]}, "ghost"),
        ({"input": [GO, update(remove=5)]}, "input[1].tools.remove"),
        ({"context_management": [{"type": "compaction"}]}, "context_management"),
        ({"input": "a " * 40_000, "truncation": "auto"}, "too long"),
        ({"reasoning": {"mode": "pro"}}, "mode"),
        ({"multi_agent": {"enabled": True}}, "multi_agent"),
        ({"prompt_cache_options": {"prewarm": True}}, "prewarm"),
    ]:
        status, reply = await post(agent.port, {"input": "Go"} | fields, PATH)
        assert (status, complaint in reply["error"]["message"]) == (400, True), reply
