"""Loads a tokenizer from Mistral's `tekken.json`, which has no chat template, only a version."""

from pathlib import Path
from typing import Any

from tokenizers.processors import TemplateProcessing

from tercet_engine.checkpoints import transformers_internals
from tercet_engine.checkpoints.text_files import read_json

_VERSIONS = {"v7": 7, "v11": 11, "v13": 13}
_TEMPLATE = """
{%- set roles = messages | map(attribute='role') | list %}
{{- bos_token }}
{%- for message in messages %}
  {%- if message.role == 'system' %}
    {{- '[SYSTEM_PROMPT]' + message.content + '[/SYSTEM_PROMPT]' }}
  {%- elif message.role == 'user' %}
    {%- if tools and 'user' not in (roles[:loop.index0] if version >= 13 else roles[loop.index:]) %}
      {{- '[AVAILABLE_TOOLS]' + tools | tojson + '[/AVAILABLE_TOOLS]' }}
    {%- endif %}
    {{- '[INST]' + message.content + '[/INST]' }}
  {%- elif message.role == 'tool' %}
    {{- '[TOOL_RESULTS]' + (message.tool_call_id + '[TOOL_CONTENT]' if version < 13 else '') }}
    {{- message.content + '[/TOOL_RESULTS]' }}
  {%- else %}
    {%- if message.reasoning_content and thinks %}
      {{- '[THINK]' + message.reasoning_content + '[/THINK]' }}
    {%- endif %}
    {{- message.content or '' }}
    {%- for call in message.tool_calls or [] %}
      {%- set name, arguments = call.function.name, call.function.arguments %}
      {%- if version < 11 %}
        {{- '[TOOL_CALLS][' if loop.first else ', ' }}
        {{- {'name': name, 'arguments': arguments, 'id': call.id} | tojson }}
        {{- ']' if loop.last }}
      {%- else %}
        {{- '[TOOL_CALLS]' + name + ('[CALL_ID]' + call.id if version < 13 else '') }}
        {{- '[ARGS]' + arguments | tojson }}
      {%- endif %}
    {%- endfor %}
    {{- eos_token }}
  {%- endif %}
{%- endfor %}"""


def load_tekken(folder: Path) -> Any:
    """The template is the folder's, or that of mistral-common if it is installed, or ours."""
    stated = read_json(folder / "tokenizer_config.json").get("chat_template")
    path = folder / "tekken.json"
    loaded = transformers_internals.find("convert_tekken_tokenizer")(str(path), stated)
    bos = loaded.bos_token, loaded.bos_token_id
    loaded.backend_tokenizer.post_processor = TemplateProcessing(f"{bos[0]} $A", None, [bos])
    if not loaded.chat_template and (
        version := _VERSIONS.get(read_json(path)["config"]["version"])
    ):
        thinks = "[THINK]" in loaded.get_added_vocab()
        loaded.chat_template = f"{{%- set version, thinks = {version}, {thinks} %}}{_TEMPLATE}"
    return loaded
