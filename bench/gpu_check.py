"""Tests and measures the `triton` backend on a GPU, with no network and no install.

It uses only the standard library, even for its flags, as it starts before its wheels are unpacked.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

from bench.gpu import wheels

ROOT = Path(__file__).resolve().parents[1]
STAGE_SECONDS = 470
_PROBE = """
import sys, torch, triton
torch.cuda.is_available() or sys.exit("PyTorch sees no GPU")
triton.runtime.driver.active.get_current_target()  # it needs a C compiler, and Python's headers
"""
_TESTS = "tests/kernels/gpu/test_"

# The most telling first. A stage is a module, or some tests and those that a rehearsal runs.
STAGES: dict[str, str | tuple[list[str], str]] = {
    "engine": (["engine"], "test_blocks_are_back"),
    "serve": "bench.gpu.serving",
    "kernels": (["kernels", "mixing", "sampling"], "test_sampled_rows_are"),
    "speed": "bench.gpu.kernels",
    "tune": "bench.gpu.kernels",
    "formats": "bench.gpu.serving",
    "families": (["families"], "test_each_family and glm4"),
    "sharing": (["sharing", "parallel"], "test_a_model_replies"),
}


def command_of(name: str, out: Path, *, rehearse: bool) -> list[str]:
    if isinstance(stage := STAGES[name], str):
        return [sys.executable, "-m", stage, name, str(out)]
    files, few = stage
    # Compiling takes most of the time. Each worker also takes about a GB of the GPU.
    workers = 0 if rehearse or name == "sharing" else min(os.cpu_count() or 1, 12)
    options = ["-k", few] if rehearse else ["-W", "default"]
    options += ["-v", "--tb=short", "-p", "no:cacheprovider", "--numprocesses", str(workers)]
    return [sys.executable, "-m", "pytest", *options, *(f"{_TESTS}{file}.py" for file in files)]


def run_stage(command: list[str], variables: dict[str, str], log: Path, seconds: float) -> str:
    """Its output goes to the log and to ours, line by line."""
    process = subprocess.Popen(
        command,
        cwd=ROOT,
        env=variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    )

    def copy_output() -> None:
        with log.open("w", buffering=1) as file:
            for line in process.stdout or ():
                file.write(line)
                print(line, end="", flush=True)

    with process:
        (reader := threading.Thread(target=copy_output)).start()
        try:
            return "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            return "timed out"
        finally:
            # A server that it left would keep the GPU's memory from the next stage.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            reader.join()


def environment(packages: list[Path], *, rehearse: bool) -> dict[str, str]:
    paths = [*(ROOT / name for name in ("server", "engine", "kernels")), *packages]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join([*map(str, paths), os.environ.get("PYTHONPATH", "")]),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
        "TEST_DEVICE": "cpu" if rehearse else "cuda",
        "TRITON_INTERPRET": str(int(rehearse)),
    }


def check(options: argparse.Namespace, variables: dict[str, str]) -> bool:
    if not options.rehearse and subprocess.call([sys.executable, "-c", _PROBE], env=variables):
        sys.exit("--rehearse runs the check without one")
    (out := options.out.resolve()).mkdir(parents=True, exist_ok=True)
    results = {}
    for name in options.stages:
        print(f"== {name}", flush=True)
        began, command = time.monotonic(), command_of(name, out, rehearse=options.rehearse)
        outcome = run_stage(command, variables, out / f"{name}.log", options.stage_seconds)
        results[name] = {"outcome": outcome, "seconds": round(time.monotonic() - began)}
        (out / "stages.json").write_text(json.dumps(results, indent=2))

    print("\nA rehearsal's figures mean nothing." if options.rehearse else "")
    for name, result in results.items():
        print(f"{name}: {result['outcome']}, in {result['seconds']} s")
        for line in (out / f"{name}.log").read_text().splitlines():
            if line.startswith(("figure: ", "FAILED ", "ERROR ")):
                print(f"  {line.removeprefix('figure: ')[:200]}")
    return all(result["outcome"] == "passed" for result in results.values())


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.gpu_check", description=__doc__)
    add = parser.add_argument
    add("--stages", nargs="+", choices=STAGES, default=[*STAGES])
    add("--rehearse", action="store_true", help="at toy sizes, in Triton's interpreter")
    add("--out", type=Path, default=ROOT / "build" / "gpu-check", help="the folder for the results")
    add("--stage-seconds", type=float, default=STAGE_SECONDS, help="after which a stage is stopped")
    add("--wheels", type=Path, default=ROOT / "build" / "wheels", help="used if it exists")
    add("--prepare-wheels", action="store_true", help="fill that folder, and do nothing else")
    add("--python-version", default="3.12", help="the GPU host's, for --prepare-wheels")
    options = parser.parse_args()
    if options.prepare_wheels:
        wheels.prepare(options.wheels, options.python_version)
        return
    with tempfile.TemporaryDirectory() as folder:
        wheels.unpack(options.wheels, packages := Path(folder))
        passed = check(options, environment([packages], rehearse=options.rehearse))
    sys.exit(not passed)


if __name__ == "__main__":
    main()
