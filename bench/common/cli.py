"""Makes a benchmark's command line from the parameters of its `main`."""

import sys
from collections.abc import Callable, Iterable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

Rounds = Annotated[int, typer.Option(min=1, help="How many times each run is repeated.")]
ServerFlags = Annotated[list[str] | None, typer.Argument(help="Other flags go to the server.")]


def one_of(names: Iterable[str]) -> Any:
    """The type of a parameter that takes one of these strings."""
    return StrEnum("Choice", {name: name for name in names})


class _Command(TyperCommand):
    """Lets a list's values follow one flag, as in `--workloads single batch`.

    Typer needs the flag before each value. A flag with no value gives a list of one empty string.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        takes_list = {flag: option.multiple for option in self.params for flag in option.opts}
        words, flag = [], None
        for word, following in zip(args, [*args[1:], None], strict=False):
            if word.startswith("-"):
                flag = word if takes_list.get(word) else None
                if flag and (following is None or following.partition("=")[0] in takes_list):
                    word += "="
            elif flag and words[-1] != flag:
                words.append(flag)
            words.append(word)
        return super().parse_args(ctx, words)


def run(main: Callable[..., None], *, server_flags: bool = False) -> None:
    """The help is the module's docstring. With `server_flags`, `main` takes `ServerFlags`."""
    module = main.__globals__
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    settings = {"ignore_unknown_options": server_flags, "help_option_names": ["-h", "--help"]}
    app.command(cls=_Command, help=module["__doc__"], context_settings=settings)(main)
    app(sys.argv[1:], prog_name=f"python -m bench {Path(module['__file__']).stem}")
