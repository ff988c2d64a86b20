"""Checks that a running engine writes and reads back the format of a chat template.

A scripted model says what the template itself writes for a turn. That text comes from transformers,
and not from Tercet's reading of the template. Only if a template writes no calls does the script
use the format that Tercet chose, whose name is then marked with `*`.
"""

import json
import re
import tempfile
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product, takewhile
from pathlib import Path
from typing import Any

import tokenizers
from transformers import PreTrainedTokenizerFast

from tercet_engine import (
    Chat,
    Engine,
    EngineError,
    Piece,
    Sampling,
    Tool,
    ToolCallDelta,
    Tools,
    open_engine,
)
from tercet_engine.formats.known_formats import CALL_FORMATS
from tests.support.scripted import saying, write_model_for

QUESTION = {"role": "user", "content": "What is the weather in Oslo?"}
THOUGHT, ANSWER = "The user wants the weather.", 'It is 3 °C, and "fair".\n\nTake a coat.'
CALLS = [
    ("weather", {"city": 'Oslo, "NO"\n<b>', "days": 2, "metric": True}),
    ("weather_map", {"layers": ["rain", "wind"], "zoom": {"level": 3}}),
]
_ZOOM = {"type": "object", "properties": {"level": {"type": "integer"}}, "required": ["level"]}
_PROPERTIES: dict[str, dict[str, Any]] = {
    "weather": {
        "city": {"type": "string"},
        "days": {"type": "integer"},
        "metric": {"type": "boolean"},
    },
    "weather_map": {"layers": {"type": "array", "items": {"type": "string"}}, "zoom": _ZOOM},
    "pick": {"size": {"type": "string", "enum": ["s", "m"]}, "sure": {"type": "boolean"}},
}
*TOOLS, PICK = (
    Tool(
        name,
        f"Look up the {name}.",
        {
            "type": "object",
            "properties": {key: {**its, "description": key} for key, its in properties.items()},
            "required": [*properties],
        },
    )
    for name, properties in _PROPERTIES.items()
)
THINKS = {"enable_thinking": True}


def turn_with(calls: Sequence[tuple[str, Any]], text: str = "") -> dict[str, Any]:
    listed = [
        {"id": f"call{index:05}", "type": "function", "function": {"name": n, "arguments": a}}
        for index, (n, a) in enumerate(calls)
    ]
    return {"role": "assistant", "content": text, "tool_calls": listed}


