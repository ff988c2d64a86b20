"""A folder whose tokenizer is only Mistral's `tekken.json`."""

import json
import shutil
from base64 import b64encode

import pytest

from tercet_engine import Chat, Tool, Tools, open_engine
from tercet_engine.checkpoints.gguf.tokenizer import TEKKEN_SPLIT

SPECIAL = [
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "<pad>", "[TOOL_CONTENT]"),
    *("[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[ARGS]", "[CALL_ID]", "[PREFIX]", "[SUFFIX]"),
]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
MESSAGES = [
    {"role": "system", "content": "S"},
    {"role": "user", "content": "U1"},
    {"role": "assistant", "content": "A"},
    {"role": "user", "content": "U2"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "R", "tool_call_id": "abcdefghi"},
]
TOOL = {"name": "f", "description": "F", "parameters": {"type": "object", "properties": {}}}
TOOLS = f"[AVAILABLE_TOOLS]{json.dumps([{'type': 'function', 'function': TOOL}])}[/AVAILABLE_TOOLS]"
FIRST, SECOND = "[INST]U1[/INST]A</s>", "[INST]U2[/INST][TOOL_CALLS]"
WITH_ID = "</s>[TOOL_RESULTS]abcdefghi[TOOL_CONTENT]R[/TOOL_RESULTS]"
# As mistral-common encodes them.
EXPECTED = {
    "v7": FIRST
    + TOOLS
    + SECOND
    + '[{"name": "f", "arguments": {"a": 1}, "id": "abcdefghi"}]'
    + WITH_ID,
    "v11": FIRST + TOOLS + SECOND + 'f[CALL_ID]abcdefghi[ARGS]{"a": 1}' + WITH_ID,
    "v13": TOOLS + FIRST + SECOND + 'f[ARGS]{"a": 1}</s>[TOOL_RESULTS]R[/TOOL_RESULTS]',
}


def write_tekken(folder, version):
    pieces = [*(bytes([byte]) for byte in range(256)), b"th", b"the"]
    sizes = {"default_vocab_size": 20 + len(pieces), "default_num_special_tokens": 20}
    tekken = {
        "config": {
            "pattern": TEKKEN_SPLIT,
            "version": version,
            "num_vocab_tokens": len(pieces),
            **sizes,
        },
        "vocab": [
            {"rank": rank, "token_bytes": b64encode(piece).decode(), "token_str": None}
            for rank, piece in enumerate(pieces)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": text, "is_control": True}
            for rank, text in enumerate(SPECIAL)
        ],
    }
    (folder / "tekken.json").write_text(json.dumps(tekken))


@pytest.mark.parametrize("version", EXPECTED)
async def test_texts_and_chats_are_encoded_as_mistral_does(tiny, tmp_path, version):
    for name in "config.json", "model.safetensors":
        shutil.copy(tiny / name, tmp_path)
    write_tekken(tmp_path, version)
    async with open_engine(tmp_path) as engine:
        assert await engine.tokenize("the[INST]") == [1, 277, 3]
        tokens = await engine.tokenize(Chat(MESSAGES, tools=Tools([Tool(**TOOL)])))
        assert (
            await engine.detokenize(tokens)
            == "<s>[SYSTEM_PROMPT]S[/SYSTEM_PROMPT]" + EXPECTED[version]
        )
        assert engine.tokenizer_info()["chat_format"] != "described"
