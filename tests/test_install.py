"""Installs outside the checkout. The dependencies are borrowed from this environment."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.helpers import extended
from tests.server.harness import answer, chat
from tests.support.client import fetch
from tests.support.launch import launch

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    return tmp_path_factory.mktemp("objects")


@pytest.fixture(autouse=True)
def quick_builds(monkeypatch, objects):
    """Only the portable variant, unoptimized and compiled once. Other tests run the real build."""
    launcher = [sys.executable, "-I", "-S", ROOT / "tests/compile_once.py", objects]
    monkeypatch.setenv("CMAKE_CXX_COMPILER_LAUNCHER", ";".join(map(str, launcher)))
    monkeypatch.setenv("CXXFLAGS", "-DNDEBUG")  # an assert would hold its build's own path
    skipped = (
        f"can_build_{name}=0" for name in ("neon", "avx2", "avx512", "avx512vnni", "avx512bf16")
    )
    as_one_file = (
        "CMAKE_UNITY_BUILD=ON",
        "CMAKE_UNITY_BUILD_BATCH_SIZE=0",
    )  # headers are parsed once
    monkeypatch.setenv("SKBUILD_CMAKE_DEFINE", ";".join([*skipped, *as_one_file]))
    monkeypatch.setenv("SKBUILD_CMAKE_BUILD_TYPE", "None")


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """What a commit of the working tree would hold."""
    folder = tmp_path_factory.mktemp("repository")
    names = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in names.splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for step in ["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "test"]:
        run("git", *step, cwd=folder)
    return folder


def install(folder, source, **variables):
    """Returns the `tercet` command of a new environment."""
    environment = folder / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", environment)
    # A path in a .pth file is not itself searched for .pth files, so the checkout stays unseen.
    packages = Path(sysconfig.get_path("purelib", vars={"base": environment}))
    borrowed = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
    (packages / "borrowed.pth").write_text("\n".join(borrowed))
    python = environment / "bin/python"
    pip = [python, "-m", "pip", "install", "--no-deps", "--ignore-installed", "--no-cache-dir"]
    run(*pip, source, env=os.environ | variables, cwd=folder)
    where = run(python, "-c", "import tercet_kernels; print(tercet_kernels.__file__)", cwd=folder)
    assert where.startswith(str(environment))
    return [environment / "bin/tercet", "serve", "--port", "0"]


@pytest.mark.parametrize("source", ["wheel", extended("git URL")])
async def test_an_install_serves_on_the_cpu_back_end(repository, tiny, tmp_path, source):
    target = f"git+{repository.as_uri()}"
    if source == "wheel":  # by way of the source distribution, so that it is complete too
        run(sys.executable, "-m", "build", "--outdir", tmp_path, repository, cwd=tmp_path)
        [target] = tmp_path.glob("*.whl")
    with launch([*install(tmp_path, target), tiny, "--device", "cpu"], folder=tmp_path) as server:
        assert server.wait_for("ready")["backend"].startswith("cpu-")
        await answer(server.port, chat())
        for path in "/", "/ui/static/main.js":
            assert (await fetch(server.port, path)).status == 200


async def test_with_no_compiler_it_installs_and_says_that_it_is_slow(repository, tiny, tmp_path):
    command = install(tmp_path, repository, CXX=str(tmp_path / "no-compiler"))
    with launch([*command, tiny, "--device", "cpu"], folder=tmp_path) as server:
        assert server.wait_for("ready")["backend"] == "reference"
        assert "no working C++ compiler" in server.wait_for("running on the slow path")["event"]
        await answer(server.port, chat())