class Script:
    """What the template writes for an assistant's turn, after its generation prompt."""

    def __init__(self, folder: Path, tokenizer: tokenizers.Tokenizer) -> None:
        self._theirs = PreTrainedTokenizerFast.from_pretrained(folder)
        self._tokenizer = tokenizer

    def of(self, turn: Mapping[str, Any], tools: Sequence[Tool] = ()) -> str | None:
        """With a thought, if the template writes one or its prompt opens one."""
        prompt = self._render([QUESTION], tools, add_generation_prompt=True)
        thoughts = {"reasoning_content": THOUGHT}, {"thinking": THOUGHT}, {"reasoning": THOUGHT}
        texts = [self._render([QUESTION, {**turn, **thought}], tools) for thought in thoughts]
        whole = next((text for text in texts if THOUGHT in text), texts[0])
        if not (prompt and whole):
            return None
        pairs = zip(*(self._tokenizer.encode(text).ids for text in (prompt, whole)), strict=False)
        shared = [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
        own = whole.removeprefix(self._tokenizer.decode(shared, skip_special_tokens=False))
        last = self._tokenizer.id_to_token(self._tokenizer.encode(prompt).ids[-1])
        if len(last) > 1 and not whole.startswith(prompt):  # an instruction came before that tag
            own = own.removeprefix(last)
        if THOUGHT not in own and (opened := re.search(r"<([\w:]*think)>\s*$", prompt)):
            return f"{THOUGHT}\n</{opened[1]}>" + own.split(f"</{opened[1]}>")[-1]
        return own

    def _render(self, messages: list[Any], tools: Sequence[Tool], **variables: Any) -> str:
        """From the question on. It is empty if the template refuses."""
        definitions = [tool.definition() for tool in tools]
        variables |= THINKS | {"thinking": True, "reasoning_effort": "high"}
        variables |= {"functions": json.dumps(definitions), "datetime": "Jan 01 2026"}
        for given in definitions or None, definitions:
            with suppress(Exception):
                text = self._theirs.apply_chat_template(
                    messages, given, tokenize=False, **variables
                )
                return str(text).partition(QUESTION["content"])[2]
        return ""


class Checks:
    """Each method returns what is wrong, or nothing."""

    def __init__(self, engine: Engine, script: Script, tokenizer: tokenizers.Tokenizer) -> None:
        self._engine, self._script, self._tokenizer = engine, script, tokenizer
        self.own_calls = True
        self._calls, self._calls_text = self._script_calls()

    async def history(self) -> str:
        results = [
            {"role": "tool", "tool_call_id": f"call{index:05}", "content": f"Result{index}"}
            for index in range(2)
        ]
        messages = [
            {"role": "system", "content": "Rule0"},
            QUESTION,
            turn_with([(name, json.dumps(its)) for name, its in CALLS], "Preamble0"),
            *results,
            {"role": "assistant", "content": "Answer0"},
            {"role": "system", "content": "Rule1"},
            {"role": "user", "content": "Question1"},
        ]
        tokens = await self._engine.tokenize(Chat(messages, tools=Tools(TOOLS)))
        prompt = await self._engine.detokenize(tokens)
        wanted = ["Rule0", QUESTION["content"], "Preamble0", "NO", "wind", "Result0", "Result1"]
        wanted += ["Answer0", "Rule1", "Question1", *(tool.description for tool in TOOLS)]
        return ", ".join(f"no {text!r}" for text in wanted if text not in prompt)

    async def answer(self) -> str:
        if not (text := self._script.of({"role": "assistant", "content": ANSWER})):
            return "the template writes no answer"
        # After its turn's last token, a model goes on if nothing stops it.
        last = self._tokenizer.encode(text.rstrip()).ids[-1]
        overrun = "Overrun" * (last in self._tokenizer.get_added_tokens_decoder())
        for tools in Tools(), Tools([replace(tool, strict=True) for tool in TOOLS]):
            reply = await self._reply(Chat([QUESTION], THINKS, tools), text + overrun)
            found, thought = (reply.reasoning, reply.text.strip()), THOUGHT * (THOUGHT in text)
            if found != (thought, ANSWER) or reply.finish_reason != "stop":
                return f"{found}, {reply.finish_reason}{', with a grammar' * bool(tools.offered)}"
        return ""

    async def calls(self) -> str:
        return await self._read_calls(Tools(TOOLS))

    async def grammar(self) -> str:
        """The model's own way of writing calls passes, and a random model is made to call."""
        strict = [replace(tool, strict=True) for tool in TOOLS]
        if problem := await self._read_calls(Tools(strict)):
            return problem
        chat = Chat([QUESTION], tools=Tools([replace(PICK, strict=True)], True, parallel=False))
        for seed in range(3):
            reply = await self._generate(chat, seed=seed, temperature=3, max_thinking_tokens=4)
            found = [json.loads(call.arguments) for call in reply.tool_calls]
            valid = [[{"size": size, "sure": sure}] for size in "sm" for sure in (True, False)]
            if found not in valid or reply.text:
                return f"forced: {reply.parts}"
        return ""

    async def thinking_off(self) -> str:
        text = self._script.of({"role": "assistant", "content": ANSWER}) or ANSWER
        reply = await self._reply(Chat([QUESTION], {"enable_thinking": False}), text)
        return reply.reasoning and f"it reasoned: {reply.reasoning!r}"

    def _script_calls(self) -> tuple[list[Any], str]:
        for calls, write in product([CALLS, CALLS[:1]], [dict, json.dumps]):
            text = self._script.of(turn_with([(name, write(its)) for name, its in calls]), TOOLS)
            if text and all(name in text and [*its][-1] in text for name, its in calls):
                return calls, text
        self.own_calls, chosen = False, CALL_FORMATS.get(str(self._engine.chat_format))
        thought = (self._script.of({"role": "assistant", "content": ANSWER}) or "").partition(
            ANSWER
        )
        return CALLS, thought[0] + chosen.write(CALLS) if chosen else ""

    async def _read_calls(self, tools: Tools) -> str:
        if not self._calls_text:
            return "the template writes no calls to compare with"
        reply = await self._reply(Chat([QUESTION], THINKS, tools), self._calls_text)
        found = [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]
        streamed = "".join(d.arguments for d in reply.deltas if isinstance(d, ToolCallDelta))
        if found != self._calls or reply.text or reply.finish_reason != "tool_calls":
            return f"{reply.parts}, {reply.finish_reason}"
        return (
            ""
            if streamed == "".join(c.arguments for c in reply.tool_calls)
            else "its deltas differ"
        )

    async def _reply(self, chat: Chat, text: str) -> Piece:
        with saying(self._tokenizer, text):
            return await self._generate(chat, temperature=0)

    async def _generate(self, chat: Chat, **sampling: Any) -> Piece:
        async with self._engine.generate(chat, Sampling(max_tokens=900, **sampling)) as stream:
            return Piece.joined([piece async for piece in stream])


CHECKS: Sequence[Callable[[Checks], Awaitable[str]]] = (
    Checks.history,
    Checks.answer,
    Checks.calls,
    Checks.grammar,
    Checks.thinking_off,
)


async def check(template: str) -> tuple[str, dict[str, str]]:
    """The name of its format, and what is wrong, by check."""
    with tempfile.TemporaryDirectory() as name:
        tokenizer = write_model_for(folder := Path(name), template)
        async with open_engine(folder, kv_cache_tokens=32768) as engine:
            checks, problems = Checks(engine, Script(folder, tokenizer), tokenizer), {}
            for method in CHECKS:
                try:
                    problems[method.__name__] = await method(checks)
                except EngineError as error:
                    problems[method.__name__] = str(error)
            chat_format = f"{engine.chat_format}{'' if checks.own_calls else '*'}"
    return chat_format, {name: problem for name, problem in problems.items() if problem}
