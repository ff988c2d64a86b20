"""What the GPU check's measuring stages share: their sizes, their clock and their results."""

import json
import os
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import torch

from tercet_kernels.capture import Capture


class Stage:
    """In a rehearsal it runs at toy sizes on the CPU, and its figures mean nothing."""

    def __init__(self, name: str, out: Path, *, on_gpu: bool) -> None:
        self.out, self.on_gpu = out, on_gpu
        self.device = "cuda" if on_gpu else "cpu"
        self.dtype = "bfloat16" if on_gpu else "float16"
        self._results = out / f"{name}.jsonl"
        self._results.write_text("")

    def size(self, real: int, toy: int) -> int:
        return real if self.on_gpu else toy

    def report(self, name: str, value: float, source: str, target: float | None = None) -> None:
        gpu = torch.cuda.get_device_name() if self.on_gpu else None
        figure = {"name": name, "value": value, "target": target, "from": source, "gpu": gpu}
        with self._results.open("a") as file:
            print(json.dumps(figure), file=file)
        verdict = f", {'meets' if value >= target else 'MISSES'} {target:g}" if target else ""
        print(f"figure: {name}: {value:.3g}{verdict} ({source})")

    def seconds(self, work: Callable[[], object]) -> float:
        """The median time of a replay of its graph, so that Python's launches do not count."""
        if not self.on_gpu:
            began = time.perf_counter()
            work()
            return time.perf_counter() - began
        capture = Capture(torch.device("cuda", torch.cuda.current_device()))
        [[replay]] = capture([lambda _: work()])
        events = [torch.cuda.Event(enable_timing=True) for _ in range(22)]
        for event in events:
            replay()
            event.record()
        events[-1].synchronize()
        return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) / 1000

    def bandwidth(self) -> float:
        """Bytes per second in a large device copy, counting both reads and writes."""
        source = torch.rand(self.size(2**29, 2**10), device=self.device)
        copy = torch.empty_like(source)
        return 2 * source.nbytes / self.seconds(lambda: copy.copy_(source))


def run_stage(stages: Mapping[str, Iterable[Callable[[Stage], None]]]) -> None:
    """Run the stage that `gpu_check` asks for. A measurement that fails does not skip the rest."""
    (name, out), has_failed = sys.argv[1:], False
    stage = Stage(name, Path(out), on_gpu=os.environ["TEST_DEVICE"] == "cuda")
    for measure in stages[name]:
        try:
            measure(stage)
        except Exception:
            traceback.print_exc()
            has_failed = True
    sys.exit(has_failed)
