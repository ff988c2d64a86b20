"""Every name in `released.toml` is still there, and is used in the same way."""

import ast
import inspect
import operator
import tomllib
from pathlib import Path

import pytest
import typer
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

import tercet_engine
import tercet_server
from bench.client import fetch
from tercet_server.application import create_routes
from tercet_server.cli import commands, serve
from tests.server.harness import answer, chat, serving

RELEASED = tomllib.loads(Path(__file__).with_name("released.toml").read_text())
PYTHON = RELEASED["python"]


def find(name):
    return operator.attrgetter(name)(tercet_engine)


@pytest.mark.parametrize("package", [tercet_engine, tercet_server], ids=lambda p: p.__name__)
def test_each_package_exports_its_names(package):
    assert set(PYTHON[package.__name__]) <= {n for n in package.__all__ if hasattr(package, n)}


@pytest.mark.parametrize("text", PYTHON["signatures"], ids=lambda text: text.partition("(")[0])
def test_every_call_that_was_valid_means_the_same(text):
    name, _, rest = text.partition("(")
    old, signature = ast.parse(f"def f({rest}: pass").body[0].args, inspect.signature(find(name))
    positional = [each.arg for each in old.args]
    required = positional[: len(positional) - len(old.defaults)]
    names = positional + [each.arg for each in old.kwonlyargs]
    assert signature.bind(*positional).arguments == {each: each for each in positional}
    signature.bind(*required)
    signature.bind(**dict.fromkeys(names))
    defaults = map(ast.literal_eval, old.defaults + old.kw_defaults)
    for each, default in zip(names[len(required) :], defaults, strict=True):
        assert default is ... or signature.parameters[each].default == default, each


async def test_properties_attributes_and_the_bases_of_errors(tiny):
    for name in PYTHON["properties"]:
        assert isinstance(find(name), property), name
    for name, bases in PYTHON["error_bases"].items():
        assert set(bases) <= {base.__name__ for base in find(name).__mro__}, name
    async with tercet_engine.open_engine(tiny) as engine:
        assert [name for name in PYTHON["engine_attributes"] if not hasattr(engine, name)] == []


@pytest.mark.parametrize("flag", RELEASED["serve"])
def test_each_flag_of_serve_has_its_default_and_its_variable(flag, monkeypatch):
    variable, default, value = RELEASED["serve"][flag]
    seen = []

    async def record(settings):
        seen.append(getattr(settings, variable.removeprefix("TERCET_").lower()))

    monkeypatch.setattr(serve, "serve", record)
    given = [value] if flag == "MODEL" else [flag] if value == "true" else [flag, value]
    for arguments, setting in ([], None), (given, None), ([], value):
        result = CliRunner().invoke(
            commands.command, ["serve", *arguments], env={variable: setting}
        )
        assert result.exit_code == 0, result.output
    by_default, by_flag, by_variable = seen
    assert str(by_default).removesuffix(".0") == default
    assert by_flag == by_variable != by_default


def test_each_flag_of_chat_has_its_default_and_its_variable():
    options = typer.main.get_command(commands.command).commands["chat"].params
    found = {flag: [each.envvar or "", str(each.default)] for each in options for flag in each.opts}
    assert RELEASED["chat"].items() <= found.items()


def test_each_route_is_served():
    rules = list(create_routes().url_map.iter_rules())
    served = {f"{'WS' if r.websocket else m} {r.rule}" for r in rules for m in r.methods}
    assert set(RELEASED["http"]["routes"]) <= served


async def test_each_field_of_a_body_is_read_and_each_metric_is_reported(tiny):
    async with serving(tiny) as server:
        await answer(server.port, chat())
        document = await (await fetch(server.port, "/openapi.json")).json()
        text = (await (await fetch(server.port, "/metrics")).read()).decode()
    for bodies in RELEASED["http"]["bodies"]:
        for route in bodies["routes"]:
            content = document["paths"][route]["post"]["requestBody"]["content"]
            name = content["application/json"]["schema"]["$ref"].rpartition("/")[2]
            assert set(bodies["fields"]) <= set(
                document["components"]["schemas"][name]["properties"]
            )
    metrics = {
        family.name: [family.type, *sorted({label for s in family.samples for label in s.labels})]
        for family in text_string_to_metric_families(text)
    }
    assert RELEASED["metrics"].items() <= metrics.items()
