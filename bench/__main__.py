"""Runs a benchmark, or lists them. It imports only the one that it runs."""

import ast
import runpy
import sys
from pathlib import Path

BENCHMARKS = {path.stem: path for path in sorted(Path(__file__).parent.glob("[a-z]*.py"))}


def usage() -> str:
    lines = ["Usage: python -m bench NAME [--help]", ""]
    for name, path in BENCHMARKS.items():
        description = ast.get_docstring(ast.parse(path.read_bytes())) or ""
        lines.append(f"  {name:14}{description.splitlines()[0]}")
    return "\n".join(lines)


def main() -> None:
    name = sys.argv.pop(1) if sys.argv[1:] else "--help"
    if name in ("-h", "--help"):
        print(usage())
    elif (module := name.replace("-", "_")) in BENCHMARKS:
        runpy.run_module(f"bench.{module}", run_name="__main__", alter_sys=True)
    else:
        sys.exit(f"There is no benchmark named {name!r}.\n{usage()}")


if __name__ == "__main__":
    main()
