"""Runs llama.cpp's converter on several models, in a process that has its version of `gguf`.

Usage: convert.py LLAMA_CPP real|any JOBS
The second is the kind of tokenizers. JOBS is a JSON list of lists of the converter's arguments.
"""

import json
import sys
from importlib import import_module

source, tokenizers, jobs = sys.argv[1:]
sys.path[:1] = [source, f"{source}/gguf-py"]
for name in [name for name in sys.modules if name.partition(".")[0] == "gguf"]:
    del sys.modules[name]  # a forked process may have imported the released one
converter, conversion = map(import_module, ("convert_hf_to_gguf", "conversion"))
find_class = conversion.get_model_class


def with_token_types(model):
    conversion.TextModel._set_vocab_gpt2(model)
    if count := model.hparams.get("type_vocab_size"):
        model.gguf_writer.add_token_type_count(count)


def with_byte_level_tokenizer(*arguments, **options):
    """Each family expects its own kind of tokenizer, and knows one by a hash of its output."""
    found = find_class(*arguments, **options)
    if tokenizers == "any" or not issubclass(found, import_module("conversion.bert").BertModel):
        found.set_vocab = with_token_types
    if tokenizers == "any":
        found.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
    return found


converter.get_model_class = with_byte_level_tokenizer
for arguments in json.loads(jobs):
    sys.argv[1:] = arguments
    converter.main()
