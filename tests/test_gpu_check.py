"""`python -m bench.gpu_check`, with no GPU."""

import json
import subprocess
import sys
import zipfile

import pytest

from bench import gpu_check
from bench.gpu import wheels
from tercet_kernels.gpu import tiles
from tests import forking
from tests.helpers import extended

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux only")


def check(*arguments):
    command = [sys.executable, "-m", "bench.gpu_check", *map(str, arguments)]
    return subprocess.run(command, cwd=gpu_check.ROOT, capture_output=True, text=True)


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("stages", "expected_targets"),
    [
        pytest.param(["engine", "serve", "tune"], {None, 0.8}, id="one of each kind"),
        extended([], {None, 0.8, 0.9, 1.6, 2.2}, id="all"),
    ],
)
def test_every_stage_can_be_rehearsed(tmp_path, monkeypatch, stages, expected_targets):
    table = tiles.TABLE.read_text()
    chosen = ["--stages", *stages] if stages else []
    monkeypatch.setattr(sys, "argv", ["gpu_check", "--rehearse", "--out", str(tmp_path), *chosen])
    # A fork has already imported pytest's plugins, and has hidden them from the garbage collector.
    monkeypatch.setenv(
        "PYTEST_ADDOPTS", "--assert=plain -W 'ignore:It looks like `register_random`'"
    )
    with forking.forks_in(gpu_check), pytest.raises(SystemExit) as ended:
        gpu_check.main()
    assert not ended.value.code
    assert [*json.loads((tmp_path / "stages.json").read_text())] == (stages or [*gpu_check.STAGES])
    lines = [line for path in tmp_path.glob("*.jsonl") for line in path.read_text().splitlines()]
    targets = {figure["target"] for figure in map(json.loads, lines)}
    assert targets == expected_targets
    assert "int4 product, few rows" in tiles.read_tuned(80, tmp_path / "tiles.json")
    assert tiles.TABLE.read_text() == table


def test_a_stage_that_overruns_is_stopped_and_the_next_still_runs(tmp_path):
    done = check(
        "--rehearse", "--out", tmp_path, "--stage-seconds", 0.1, "--stages", "tune", "serve"
    )
    assert done.returncode == 1
    assert done.stdout.count("timed out") == 2


def test_it_starts_with_no_package_installed():
    command = [sys.executable, "-S", "-m", "bench.gpu_check", "--help"]
    assert "--prepare-wheels" in subprocess.check_output(command, cwd=gpu_check.ROOT, text=True)


def test_the_wheels_that_suit_this_python_are_unpacked(tmp_path):
    for name, tags in ("suited", "py3-none-any"), ("other", "cp27-cp27m-win32"):
        with zipfile.ZipFile(tmp_path / f"{name}-1.0-{tags}.whl", "w") as archive:
            archive.writestr(f"{name}.py", "")
    (target := tmp_path / "packages").mkdir()
    wheels.unpack(tmp_path, target)
    assert [path.name for path in target.glob("*.py")] == ["suited.py"]
