"""Translates Ollama's chat templates, which are in Go's syntax, into Jinja."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from tercet_engine.checkpoints import transformers_internals
from tercet_engine.checkpoints.ollama.store import Modelfile
from tercet_engine.types.errors import one_line

logger = logging.getLogger(__name__)

_STRING = r'"(?:[^"\\]|\\.)*"|`[^`]*`'
_ACTION = re.compile(rf"\{{\{{(-\s)?(/\*.*?\*/|(?:{_STRING}|[^\"`])*?)(\s-)?\}}\}}", re.DOTALL)
_TOKEN = re.compile(rf"{_STRING}|[(|]|\)[\w.]*|[^\s()|]+")
_ASSIGNMENT = re.compile(r"(\$\w+)(?:\s*,\s*(\$\w+))?\s*(:?=)(.*)", re.DOTALL)
_FIELDS = {"Thinking": "reasoning_content", "ToolName": "name", "ID": "id"}
_OPERATORS = {"ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "and": "and", "or": "or"}
# By their name and number of arguments.
_FUNCTIONS = {
    ("not", 1): "not {}",
    ("len", 1): "({} or '') | length",
    ("index", 2): "{}[{}]",
    ("slice", 2): "{}[{}:]",
    ("slice", 3): "{}[{}:{}]",
    ("json", 1): "{} | tojson(separators=(',', ':'))",
    ("currentDate", 0): "strftime_now('%Y-%m-%d')",
    ("yesterdayDate", 0): "yesterday(*strftime_now('%Y %m %d').split() | map('int'))",
    ("toTypeScriptType", 1): "typescript({})",
}

_MACROS = """
{% macro show(x) %}{% if x is mapping or (x is sequence and x is not string and x is defined) %}
{{ x | tojson(separators=(',', ':')) }}{% elif x is not none %}{{ x }}{% endif %}{% endmacro %}
{% macro typescript(x) %}{% for kind in ([x.type] if x.type is string else x.type or ['any']) %}
{{ '' if loop.first else ' | ' }}
{{ {'integer': 'number', 'array': 'any[]', 'object': 'Record<string, any>'}.get(kind, kind) }}
{% endfor %}{% endmacro %}
{% macro yesterday(y, m, d) %}
{% set ends = [31, 31, 29 if y % 4 == 0 else 28, 31, 30, 31, 30, 31, 31, 30, 31, 30] %}
{{ '%d-%02d-%02d' % ((y, m, d - 1) if d > 1 else (y - (m == 1), (m - 1) or 12, ends[m - 1])) }}
{% endmacro %}
{% set thinking = {'think': enable_thinking | default(true), 'think_level': reasoning_effort,
 'is_think_set': enable_thinking is defined or reasoning_effort is defined} %}
"""
_BY_MESSAGE = """
{% set system = messages | selectattr('role', 'eq', 'system') | map(attribute='content') %}
{{ run(dict(thinking, messages=messages, tools=tools, system=system | join('\\n\\n'))) }}
"""
# An older template is for one exchange. The last is cut where its response would begin.
_BY_EXCHANGE = """
{% set turn = namespace(system='', prompt='') %}
{% for message in messages %}{% if message.role == 'assistant' %}
{{ run(dict(thinking, system=turn.system, prompt=turn.prompt, response=message.content)) }}
{% set turn.system = '' %}{% set turn.prompt = '' %}
{% elif message.role == 'system' %}{% set turn.system = turn.system ~ message.content %}
{% else %}{% set turn.prompt = (turn.prompt ~ '\\n\\n' if turn.prompt else '') ~ message.content %}
{% endif %}{% endfor %}
{% if messages[-1].role != 'assistant' %}
{% set last = dict(thinking, system=turn.system, prompt=turn.prompt, response='\\ufdef') %}
{{ run(last).rsplit('\\ufdef', 1)[0] }}{% endif %}
"""
_SAMPLE = {"Marker1": "user", "Marker2": "assistant", "Marker3": "user"}


def choose_template(own: str | None, modelfile: Modelfile) -> str | None:
    """The GGUF file's own knows more of tools and images, so it is kept if it lacks nothing."""
    source = modelfile.template
    if source is None:
        return own
    problem = "Ollama's own code writes this model's prompts"
    if re.sub(r"\s", "", source) not in ("", "{{.Prompt}}"):
        try:
            translated = to_jinja(source)
            opening, turns = _sample(translated)
        except Exception as error:  # a template is a program, and can raise anything
            problem = f"Ollama's template cannot be used: {one_line(error)}"
        else:
            with suppress(Exception):
                its_opening, its_turns = _sample(own or translated)
                return own if own and its_turns == turns and its_opening >= opening else translated
            return translated
    elif own:
        return own
    instead = "the GGUF file's is used" if own else "give the model's own with --chat-template"
    logger.warning("%s; %s", problem, instead)
    return own


