"""A replica whose steps take `STEP_SECONDS`. With `SCRIPTED` set, they compute nothing.

A request's seed can make its step crash, or hang.
"""

import os
import socket
import threading
import time
from typing import NoReturn

from tercet_engine import replica
from tercet_engine.distributed.children import inherit
from tercet_engine.runtime.runner import ModelRunner
from tercet_engine.types.plan import ChunkResult, Plan, StepResult, Token

CRASHES, HANGS = 666, 667


def work(*connections: socket.socket) -> NoReturn:
    real_launch, plans = ModelRunner.launch, list[Plan]()

    def launch(self: ModelRunner, plan: Plan) -> None:
        for chunk in plan:
            if len(chunk.output) >= 3 and chunk.request.sampling.seed == CRASHES:
                os._exit(1)
            if chunk.request.sampling.seed == HANGS:
                threading.Event().wait()
        time.sleep(float(os.environ["STEP_SECONDS"]))
        if "SCRIPTED" in os.environ:
            plans.append(plan)
        else:
            real_launch(self, plan)

    def collect(self: ModelRunner) -> StepResult:
        plan = plans.pop()
        chunks = {c.request.id: ChunkResult([Token(299)]) for c in plan.chunks if c.samples}
        return StepResult(chunks, [299] * len(plan.decodes.requests))

    ModelRunner.launch = launch
    if "SCRIPTED" in os.environ:
        ModelRunner.collect = collect
    replica.work(*connections)


if __name__ == "__main__":
    work(*inherit())
