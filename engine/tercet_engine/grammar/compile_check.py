"""A script that compiles the grammar on its standard input, and exits.

Some grammars overflow llguidance's stack or never finish compiling. A thread can recover from
neither, so a subprocess tries each new grammar first. It imports nothing of ours, to start fast.
"""

import os
import re
import resource
import sys
import threading
from contextlib import suppress

from llguidance import LLMatcher, LLTokenizer

_STACK_BYTES = 2**20  # smaller than the stack of any thread that will use the grammar
_MEMORY_BYTES = 2**30


def main(seconds: int) -> None:
    # The CPU limit ends this process if the server dies before it can kill it.
    for kind, limit in [("CPU", seconds), ("DATA", _MEMORY_BYTES), ("CORE", 0)]:
        with suppress(ValueError, OSError):
            resource.setrlimit(getattr(resource, f"RLIMIT_{kind}"), (limit, limit))
    # The byte tokenizer loads instantly. Its special token 256 replaces all of the model's.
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