def to_jinja(source: str) -> str:
    """Raises a `ValueError` for what it cannot translate."""
    by_message = ".Messages" in source
    if not (by_message or ".Response" in source):
        source += "{{ .Response }}"
    body = "".join(_Translator().run(source))
    run = f"{{% macro run(root) %}}{{% set ns = namespace() %}}{body}{{% endmacro %}}"
    return (_MACROS + run + (_BY_MESSAGE if by_message else _BY_EXCHANGE)).replace("\n", "")


def _sample(template: str) -> tuple[set[str], str]:
    """The words that it writes before a chat's first message, and all that follows them."""
    messages = [{"role": role, "content": text} for text, role in _SAMPLE.items()]
    render = transformers_internals.find("render_jinja_template")
    ends = dict.fromkeys(["bos_token", "eos_token"], "")
    text = render([messages], chat_template=template, add_generation_prompt=True, **ends)[0][0]
    start = text.index("Marker1")
    return {*re.findall(r"\w+", text[:start])}, "".join(text[start:].split())


class _Block(NamedTuple):
    ending: str
    dot: str
    variables: dict[str, str]


class _Translator:
    """Each variable becomes an attribute of one namespace, as Jinja's loops hide assignments."""

    def __init__(self) -> None:
        self._blocks, self._count = [_Block("", "root", {"$": "root"})], 0

    def run(self, source: str) -> Iterator[str]:
        start, trims = 0, False
        for action in [*_ACTION.finditer(source), None]:
            text = source[start : action and action.start()]
            text = text.lstrip() if trims else text
            if text := text.rstrip() if action and action[1] else text:
                yield f"{{{{ {_literal(text)} }}}}"
            if action:
                start, trims = action.end(), bool(action[3])
                yield self._action(action[2].strip())
        if len(self._blocks) > 1:
            raise ValueError("an {{ end }} is missing")

    def _action(self, text: str) -> str:
        keyword, rest = re.split(r"(?<=[a-z])\b|$", text, maxsplit=1)
        if text.startswith("/*"):
            return ""
        if keyword in ("break", "continue"):
            return f"{{% {keyword} %}}"
        if keyword in ("else", "end"):
            if len(self._blocks) == 1:
                raise ValueError(f"an {{{{ {keyword} }}}} has no block")
            ending = self._blocks.pop().ending
            if keyword == "end":
                return ending
            if not rest.strip():
                self._blocks.append(_Block(ending, self._blocks[-1].dot, {}))
                return "{% else %}"
            opening = self._action(rest.strip())  # `else if`, or `else with`
            self._blocks[-1] = self._blocks[-1]._replace(ending=self._blocks[-1].ending + ending)
            return "{% else %}" + opening
        if keyword in ("if", "with", "range"):
            return self._open(keyword, rest.strip())
        if not (assignment := _ASSIGNMENT.fullmatch(text)):
            return f"{{{{ show({self._pipeline(text)}) }}}}"
        name, _, operator, value = assignment.groups()
        value = self._pipeline(value)
        if operator == ":=":
            self._blocks[-1].variables[name] = self._new_name()
        return f"{{% set {self._operand(name)} = {value} %}}"

    def _open(self, keyword: str, text: str) -> str:
        assignment = _ASSIGNMENT.fullmatch(text)
        names = [*filter(None, assignment.group(1, 2))] if assignment else []
        value = self._new_name()
        given = self._pipeline(assignment[4] if assignment else text)
        opening = f"{{% set {value} = {_as_collection(given) if keyword == 'range' else given} %}}"
        if keyword != "range":
            dot = value if keyword == "with" else self._blocks[-1].dot
            self._blocks.append(_Block("{% endif %}", dot, dict.fromkeys(names, value)))
            return f"{opening}{{% if {value} %}}"
        key, item = f"key{self._count}", self._new_name()
        variables = dict(zip(reversed(names), (item, key), strict=False))
        self._blocks.append(_Block("{% endfor %}", item, variables))
        keys = f"({value} | sort if {value} is mapping else range(({value} or '') | length))"
        return f"{opening}{{% for {key} in {keys} %}}{{% set {item} = {value}[{key}] %}}"

    def _pipeline(self, text: str) -> str:
        return self._commands(iter(_TOKEN.findall(text)))

    def _commands(self, tokens: Iterator[str]) -> str:
        """Up to the end, or to a closing parenthesis with any fields that follow it."""
        function, operands, piped = "", list[str](), list[str]()
        for token in tokens:
            if token.startswith(")"):
                return _call(function, operands + piped) + _fields(token[1:])
            if token == "|":
                function, operands, piped = "", [], [_call(function, operands + piped)]
            elif token == "(":
                operands.append(self._commands(tokens))
            elif token[0].isalpha() and token not in ("true", "false", "nil"):
                if function or operands:
                    operands.append(_call(token, []))
                else:
                    function = token
            else:
                operands.append(self._operand(token))
        return _call(function, operands + piped)

    def _operand(self, token: str) -> str:
        if token[0] in '"`':
            return _literal(json.loads(token, strict=False) if token[0] == '"' else token[1:-1])
        if re.fullmatch(r"-?\d+|true|false|nil", token):
            return token.replace("nil", "none")
        name = token.partition(".")[0]
        scopes = (block.variables for block in reversed(self._blocks) if name in block.variables)
        if name and not (scope := next(scopes, None)):
            raise ValueError(f"{name!r:.40} is not defined")
        return (scope[name] if name and scope else self._blocks[-1].dot) + _fields(
            token[len(name) :]
        )

    def _new_name(self) -> str:
        self._count += 1
        return f"ns.v{self._count}"


