"""The loads that are measured, and their prompts."""

import random
from dataclasses import dataclass
from typing import Any

SAMPLING = {"temperature": 1.0, "top_k": 40, "top_p": 0.95}

_WORDS = """
time year people way day man thing woman life child world school state family student group
country problem hand part place case week company system program question work government number
night point home water room mother area money story fact month right study book eye job word
business side kind head house service friend father power hour game line end member law car city
name team minute idea body back parent face level office door health person art war history party
""".split()  # noqa: SIM905


@dataclass(frozen=True)
class Workload:
    name: str
    clients: int
    requests_each: int
    tokens_in: int
    tokens_out: int

    def prompts(self, tokenizer: Any) -> list[list[str]]:
        """For each client. They are new each time, so that no cache helps."""
        return [
            [self._prompt(tokenizer) for _ in range(self.requests_each)]
            for _ in range(self.clients)
        ]

    def _prompt(self, tokenizer: Any) -> str:
        text = " ".join(random.choices(_WORDS, k=self.tokens_in))
        token_ids = tokenizer.encode(text, add_special_tokens=False)
        return str(tokenizer.decode(token_ids[: self.tokens_in]))


WARM_UP = Workload("warm-up", 4, 1, 64, 8)
SINGLE = Workload("single", 1, 1, 64, 128)
BATCH = Workload("batch", 16, 2, 256, 128)
# Short prompts, so that nearly all the time goes to tokens, each of which the event loop must send.
STREAMS = Workload("64 streams", 64, 1, 8, 64)
