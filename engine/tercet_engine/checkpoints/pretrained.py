"""Loads a checkpoint into transformers' own modules, with no remote code."""

from contextlib import ExitStack
from itertools import chain
from typing import Any

from tercet_engine.checkpoints import transformers_internals
from tercet_engine.checkpoints.checkpoint import Checkpoint
from tercet_engine.checkpoints.sources import AnyCheckpoint
from tercet_engine.checkpoints.text_files import in_plain_utf8
from tercet_engine.checkpoints.weights.unread import is_harmless, spare_heads
from tercet_engine.types.errors import LoadError
from tercet_kernels.interface import Backend


def load_pretrained(
    auto_class: str,
    checkpoint: AnyCheckpoint,
    backend: Backend,
    *,
    headless: bool = False,
    **options: Any,
) -> Any:
    """A `headless` model is run only for its hidden states."""
    import transformers

    weights = checkpoint.weights({})  # for an error that names a damaged file
    # A progress bar for a read from the disk would only break up the log.
    hook = transformers.logging.set_tqdm_hook(
        lambda bar, args, named: bar(*args, **named | {"disable": True})
    )
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # its load report would repeat our error
    try:
        with ExitStack() as stack:
            source, folder = getattr(transformers, auto_class), None
            if isinstance(checkpoint, Checkpoint):
                folder = stack.enter_context(in_plain_utf8(checkpoint.folder))
                options["use_safetensors"] = checkpoint.weight_files()[0].suffix == ".safetensors"
            else:  # an auto class needs a folder
                source = transformers_internals.model_class(source, options["config"])
                options["state_dict"] = {n: weights.get(n).to(backend.dtype) for n in weights}
            model, report = source.from_pretrained(
                folder,
                dtype=backend.dtype,
                trust_remote_code=False,
                weights_only=True,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                **options,
            )
    finally:
        transformers.logging.set_tqdm_hook(hook)
        transformers.logging.set_verbosity(verbosity)
    # transformers gives random values to any tensor that is missing, or has the wrong shape.
    if report["mismatched_keys"]:
        name, stored, wanted = min(report["mismatched_keys"])
        raise LoadError(
            f"the tensor {name} is {list(stored)}, but config.json implies {list(wanted)}"
        )
    unused = "pooler." if headless else ()
    if missing := [name for name in report["missing_keys"] if not name.startswith(unused)]:
        raise LoadError(f"the weights lack the tensor {min(missing)}")
    heads = spare_heads(headless=headless, classifies=auto_class.endswith("Classification"))
    others = [*_mtp_layers(model.config), *heads]
    if unread := [name for name in report["unexpected_keys"] if not is_harmless(name, others)]:
        raise LoadError(
            f"the weights have {min(unread)}, which {type(model).__name__} does not read"
        )
    for tensor in chain(model.parameters(), model.buffers()):
        # Or it would be a view of the file, which someone may overwrite while the model is served.
        tensor.data = tensor.data.to(backend.device, copy=True)
    return model.eval()


def _mtp_layers(config: Any) -> list[str]:
    """DeepSeek and GLM store their multi-token prediction layers after the model's own."""
    text = config.get_text_config()
    count = getattr(text, "num_nextn_predict_layers", 0) or getattr(text, "num_mtp_layers", 0)
    return [rf"layers\.{text.num_hidden_layers + index}" for index in range(count or 0)]
