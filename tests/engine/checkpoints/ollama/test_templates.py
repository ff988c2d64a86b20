"""Go's templates, translated. The expected texts are those that Ollama 0.24 renders."""

from datetime import date, timedelta
from types import SimpleNamespace

import pytest
from transformers.utils import chat_template_utils

from tercet_engine.checkpoints.ollama.templates import to_jinja
from tercet_engine.checkpoints.transformers_internals import find

CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer", "description": "é"}}}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "", "parameters": SCHEMA}}]
MESSAGES = [
    {"role": "system", "content": "S"},
    {"role": "user", "content": "{{ U1 }}"},
    {"role": "assistant", "content": "A"},
    {"role": "user", "content": "U2"},
]
WITH_CALL = [MESSAGES[1], {"role": "assistant", "content": "", "tool_calls": [CALL]}]
WITH_CALL += [{"role": "tool", "content": "2"}]
CASES = [
    (
        "{{ if .System }}<{{ .System }}> {{ end }}Q: {{ .Prompt }}\nA: {{ .Response }}.\n",
        MESSAGES,
        "<S> Q: {{ U1 }}\nA: A.\nQ: U2\nA: ",
    ),
    ('{% raw %} "\\n" {#{{ .Prompt -}}  \n ]', MESSAGES[-1:], '{% raw %} "\\n" {#U2]'),
    (
        "{{- range $i, $_ := .Messages }}\n"
        "{{- $last := eq (len (slice $.Messages $i)) 1 }}\n"
        '{{- if or (eq .Role "user") (eq .Role "system") }}[{{ .Content }}]'
        "{{ if $last }}>{{ end }}\n"
        '{{- else if eq .Role "assistant" "model" }}({{ .Content }}{{ if not $last }}){{ end }}\n'
        "{{- end }}\n{{- end }}",
        MESSAGES,
        "[S][{{ U1 }}](A)[U2]>",
    ),
    (
        "{{ $at := -1 }}{{/* the last user's }} */}}{{ range $i, $m := .Messages }}"
        '{{ if ne $m.Role "user" }}{{ continue }}{{ end }}{{ $at = $i }}{{ end }}'
        "{{ with .System }}{{ . }}{{ else }}none{{ end }} {{ (index .Messages $at).Content }}"
        '{{ if and (gt $at 2) (le (.Messages | len) 4) }}{{ "\\t}}" }}{{ `\\t` }}{{ end }}',
        MESSAGES,
        "S U2\t}}\\t",
    ),
    (
        "{{ range .Tools }}{{ range $name, $p := .Function.Parameters.Properties }}"
        "{{ $name }}: {{ toTypeScriptType $p }} {{ json $p }}{{ end }}{{ end }}"
        "{{ range .Messages }}|{{ .Content }}{{ .Thinking }}{{ range .ToolCalls }}"
        "{{ .Function.Name }}{{ .Function.Arguments }}{{ end }}{{ end }}",
        WITH_CALL,
        'a: number {"type":"integer","description":"é"}|{{ U1 }}|add{"a":1}|2',
    ),
]


@pytest.mark.parametrize(("source", "messages", "expected"), CASES)
def test_it_renders_as_in_ollama(source, messages, expected):
    render = find("render_jinja_template")
    assert render([messages], tools=TOOLS, chat_template=to_jinja(source))[0][0] == expected


@pytest.mark.parametrize(
    "source", ["{{ if .System }}", "{{ end }}", "{{ $x }}", '{{ template "a" }}', "{{ .A .B }}"]
)
def test_what_it_cannot_translate_is_an_error(source):
    with pytest.raises(ValueError, match=r"missing|no block|not defined|not supported"):
        to_jinja(source)


@pytest.mark.parametrize("today", ["2028-03-01", "2027-03-01", "2027-01-01", "2027-07-10"])
def test_types_are_lists_and_text_and_dates_are_formatted(today, monkeypatch):
    source = (
        "{{ range .Messages }}{{ end }}{{ range .Tools }}"
        "{{ range .Function.Parameters.Properties }}{{ len .Type }} {{ index .Type 0 }} "
        "{{ range .Type }}{{ . }}{{ end }}{{ end }}{{ end }} "
        '{{ print "a" 1 }} {{ printf "%s=%d" "b" 2 }} {{ yesterdayDate }}'
    )
    day, render = date.fromisoformat(today), find("render_jinja_template")
    monkeypatch.setattr(chat_template_utils, "datetime", SimpleNamespace(now=lambda: day))
    text = render([MESSAGES], tools=TOOLS, chat_template=to_jinja(source))
    assert text[0][0] == f"1 integer integer a1 b=2 {day - timedelta(1)}"
