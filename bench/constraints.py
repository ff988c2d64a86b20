"""Measures structured output's overhead: the batch workload with and without a JSON schema."""

import argparse
import statistics
from dataclasses import replace

import trio
from transformers import AutoTokenizer

from bench.common.completions import Endpoint
from bench.common.workloads import BATCH, SAMPLING, WARM_UP, random_words
from tests.support.launch import DEFAULT_MODEL, SERVE, launch

_PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "born": {"type": "integer", "minimum": 1900, "maximum": 2030},
        "role": {"enum": ["author", "editor", "reader"]},
        "note": {"type": "string"},
    },
    "required": ["name", "born", "role", "note"],
    "additionalProperties": False,
}
# No reply can finish 50 items, so both workloads generate the same number of tokens.
SCHEMA = {"type": "array", "items": _PERSON, "minItems": 50}
CONSTRAINED = replace(BATCH, name="constrained", sampling={**SAMPLING, "guided_json": SCHEMA})


async def measure(port: int, model: str, rounds: int) -> None:
    write, complete = random_words(AutoTokenizer.from_pretrained(model)), Endpoint(port).complete
    await WARM_UP.run(complete, write)
    ratios = []
    for turn in range(rounds):
        loads = [BATCH, CONSTRAINED][:: -1 if turn % 2 else 1]
        speeds = {load.name: (await load.run(complete, write)).speed for load in loads}
        ratios.append(speeds["constrained"] / speeds["batch"])
        print(f"free {speeds['batch']:.1f} tokens/s, constrained {speeds['constrained']:.1f}")
    print(f"constrained / free, median: {statistics.median(ratios):.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with launch([*SERVE, options.model]) as server:
        trio.run(measure, server.port, options.model, options.rounds)


if __name__ == "__main__":
    main()
