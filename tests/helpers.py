import inspect

import pytest
import trio

from tercet_engine import Piece, Sampling


def extended(*values, **options):
    """Parameters that only `-m extended` runs."""
    return pytest.param(*values, marks=pytest.mark.extended, **options)


async def until(condition, seconds=30):
    """Wait for something that another thread or process does, and that has no event."""
    with trio.fail_after(seconds):
        while True:
            met = condition()
            if await met if inspect.isawaitable(met) else met:
                return
            await trio.sleep(0.005)


async def together(*functions):
    """Run async functions at once, and return their results in order."""
    results = [None] * len(functions)

    async def run(index):
        results[index] = await functions[index]()

    async with trio.open_nursery() as nursery:
        for index in range(len(functions)):
            nursery.start_soon(run, index)
    return results


class Reply:
    def __init__(self, pieces, usage):
        self.pieces = pieces
        self.usage = usage
        self.text = "".join(piece.text for piece in pieces)
        self.token_ids = [token for piece in pieces for token in piece.token_ids]
        self.logprobs = [logprob for piece in pieces for logprob in piece.logprobs]
        self.parts = Piece.joined(pieces).parts
        self.end = (pieces[-1].finish_reason, pieces[-1].stop_reason)


async def complete(engine, prompt, *, adapter=None, **sampling):
    async with engine.generate(prompt, Sampling(**sampling), adapter=adapter) as stream:
        return Reply([piece async for piece in stream], stream.usage)
