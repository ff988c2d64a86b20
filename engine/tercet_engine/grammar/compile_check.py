"""A script that tries a grammar, or finds what cannot be enforced in some schemas, and exits.

Some grammars overflow llguidance's stack or never finish compiling. A thread can recover from
neither, so a subprocess tries each new grammar first. It imports nothing of ours, to start fast.
"""

import copy
import json
import os
import re
import resource
import sys
import threading
from contextlib import suppress
from typing import Any

from llguidance import LLMatcher, LLTokenizer

_STACK_BYTES = 2**20  # smaller than the stack of any thread that will use the grammar
_MEMORY_BYTES = 2**30

Path = list[Any]


def try_grammar(grammar: str) -> None:
    # The byte tokenizer loads instantly. Its special token 256 replaces all of the model's.
    grammar = re.sub(r"<\[\d+\]>", "<[256]>", grammar)
    LLMatcher(LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()


def prune_schemas(text: str) -> None:
    """Reads schemas, each with its keywords' paths. Writes each pruned, with the paths removed."""
    print(json.dumps([_pruned(*each) for each in json.loads(text)]), flush=True)


def _pruned(schema: dict[str, Any], paths: list[Path]) -> tuple[dict[str, Any], list[Path]]:
    """Start with no keyword, and add back by bisection all those with which it still compiles."""
    removed: list[Path] = []

    def add_back(start: int, end: int) -> None:
        if start == end or _compiles(_without(schema, removed + paths[end:])):
            return
        if end - start == 1:
            removed.append(paths[start])
        else:
            add_back(start, middle := (start + end) // 2)
            add_back(middle, end)

    paths.sort(key=lambda path: path[0] not in ("$defs", "definitions"))  # before their uses
    add_back(0, len(paths))
    return _without(schema, removed), removed


def _without(schema: dict[str, Any], paths: list[Path]) -> dict[str, Any]:
    schema = copy.deepcopy(schema)
    for *steps, keyword in sorted(paths, key=len, reverse=True):
        with suppress(LookupError):  # it went with another keyword
            node = schema
            for step in steps:
                node = node[step]
            value = node.pop(keyword)
            if keyword == "oneOf" and "anyOf" not in node:  # which is nearly as strict
                node["anyOf"] = value
            if keyword == "patternProperties":  # or their keys would be forbidden
                node.pop("additionalProperties", None)
    return schema


def _compiles(schema: dict[str, Any]) -> bool:
    return not LLMatcher.validate_grammar(f"start: %json {json.dumps(schema)}")


def main(task: str, seconds: int) -> None:
    # The CPU limit ends this process if the server dies before it can kill it.
    for kind, limit in [("CPU", seconds), ("DATA", _MEMORY_BYTES), ("CORE", 0)]:
        with suppress(ValueError, OSError):
            resource.setrlimit(getattr(resource, f"RLIMIT_{kind}"), (limit, limit))
    threading.stack_size(_STACK_BYTES)
    target = {"try": try_grammar, "prune": prune_schemas}[task]
    thread = threading.Thread(target=target, args=[sys.stdin.read()])
    thread.start()
    thread.join()
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
