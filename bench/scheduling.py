"""What the scheduler and the bridge cost for each sequence in a step, with no model behind them."""

import argparse
import time

import numpy as np
import trio

from tercet_engine import Sampling
from tercet_engine.runtime.bridge import Bridge
from tercet_engine.runtime.commands import Stop
from tercet_engine.scheduler.scheduler import Scheduler
from tercet_engine.types.plan import ChunkResult, Plan, Request, StepResult, Token

CASES = [(16, 0), (64, 0), (256, 0), (16, 1000), (64, 1000), (256, 1000)]
_PROMPT_TOKENS = 256
_STEP_SECONDS = 0.02  # readers get their turns meanwhile, as they do beside a real step


class NoModel:
    """A runner that notes the processor time of the step thread, and of the rest, at each step."""

    def __init__(self, size: int) -> None:
        self.clock: list[tuple[float, float]] = []
        self.all_arrived = False
        self._size = size
        self._plan: Plan = []

    def launch(self, plan: Plan) -> None:
        self._plan = plan
        if len(plan) == self._size and self.all_arrived:
            self.clock.append((time.thread_time(), time.process_time() - time.thread_time()))

    def collect(self) -> StepResult:
        time.sleep(_STEP_SECONDS)
        return {chunk.request.id: ChunkResult([Token(1)]) for chunk in self._plan}

    def discard(self) -> None:
        pass

    def forget(self, request_ids: object) -> None:
        pass


async def seconds_each(size: int, waiting: int, steps: int) -> np.ndarray:
    runner = NoModel(size)
    scheduler = Scheduler(blocks=2**16, block_size=16, step_tokens=2048, max_running=size)
    bridge = Bridge(scheduler, runner, step_timeout=60, overlap=False)

    async def read(index: int) -> None:
        prompt = (index,) * _PROMPT_TOKENS
        request = Request(index, prompt, 3000, frozenset(), Sampling(), seed=0, group=index)
        async with bridge.lease([request]) as lease:
            while len(runner.clock) <= steps:
                await lease.receive()
        nursery.cancel_scope.cancel()
        bridge.post(Stop())

    async with trio.open_nursery() as nursery:
        nursery.start_soon(bridge.run)
        for index in range(size + waiting):
            nursery.start_soon(read, index)
        while bridge.statistics.running + bridge.statistics.waiting < size + waiting:  # noqa: ASYNC110
            await trio.sleep(_STEP_SECONDS)
        runner.all_arrived = True
    return np.subtract(runner.clock[steps], runner.clock[0]) / steps / size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=3, help="the median is reported")
    options = parser.parse_args()
    rounds = [
        [trio.run(seconds_each, *case, options.steps) for case in CASES]
        for _ in range(options.rounds)
    ]
    for (size, waiting), (thread, rest) in zip(CASES, np.median(rounds, 0) * 1e6, strict=True):
        print(f"{size} running, {waiting} waiting: {thread:.1f} us stepping, {rest:.1f} us in Trio")


if __name__ == "__main__":
    main()
