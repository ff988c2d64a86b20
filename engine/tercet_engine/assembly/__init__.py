"""The one place that wires a loaded model to its scheduler, runner, tasks and features.

1. `read_model` reads the configs and the tokenizer, and gives an `Assembler` with a `LoadSpec`.
2. `load_weights` puts that spec on a device, here or in each worker, and gets a `MemoryProfile`.
3. `Assembler.assemble` builds the step loop for that profile and device.
4. `Assembler.tasks` builds what prepares requests for it, or for its replicas.
"""

import os

from tercet_engine.assembly.assembler import Assembler
from tercet_engine.assembly.decoder import DecoderAssembler
from tercet_engine.assembly.encoder import EncoderAssembler
from tercet_engine.checkpoints.sentence_modules import is_encoder
from tercet_engine.checkpoints.sources import absolute_name, open_checkpoint
from tercet_engine.checkpoints.whisper import is_whisper
from tercet_engine.loading.spec import LoadSpec
from tercet_engine.types.errors import CancelCheck
from tercet_engine.types.options import EngineOptions


def read_model(model: str, options: EngineOptions, check_cancelled: CancelCheck) -> Assembler:
    """This blocks. It touches no device, and downloads no weights unless they are GGUF, so most
    errors come early."""
    checkpoint = open_checkpoint(model, options, check_cancelled)
    # A worker may have another working directory.
    lora = {name: absolute_name(os.fspath(source)) for name, source in (options.lora or {}).items()}
    mmproj = options.mmproj and absolute_name(options.mmproj)
    paths = {"lora": lora, "mmproj": mmproj, "cache_dir": options.cache_dir and options.cache_path}
    spec = LoadSpec(absolute_name(model), options.model_copy(update=paths))
    if is_whisper(checkpoint):
        from tercet_engine.assembly.speech import SpeechAssembler  # it imports PyAV

        return SpeechAssembler(checkpoint, spec)
    if is_encoder(checkpoint):
        return EncoderAssembler(checkpoint, spec)
    return DecoderAssembler(checkpoint, spec)
