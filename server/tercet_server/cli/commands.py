"""The `tercet` command."""

import signal
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import trio
import typer

from tercet_engine import leaves
from tercet_server.cli import serve as server
from tercet_server.cli.batch import run_batch
from tercet_server.cli.chat import ChatError, TerminalChat
from tercet_server.cli.flags import GROUPS, SettingsCommand, with_flags
from tercet_server.cli.process import exit_now, fail, fill_standard_streams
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


@command.command(cls=SettingsCommand)
@with_flags(GROUPS)
def serve(**flags: Any) -> None:
    """Serve models. Each flag has a variable too: --max-context is TERCET_MAX_CONTEXT."""
    _run(server.serve, flags)


@command.command(cls=SettingsCommand)
@with_flags(group for group in GROUPS if group not in ("Network and access", "Serving"))
def batch(
    *,
    source: Annotated[Path, typer.Option("--input", "-i", metavar="FILE", help="The requests.")],
    target: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The results.")],
    **flags: Any,
) -> None:
    """Run a batch file in OpenAI's format. A second run goes on where the first stopped."""
    _run(run_batch, flags, source, target)


def _run(function: Callable[..., Awaitable[None]], flags: dict[str, Any], *more: object) -> None:
    given = {name: value for name, value in flags.items() if value not in (None, [])}
    try:
        trio.run(function, read_settings(**given), *more)
    except SettingsError as error:
        fail(str(error))


def _option(name: str, meaning: str) -> Any:
    return typer.Option(envvar=variable_of(name), help=meaning)


@command.command()
def chat(
    prompt: Annotated[
        list[str] | None, typer.Argument(help="Ask this and exit. A - is standard input.")
    ] = None,
    host: Annotated[str, _option("host", "The server's host.")] = _DEFAULTS.host,
    port: Annotated[int, _option("port", "The server's port.")] = _DEFAULTS.port,
    url: Annotated[str | None, _option("url", "The server, in place of host and port.")] = None,
    api_key: Annotated[str | None, _option("api_key", "The server's key.")] = None,
    model: Annotated[str | None, typer.Option(help="Which model, if there are several.")] = None,
    system: Annotated[str | None, _option("system", "A system message.")] = None,
    temperature: Annotated[float, _option("temperature", "0 is greedy.")] = 0.5,
    max_tokens: Annotated[int | None, _option("max_tokens", "The cap on each reply.")] = None,
) -> None:
    """Chat with a running server. Type /help there for its commands."""
    address = url or (f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}")
    options = {"model": model, "temperature": temperature, "max_tokens": max_tokens}
    try:
        terminal = TerminalChat(address, api_key, system, options)
        terminal.ask_once(prompt) if prompt else terminal.run()
    except* (ChatError, UnicodeError) as group:
        fail(str(leaves(group)[0]))
    except* BrokenPipeError:  # as with `| head`
        exit_now(128 + signal.SIGPIPE)


def main() -> None:
    fill_standard_streams()
    command(prog_name="tercet")