def _call(function: str, arguments: list[str]) -> str:
    if not function and len(arguments) == 1:
        return arguments[0]
    if function == "eq" and len(arguments) > 1:
        return f"(({arguments[0]} | default('')) in [{', '.join(arguments[1:])}])"
    if function in _OPERATORS and len(arguments) > 1:
        each = [f"({x} | default(''))" for x in arguments] if function == "ne" else arguments
        return "(" + f" {_OPERATORS[function]} ".join(each) + ")"
    if function == "print" and arguments:
        return "(" + " ~ ".join(f"show({each})" for each in arguments) + ")"
    if function == "printf" and arguments and re.fullmatch(r'"([^%]|%[svd%])*"', arguments[0]):
        shown = "".join(f"show({each}), " for each in arguments[1:])
        return f"({arguments[0]}.replace('%v', '%s').replace('%d', '%s') % ({shown}))"
    if function in ("len", "index") and arguments:
        arguments[0] = _as_collection(arguments[0])
    if (form := _FUNCTIONS.get((function, len(arguments)))) is None:
        raise ValueError(f"the function {function!r:.40} is not supported")
    return f"({form.format(*arguments)})"


def _as_collection(value: str) -> str:
    """In Go, a property's type is always a list."""
    is_type = value.endswith('["type"]')
    return f"([{value}] if {value} is string else {value} or [])" if is_type else value


def _fields(path: str) -> str:
    """Go's names for the fields of messages and tools are, but for their case, OpenAI's."""
    names = (_FIELDS.get(name) or re.sub(r"\B(?=[A-Z])", "_", name) for name in path.split("."))
    return "".join(f"[{_literal(name.lower())}]" for name in names if name)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
