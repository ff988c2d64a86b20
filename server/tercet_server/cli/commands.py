"""The `tercet` command."""

import inspect
from collections.abc import Iterator
from importlib.metadata import version
from typing import Annotated, Any

import trio
import typer
from pydantic.fields import FieldInfo

from tercet_server.cli import serve as server
from tercet_server.cli.chat import ChatError, TerminalChat
from tercet_server.cli.settings import Settings, read_settings, variable_of
from tercet_server.models.settings import SettingsError

_DEFAULTS = Settings.model_construct()

command = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"tercet {version('tercet')}")
        raise typer.Exit


@command.callback()
def tercet(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """An LLM inference server, with OpenAI-compatible HTTP and WebSocket chat."""


def serve(**flags: Any) -> None:
    """Serve models. Each flag has a variable too: --max-context is TERCET_MAX_CONTEXT."""
    given = {name: value for name, value in flags.items() if value not in (None, [])}
    try:
        trio.run(server.serve, read_settings(**given))
    except SettingsError as error:
        server.fail(str(error))


def _serve_parameters() -> Iterator[inspect.Parameter]:
    """A flag for each setting. Values stay strings, so they are parsed as the variables are."""
    for name, field in Settings.model_fields.items():
        many = name == "model" or field.default == []
        declare: Any = typer.Argument if name == "model" else typer.Option
        kind: Any = list[str] if many else str
        described = declare(help=_help(field), metavar=_metavar(name, field))
        if field.annotation in (bool, bool | None):
            kind, described = bool, declare(help=_help(field))
        yield inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[kind | None, described],
        )


def _help(field: FieldInfo) -> str:
    shown = ", ".join(field.default) if isinstance(field.default, list) else field.default
    default = f"  [default: {shown}]" if shown else ""
    return f"{field.description}{default}".replace("`", "")


def _metavar(name: str, field: FieldInfo) -> str:
    if name == "chat_template":
        return "FILE"
    if name == "cache_dir":
        return "DIR"
    if name == "ray":
        return "ADDRESS"
    if name.endswith("timeout"):
        return "SECONDS"
    if name == "special_tokens":
        return "MODE"
    if name in ("quantize", "speculate"):
        return "METHOD"
    return "N" if field.annotation in (int, int | None) else name.rpartition("_")[2].upper()


serve.__signature__ = inspect.Signature(list(_serve_parameters()))  # type: ignore[attr-defined]
serve.__annotations__ = {p.name: p.annotation for p in _serve_parameters()}
command.command()(serve)


def _option(name: str, meaning: str) -> Any:
    return typer.Option(envvar=variable_of(name), help=meaning)


@command.command()
def chat(
    host: Annotated[str, _option("host", "The server's host.")] = _DEFAULTS.host,
    port: Annotated[int, _option("port", "The server's port.")] = _DEFAULTS.port,
    url: Annotated[str | None, _option("url", "The server, in place of host and port.")] = None,
    api_key: Annotated[str | None, _option("api_key", "The server's key.")] = None,
    model: Annotated[str | None, typer.Option(help="Which model, if there are several.")] = None,
    system: Annotated[str | None, _option("system", "A system message.")] = None,
    temperature: Annotated[float, _option("temperature", "0 is greedy.")] = 0.5,
    max_tokens: Annotated[int | None, _option("max_tokens", "The cap on each reply.")] = None,
) -> None:
    """Chat with a running server. Ctrl-C stops a reply, /new starts over, and Ctrl-D quits."""
    address = url or (f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}")
    options = {"model": model, "temperature": temperature, "max_tokens": max_tokens}
    try:
        TerminalChat(address, api_key, system, options).run()
    except ChatError as error:
        server.fail(str(error))


def main() -> None:
    command(prog_name="tercet")
