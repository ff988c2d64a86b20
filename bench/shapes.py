"""Writes a checkpoint with a published model's shape and seeded random weights.

Unlike `--random-weights`, the result can be converted for another server.
"""

from pathlib import Path
from typing import Annotated

from typer import Option

from bench.common import cli
from tests.support.launch import DEFAULT_MODEL
from tests.support.shapes import SHAPES, write_shape

Shape = cli.one_of(SHAPES)


def main(
    shape: Shape,
    folder: Path,
    tokenizer: Annotated[str, Option(help="The model to take it from.")] = DEFAULT_MODEL,
    seed: int = 0,
) -> None:
    write_shape(folder, SHAPES[shape], tokenizer, seed)


if __name__ == "__main__":
    cli.run(main)
