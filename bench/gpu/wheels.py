"""Carries Tercet's smaller dependencies to a GPU host that has PyTorch but no network."""

import re
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

_PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
# The host must have these, which are large, and all that they need.
ON_THE_HOST = (
    "torch",
    "triton",
    "transformers",
    "tokenizers",
    "safetensors",
    "huggingface-hub",
    "numpy",
)
_FOR_TESTS = "hypothesis", "pytest", "pytest-timeout", "pytest-trio", "pytest-xdist"
_PLATFORMS = "manylinux2014_x86_64", "manylinux_2_28_x86_64", "manylinux_2_31_x86_64"


def prepare(folder: Path, python_version: str) -> None:
    wanted = [n for n in _PROJECT["dependencies"] if re.split(r"[<>=;]", n)[0] not in ON_THE_HOST]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    command += ["--dest", str(folder), "--python-version", python_version]
    command += [f"--platform={platform}" for platform in _PLATFORMS]
    subprocess.run([*command, *wanted, *_FOR_TESTS], check=True)
    for wheel in folder.glob("numpy-*.whl"):
        wheel.unlink()
    sizes = [wheel.stat().st_size for wheel in folder.glob("*.whl")]
    print(f"{len(sizes)} wheels, {sum(sizes) / 1e6:.0f} MB, in {folder}")


def unpack(folder: Path, target: Path) -> None:
    """All that suit this Python, as the host's own copy of one may be too old for the others."""
    from packaging import tags, utils  # transformers needs it, so the host has it

    suited = set(tags.sys_tags())
    for wheel in sorted(folder.glob("*.whl")):
        if suited.isdisjoint(utils.parse_wheel_filename(wheel.name)[3]):
            print(f"{wheel.name} is left out, as it is for another Python or platform")
            continue
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(target)
    # The server reports its version, which it reads from its installation.
    (info := target / f"tercet-{_PROJECT['version']}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: tercet\nVersion: {_PROJECT['version']}\n")
