"""Keeps what transformers makes of a model's config and tokenizer, for the next start.

Importing any of its config classes brings in sympy and torch.distributed, which would be a third
of a warm start. An entry is a key, and then JSON: reading one runs no code that it names.
"""

import json
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import tokenizers

from tercet_engine.checkpoints.sources import AnyCheckpoint, absolute_name
from tercet_engine.disk_cache import architectures, cache_keys
from tercet_engine.disk_cache.cache_folder import OVERHEAD, model_folder
from tercet_engine.inputs.tokenizer import Tokenizer, TokenizerData
from tercet_engine.loading.spec import ModelDescription
from tercet_engine.models.architecture import Architecture
from tercet_engine.types.options import CommonOptions, EngineOptions

_Log = list[tuple[str, int, str]]  # the logger, level and text of each line


def has_description(model: str, options: CommonOptions) -> bool:
    """It may yet prove to be stale."""
    return (folder := model_folder(options)) is not None and _name(model) in folder


def read_description(
    model: str, checkpoint: AnyCheckpoint, options: EngineOptions
) -> ModelDescription:
    # A vision model's description depends on packages that the key does not cover.
    folder = None if "vision_config" in checkpoint.config else model_folder(options)
    if folder is None or (key := _key(checkpoint, options)) is None:
        return _describe(checkpoint, options)
    name = _name(model)
    if (entry := folder.read(name)) is not None and entry[: len(key)].tobytes() == key:
        with suppress(Exception):  # the entry is then made again
            description = _decode(entry[len(key) :].tobytes())
            folder.touch([name])
            return description
    with _recorded_log() as log:
        description = _describe(checkpoint, options)
    # The other kinds need transformers' modules anyway.
    is_ours = isinstance(description.architecture, Architecture) and description.tower is None
    if is_ours and key == _key(checkpoint, options):
        entry = np.frombuffer(key + _encode(description, log), np.uint8)
        if folder.make_room(len(entry) + OVERHEAD):
            folder.write(name, [entry])
    return description


def _encode(description: ModelDescription, log: _Log) -> bytes:
    arch, tokenizer, template, _ = description
    fast, settings = tokenizer.fast.to_str(), tokenizer.settings
    return json.dumps([architectures.to_json(arch), fast, settings, template, log]).encode()


def _decode(entry: bytes) -> ModelDescription:
    arch, fast, settings, template, log = json.loads(entry)
    tokenizer = Tokenizer(TokenizerData(tokenizers.Tokenizer.from_str(fast), settings))
    description = ModelDescription(architectures.from_json(arch), tokenizer, template)
    for source, level, message in log:
        logging.getLogger(source).log(level, message)
    return description


def _describe(checkpoint: AnyCheckpoint, options: EngineOptions) -> ModelDescription:
    from tercet_engine.loading.description import describe

    return describe(checkpoint, options.tp)


def _name(model: str) -> str:
    name = absolute_name(model)
    return cache_keys.owner(name) + cache_keys.digest("description", cache_keys.of_code(), name)


def _key(checkpoint: AnyCheckpoint, options: EngineOptions) -> bytes | None:
    """None if a file cannot be read. The model may not need it."""
    with suppress(OSError):
        files = cache_keys.of_files(checkpoint.config_files())
        return cache_keys.digest(files, checkpoint.config, options.tp).encode()
    return None


@contextmanager
def _recorded_log() -> Iterator[_Log]:
    """This thread's lines, as a warning must be given at every start."""
    log, thread, logger = [], threading.get_ident(), logging.getLogger("tercet_engine")
    # Python prints warnings only while there is no handler at all.
    printer = None if logger.hasHandlers() else logging.lastResort

    class Recorder(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.thread == thread:
                log.append((record.name, record.levelno, record.getMessage()))
            if printer and record.levelno >= printer.level:
                printer.handle(record)

    logger.addHandler(recorder := Recorder())
    try:
        yield log
    finally:
        logger.removeHandler(recorder)
