"""`tercet pull`, `list` and `rm`, and the models of `tercet serve --all`."""

import sys
from collections.abc import Iterator, Sequence

import structlog
import typer
from rich.filesize import decimal

from tercet_engine import Download, LoadError, ModelInfo, find_downloads, list_downloads, pull_model
from tercet_server.cli.settings import Settings
from tercet_server.cli.terminal import printable
from tercet_server.models.settings import SettingsError

logger = structlog.get_logger(__name__)


def runnable_downloads(settings: Settings) -> Iterator[tuple[str, ModelInfo]]:
    for download in list_downloads():
        try:
            yield download.name, download.inspect(settings.for_later_model())
        except LoadError as error:
            logger.info("not offered", model=download.name, reason=str(error))


def pull(names: Sequence[str], settings: Settings) -> None:
    """huggingface_hub draws a bar for each file."""
    for name in names:
        print(f"pulling {name}", file=sys.stderr)
        model, info = pull_model(name, settings)
        command = "run" if info.task == "chat" else "serve"
        print(f"{model} is downloaded ({decimal(info.file_bytes)}); next: tercet {command} {model}")


def show(settings: Settings) -> None:
    """A row at a time, as each takes a moment to check."""
    downloads = list_downloads()
    width = max([len("MODEL"), *(len(each.name) for each in downloads)])
    row = f"{{:{width}}}  {{:>9}}  {{:>9}}  {{}}".format
    print(row("MODEL", "SIZE", "PREPARED", "RUNS"))
    for download in downloads:
        try:
            runs = f"yes: {download.inspect(settings).task}"
        except LoadError as error:
            runs = f"no: {error}"
        prepared = decimal(size) if (size := _prepared_bytes(download, settings)) else "-"
        print(printable(row(download.name, decimal(download.size), prepared, runs)), flush=True)
    if not downloads:
        print("`tercet pull MODEL` downloads one.", file=sys.stderr)


def remove(names: Sequence[str], settings: Settings, *, asks: bool) -> None:
    found = {each.name: each for name in names for each in find_downloads(name)}.values()
    for each in found:
        prepared = f"its prepared copy ({decimal(_prepared_bytes(each, settings))})"
        if each.delete_files:
            print(f"{each.name}: its files ({decimal(each.size)}) and {prepared}")
        else:
            print(f"{each.name}: only {prepared}; `ollama rm {each.name}` removes its files")
    if asks and not _is_confirmed():
        raise SettingsError("nothing was removed; --yes removes without asking")
    for each in found:
        each.remove(settings)
    print("removed")


def _is_confirmed() -> bool:
    try:
        return typer.confirm("Other programs share the Hugging Face cache. Remove?")
    except typer.Abort:
        return False


def _prepared_bytes(download: Download, settings: Settings) -> int:
    return sum(path.stat().st_size for path in download.prepared_files(settings))
