"""`tercet`, with models that repeat a last message of "say ...", and otherwise never stop."""

import re
import sys
import time
from functools import cache
from pathlib import Path

from tercet_engine.inputs.tokenizer import Tokenizer
from tercet_engine.runtime import runner, sampling_rows
from tercet_engine.runtime.sampling_rows import sampling_row
from tercet_server.cli.commands import main

tokenizer = Tokenizer(Path(sys.argv[2]))


@cache
def script(prompt):
    asked = tokenizer.decode(prompt).rpartition("<|im_start|>user\n")[2]
    said = re.match(r"(?s)say (.*?)<\|im_end\|>", asked)
    return said and tokenizer.encode(said[1] + "<|im_end|>", add_special_tokens=False)


def scripted(request, output):
    draw = sampling_row(request, output)
    if wanted := script(request.prompt):
        draw.bias = {wanted[min(len(output), len(wanted) - 1)]: 1e5}  # drafts may pass its end
    elif not output:  # so that it never opens a thought by chance
        draw.bias = dict.fromkeys(tokenizer.encode("a", add_special_tokens=False), 1e5)
    else:
        draw.bias = dict.fromkeys(request.end_tokens, -1e5)
        time.sleep(0.02)  # a real model's pace
    return draw


if __name__ == "__main__":
    runner.sampling_row = sampling_rows.sampling_row = scripted
    sampling_rows._is_steady = lambda *_: False
    main()
