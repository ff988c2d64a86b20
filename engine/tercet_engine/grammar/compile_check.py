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

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

_MAX_STACK_BYTES = 2**22
_MEMORY_BYTES = 2**30
# The usual limits would refuse a few thousand properties, or end a reply among 500 optional ones.
LIMITS = LLParserLimits(
    max_items_in_row=2**16, step_max_items=2**18, initial_lexer_fuel=2**23, verbose_errors=False
)

Path = list[Any]


def try_grammar(grammar: str) -> None:
    # The byte tokenizer loads instantly. Its special token 256 replaces all of the model's.
    grammar = re.sub(r"<\[\d+\]>", "<[256]>", grammar)
    LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=LIMITS).compute_bitmask()


def find_faults(text: str) -> None:
    """Reads schemas, each with its keywords' paths. Writes, for each, the paths to leave out."""
    print(json.dumps([_faults(*each) for each in json.loads(text)]), flush=True)


def _faults(schema: dict[str, Any], paths: list[Path], first_only: bool) -> list[Path]:
    """Start with no keyword, and add back by bisection all those with which it still compiles."""
    removed: list[Path] = []

    def add_back(start: int, end: int) -> None:
        if start == end or (first_only and removed):
            return
        if _compiles(_without(schema, removed + paths[end:])):
            return
        if end - start == 1:
            removed.append(paths[start])
        else:
            add_back(start, middle := (start + end) // 2)
            add_back(middle, end)

    paths.sort(key=lambda path: path[0] != "$defs")  # before their uses
    add_back(0, len(paths))
    return removed


def _without(schema: dict[str, Any], paths: list[Path]) -> dict[str, Any]:
    schema = copy.deepcopy(schema)
    for *steps, keyword in sorted(paths, key=len, reverse=True):
        with suppress(LookupError):  # it went with another keyword
            node = schema
            for step in steps:
                node = node[step]
            del node[keyword]
            if keyword == "patternProperties":  # or their keys would be forbidden
                node.pop("additionalProperties", None)
    return schema


def _compiles(schema: dict[str, Any]) -> bool:
    return not LLMatcher.validate_grammar(f"start: %json {json.dumps(schema)}", limits=LIMITS)


def main(task: str, seconds: int) -> None:
    # The CPU limit ends this process if the server dies before it can kill it.
    for kind, limit in [("CPU", seconds), ("DATA", _MEMORY_BYTES), ("CORE", 0)]:
        with suppress(ValueError, OSError):
            resource.setrlimit(getattr(resource, f"RLIMIT_{kind}"), (limit, limit))
    # Half of what the server's threads have: glibc gives each this limit, or else 2 MiB.
    stack, _ = resource.getrlimit(resource.RLIMIT_STACK)
    threading.stack_size(
        2**20 if stack == resource.RLIM_INFINITY else min(stack // 2, _MAX_STACK_BYTES)
    )
    target = {"try": try_grammar, "find": find_faults}[task]
    thread = threading.Thread(target=target, args=[sys.stdin.read()])
    thread.start()
    thread.join()
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
