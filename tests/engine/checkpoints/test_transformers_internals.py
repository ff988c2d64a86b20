"""After an upgrade of transformers, these say which of its private names has moved."""

import ast
import re
from pathlib import Path

import pytest

import tercet_engine
from tercet_engine import LoadError
from tercet_engine.checkpoints import transformers_internals as internals


@pytest.mark.parametrize("name", internals.MODULES)
def test_each_name_is_where_we_look_for_it(name):
    assert callable(internals.find(name))


def test_a_response_template_has_the_attributes_that_we_read():
    fields = {"content": {}, "thinking": {"open": "<a>", "close": "</a>"}}
    template = internals.ResponseTemplate({"start_anchor": "|", "fields": fields})
    opens, closes = template.delimiters["thinking"]
    assert (opens.search("x<a>").start(), closes.match("</a>").end()) == (1, 4)
    assert template.last_turn("a|b|<a>") == "<a>"
    assert template.streaming_parser("<a>").initial_events[0]["field"] == "thinking"
    assert template.parse("<a>x</a>y", None) == {"thinking": "x", "content": "y"}


def test_a_name_that_has_moved_is_an_error_that_names_it(monkeypatch):
    monkeypatch.setitem(internals.MODULES, "renamed", "modeling_utils")
    with pytest.raises(LoadError, match=r"no renamed in transformers\.modeling_utils"):
        internals.find("renamed")


def private_uses(source):
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.ImportFrom(module=str(name)) | ast.alias(name=name) | ast.Constant(str(name)):
                yield from re.findall(r"^transformers\.\w*", name)
            case ast.Attribute(value=owner, attr=name) if re.match("_[a-z]", name):
                ours = ast.unparse(owner) in ("self", "super()", "view", "os")
                yield from [] if ours or name == "_replace" else [name]


def test_no_other_module_uses_a_submodule_of_transformers_or_a_private_attribute():
    sample = "from transformers.utils import a\nimport transformers.b\nmodel._c()"
    assert [*private_uses(sample)] == ["transformers.utils", "transformers.b", "_c"]
    for path in Path(tercet_engine.__file__).parent.rglob("*.py"):
        if path != Path(internals.__file__):
            assert not [*private_uses(path.read_text())], path
