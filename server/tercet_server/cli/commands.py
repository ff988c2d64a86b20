"""The `tercet` command."""

import logging
import signal
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import trio
import typer

from tercet_engine import EngineError, Sampling, leaves
from tercet_server.cli import downloads
from tercet_server.cli import serve as server
from tercet_server.cli.batch import run_batch
from tercet_server.cli.chat import ServerChat
from tercet_server.cli.flags import GROUPS, SettingsCommand, with_flags
from tercet_server.cli.process import exit_now, fail, fill_standard_streams
from tercet_server.cli.run import LocalChat
from tercet_server.cli.settings import Settings, read_settings, variable_of
from tercet_server.cli.terminal import TEMPERATURE, ChatError
from tercet_server.models.settings import SettingsError
from tercet_server.telemetry.logs import configure_logging

_DEFAULTS = Settings.model_construct()
_WITHOUT_SERVER = [group for group in GROUPS if group not in ("Network and access", "Serving")]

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
    """An LLM inference server, with OpenAI's, Anthropic's and Ollama's APIs."""


@command.command(cls=SettingsCommand)
@with_flags(GROUPS)
def serve(**flags: Any) -> None:
    """Serve models. Each flag has a variable too: --max-context is TERCET_MAX_CONTEXT."""
    _run(server.serve, flags)


@command.command(cls=SettingsCommand)
@with_flags(_WITHOUT_SERVER)
def batch(
    *,
    source: Annotated[Path, typer.Option("--input", "-i", metavar="FILE", help="The requests.")],
    target: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The results.")],
    **flags: Any,
) -> None:
    """Run a batch file in OpenAI's format. A second run goes on where the first stopped."""
    _run(run_batch, flags, source, target)


def _run(function: Callable[..., Awaitable[None]], flags: dict[str, Any], *more: object) -> None:
    with _errors_as_one_line():
        trio.run(function, _settings(**flags), *more)


def _settings(**flags: Any) -> Settings:
    return read_settings(**{name: v for name, v in flags.items() if v not in (None, [])})


@contextmanager
def _errors_as_one_line() -> Iterator[None]:
    try:
        yield
    except* BrokenPipeError:  # as with `| head`
        exit_now(128 + signal.SIGPIPE)
    except* KeyboardInterrupt:
        exit_now(128 + signal.SIGINT)
    except* (SettingsError, ChatError, EngineError, UnicodeError, PermissionError) as group:
        fail(str(leaves(group)[0]))


def _option(name: str, meaning: str) -> Any:
    return typer.Option(envvar=variable_of(name), help=meaning)


_Prompt = Annotated[
    list[str] | None, typer.Argument(help="Ask this and exit. A - is standard input.")
]
_System = Annotated[str | None, _option("system", "A system message.")]
_MaxTokens = Annotated[int | None, _option("max_tokens", "The cap on each reply.")]
_History = Annotated[bool, _option("history", "Keep what you type, for Up to bring back later.")]
_Names = Annotated[list[str], typer.Argument(metavar="MODEL...", help="ORG/REPO or ORG/REPO:TAG.")]
_CacheDir = Annotated[str | None, typer.Option(metavar="DIR", help="As for `tercet serve`.")]


@command.command()
def chat(
    prompt: _Prompt = None,
    host: Annotated[str, _option("host", "The server's host.")] = _DEFAULTS.host,
    port: Annotated[int, _option("port", "The server's port.")] = _DEFAULTS.port,
    url: Annotated[str | None, _option("url", "The server, in place of host and port.")] = None,
    api_key: Annotated[str | None, _option("api_key", "The server's key.")] = None,
    model: Annotated[str | None, typer.Option(help="Which model, if there are several.")] = None,
    system: _System = None,
    temperature: Annotated[float, _option("temperature", "0 is greedy.")] = TEMPERATURE,
    max_tokens: _MaxTokens = None,
    history: _History = True,
) -> None:
    """Chat with a running server. Type /help there for its commands."""
    address = url or (f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}")
    options = {"model": model, "temperature": temperature, "max_tokens": max_tokens}
    with _errors_as_one_line():
        terminal = ServerChat(address, api_key, system, options)
        terminal.ask_once(prompt) if prompt else terminal.converse(keeps_history=history)


@command.command(cls=SettingsCommand)
@with_flags(
    _WITHOUT_SERVER, but=["model", "served_name", "aliases", "truncate_inputs", "max_body_bytes"]
)
def run(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="As for `tercet serve`.")],
    prompt: _Prompt = None,
    system: _System = None,
    temperature: Annotated[float | None, _option("temperature", "0 is greedy.")] = None,
    max_tokens: _MaxTokens = None,
    history: _History = True,
    **flags: Any,
) -> None:
    """Chat with a model, with no server running. Type /help there for its commands."""
    configure_logging(logging.WARNING)
    with _errors_as_one_line():
        sampling = Sampling(temperature=temperature, max_tokens=max_tokens)
        terminal = LocalChat(_settings(model=[model], **flags), system, sampling)
        terminal.ask_once(prompt) if prompt else terminal.converse(keeps_history=history)
    exit_now(0)


@command.command()
def pull(
    names: _Names,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit.")] = None,
    mmproj: Annotated[str | None, typer.Option(metavar="FILE", help="Or none.")] = None,
) -> None:
    """Download models into the Hugging Face cache, or update them."""
    configure_logging(logging.WARNING)
    with _errors_as_one_line():
        downloads.pull(names, _settings(revision=revision, mmproj=mmproj))


@command.command("list")
def list_(cache_dir: _CacheDir = None) -> None:
    """List the downloaded models, and Ollama's: their sizes, and whether each can be run."""
    configure_logging(logging.ERROR)
    with _errors_as_one_line():
        downloads.show(_settings(cache_dir=cache_dir))


@command.command()
def rm(
    names: _Names,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    cache_dir: _CacheDir = None,
) -> None:
    """Remove downloaded models, and their prepared copies."""
    with _errors_as_one_line():
        downloads.remove(names, _settings(cache_dir=cache_dir), asks=not yes)


def main() -> None:
    fill_standard_streams()
    command(prog_name="tercet")
