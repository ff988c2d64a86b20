"""A program that compiles the grammar on its standard input, and exits.

Some grammars overflow llguidance's stack, and some keep it busy without end. A thread could survive
neither, so each new grammar is tried in a process first. It imports nothing of ours, to start fast.
"""

import os
import re
import resource
import sys
import threading
from contextlib import suppress

from llguidance import LLMatcher, LLTokenizer

_STACK_BYTES = 2**20  # less than any thread that will use the grammar has
_MEMORY_BYTES = 2**30


def main(seconds: int) -> None:
    # The limit on time is for a server that dies before it can kill this.
    for kind, limit in [("CPU", seconds), ("DATA", _MEMORY_BYTES), ("CORE", 0)]:
        with suppress(ValueError, OSError):
            resource.setrlimit(getattr(resource, f"RLIMIT_{kind}"), (limit, limit))
    # A vocabulary of bytes loads at once, and one of its special tokens can stand for any.
    grammar = re.sub(r"<\[\d+\]>", "<[256]>", sys.stdin.read())
    threading.stack_size(_STACK_BYTES)
    thread = threading.Thread(
        target=lambda: LLMatcher(LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()
    )
    thread.start()
    thread.join()
    os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]))
