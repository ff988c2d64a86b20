"""A tiny model that has any chat template's tokens, and says what it is told to."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import tokenizers

from tercet_engine.runtime import runner, sampling_rows
from tercet_engine.runtime.sampling_rows import sampling_row
from tests.support.tiny_model import write_tiny_model

BOS, EOS = "<s>", "</s>"
# A template does not say which of its tags are tokens, so these follow real vocabularies' habits.
_SPECIAL = re.compile(
    r"<[|｜][^<>\s{}]+[|｜]>|<\|\w+>|<\w+\|>|\[/?[A-Z][A-Z_]+\]|<\w+_of_\w+>|<seed:[be]os>"
    r"|<SPECIAL_\d+>|<sep>|\[e~\[|\]~b\]|\]<\]minimax\[>\["
)
_ADDED = re.compile(r"</?(?:\w+:)?(?:think|tool_calls?|tool_response|arg_key|arg_value)>")


def write_model_for(folder: Path, template: str, **settings: Any) -> tokenizers.Tokenizer:
    """Its only end token is `EOS`, so the engine has to find the template's own."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    vocabulary = {name: index for index, name in enumerate(sorted(byte_level.alphabet()))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([BOS, EOS, *sorted(set(_SPECIAL.findall(template)))])
    tokenizer.add_tokens(sorted(set(_ADDED.findall(template))))
    ids = {"bos_token_id": tokenizer.token_to_id(BOS), "eos_token_id": tokenizer.token_to_id(EOS)}
    write_tiny_model(folder, vocab_size=tokenizer.get_vocab_size(), **ids, **settings)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": BOS, "eos_token": EOS}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": template}))
    return tokenizer


@contextmanager
def sampling_with(make_row: Callable[[Any, Any], Any]) -> Iterator[None]:
    """This takes the place of `sampling_row`, and is called for every token."""
    with (
        mock.patch.object(runner, "sampling_row", make_row),
        mock.patch.multiple(sampling_rows, sampling_row=make_row, _is_steady=lambda *_: False),
    ):
        yield


@contextmanager
def saying(tokenizer: tokenizers.Tokenizer, text: str) -> Iterator[None]:
    """Bias every reply in this process towards the text, and then `EOS`. Grammars still apply."""
    wanted = tokenizer.encode(text + EOS).ids

    def scripted(request: Any, output: Any) -> Any:
        row = sampling_row(request, output)
        at = len(output) + len(request.grammar.forced_prefix if request.grammar else ())
        row.bias = {wanted[min(at, len(wanted) - 1)]: 1e5, **row.bias}
        return row

    with sampling_with(scripted):
        yield
