"""The process that renders Markdown. It answers each line of JSON, until its input ends."""

import json
import resource
import signal
import sys
from contextlib import suppress

from tercet_server.ui.markdown import MarkdownRenderer

_CPU_SECONDS = 3  # for one text
_MEMORY_BYTES = 2**29
_MAX_ANSWER_BYTES = 2**23  # link references and LaTeX macros can multiply a text


def main() -> None:
    with suppress(ValueError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    renderer = MarkdownRenderer()
    for line in sys.stdin:
        # With no handler, the signal ends the process, even inside a regular expression.
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
        answer = json.dumps({"blocks": renderer.render(json.loads(line))})
        if len(answer) > _MAX_ANSWER_BYTES:
            return
        print(answer, flush=True)


if __name__ == "__main__":
    main()
