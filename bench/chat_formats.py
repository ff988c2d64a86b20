"""Checks the tool calls, reasoning and history of each chat template in a folder.

A scripted model says what the template itself writes for a turn, and the engine must read it back.
A `*` marks a template that writes no calls, for which the script uses the format that Tercet chose.
"""

import logging
from pathlib import Path
from typing import Annotated

import trio
from typer import Argument, BadParameter

from bench.common import cli
from tests.support.template_checks import check


def main(folder: Annotated[Path, Argument(help="It holds the templates, as *.jinja.")]) -> None:
    if not (paths := sorted(folder.glob("*.jinja"))):
        raise BadParameter("that folder has no .jinja file")
    logging.disable(logging.WARNING)
    passed = wrong_answers = 0
    for path in paths:
        chat_format, problems = trio.run(check, path.read_text(encoding="utf-8-sig"))
        print(f"{'FAIL' if problems else 'ok':4} {path.stem:58} {chat_format}", flush=True)
        for name, problem in problems.items():
            print(f"       {name}: {problem:.400}")
        passed, wrong_answers = passed + (not problems), wrong_answers + ("answer" in problems)
    print(f"{passed} of {len(paths)} pass every check; {wrong_answers} fail the answer's")


if __name__ == "__main__":
    cli.run(main)
