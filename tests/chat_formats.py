"""A chat template for each format of tool calls, and a tiny model that has their tokens."""

import json

import tokenizers

from tercet_engine import Tool
from tests.support.tiny_model import write_tiny_model

# As in real vocabularies: some are special, some only added, and the rest are spelled out.
_SPECIAL = ["[TOOL_CALLS]", "[ARGS]", "<|python_tag|>", "<|thought|>", "<|/thought|>"]
_ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<arg_value>", "</arg_value>"]

_VALUE = "{{ value if value is string else value | tojson }}"
_EACH = "{% for key, value in f.arguments.items() %}"
_NINE = "{% if call.id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}"
_CALLS = {
    "hermes": '{{ "\n" if not loop.first }}<tool_call>\n{{ f | tojson }}\n</tool_call>',
    "qwen xml": '{{ "\n" if not loop.first }}<tool_call>\n<function={{ f.name }}>\n'
    + f"{_EACH}<parameter={{{{ key }}}}>\n{_VALUE}\n</parameter>\n"
    + "{% endfor %}</function>\n</tool_call>",
    "glm": '{{ "\n" if not loop.first }}<tool_call>{{ f.name }}\n'
    + f"{_EACH}<arg_key>{{{{ key }}}}</arg_key>\n<arg_value>{_VALUE}</arg_value>\n"
    + "{% endfor %}</tool_call>",
    "glm compact": "<tool_call>{{ f.name }}"
    + f"{_EACH}<arg_key>{{{{ key }}}}</arg_key><arg_value>{_VALUE}</arg_value>"
    + "{% endfor %}</tool_call>",
    "mistral list": _NINE
    + '{{ "[TOOL_CALLS][" if loop.first else ", " }}{{ f | tojson }}{{ "]" if loop.last }}',
    "mistral": _NINE + "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}",
    "llama": "{% if not loop.first %}{{ raise_exception('one call a turn') }}{% endif %}"
    + '{{ {"name": f.name, "parameters": f.arguments} | tojson }}',
}


def template_with(call, opening=""):
    return (
        "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
        "{{ m.content }}"
        "{% for call in m.tool_calls or [] %}{% set f = call.function %}"
        + call
        + "{% endfor %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n"
        + opening
        + "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
    )


TEMPLATES = {name: template_with(call) for name, call in _CALLS.items()}
OPENS_A_THOUGHT = template_with(_CALLS["hermes"], "<think>\n")

_BARE_KEYS = (
    "{% macro write(v) %}{% if v is string %}<|q|>{{ v }}<|q|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, its in v | dictsort %}{{ k }}:{{ write(its) }}{{ ',' if not loop.last }}"
    "{% endfor %}}{% elif v is sequence %}[{% for its in v %}{{ write(its) }}"
    "{{ ',' if not loop.last }}{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
# Formats that no table lists, one of each kind.
UNLISTED = {
    "numbered JSON": template_with(
        "{{ '<|calls_begin|>' if loop.first }}<|call_begin|>fn.{{ f.name }}:{{ loop.index0 }}"
        "<|args|>{{ f.arguments | tojson }}<|call_end|>{{ '<|calls_end|>' if loop.last }}"
    ),
    "a name as the key": template_with(
        "{{ '<|do_start|>[' if loop.first else ', ' }}{{ {f.name: f.arguments} | tojson }}"
        "{{ ']<|do_end|>' if loop.last }}",
        "<think>\n",
    ),
    "Python": template_with(
        "{{ '<|run_start|>[' if loop.first else ', ' }}{{ f.name }}("
        + _EACH
        + "{{ key }}={{ value | tojson if value is string else value }}{{ ', ' if not loop.last }}"
        "{% endfor %}){{ ']<|run_end|>' if loop.last }}"
    ),
    "bare keys": _BARE_KEYS + template_with("<|use>fn:{{ f.name }}{{ write(f.arguments) }}<use|>"),
    "typed XML": template_with(
        '<run tool="{{ f.name }}">\n'
        + _EACH
        + '<set key="{{ key }}" text="{{ (value is string) | tojson }}">{{ value }}</set>\n'
        "{% endfor %}</run>\n"
    ),
    "channels": (
        "{% if tools %}<|start|>tools<|message|>{{ tools | tojson }}<|end|>{% endif %}"
        "{% for m in messages %}{% if m.role != 'assistant' %}"
        "<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% continue %}{% endif %}"
        "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>"
        "{% endif %}{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
        "<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
        "{{ f.arguments | tojson }}<|call|>{% else %}"
        "<|start|>assistant<|channel|>final<|message|>{{ m.content }}"
        "{{ '<|return|>' if loop.last and not add_generation_prompt else '<|end|>' }}"
        "{% endif %}{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
        "{# <|constrain|> #}"
    ),
}

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = Tool("weather", "Get the weather.", CITY)
CLOCK = Tool("clock")


def hermes(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def write_marked_model(folder, template=TEMPLATES["hermes"], **tokenizer_config):
    write_tiny_model(folder, vocab_size=350)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(_SPECIAL)
    tokenizer.add_tokens(_ADDED)
    tokenizer.save(str(folder / "tokenizer.json"))
    path = folder / "tokenizer_config.json"
    config = json.loads(path.read_text()) | {"chat_template": template, **tokenizer_config}
    path.write_text(json.dumps(config))
    return folder
