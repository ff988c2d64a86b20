"""Loads a checkpoint into transformers' own modules, with no remote code and no pickles."""

from typing import Any

from tercet_engine.models.checkpoint import Checkpoint
from tercet_engine.models.weights.safetensors import Weights
from tercet_engine.types.errors import LoadError
from tercet_kernels.interface import Backend


def load_pretrained(
    auto_class: str,
    checkpoint: Checkpoint,
    backend: Backend,
    *,
    unused: str | tuple[str, ...] = (),
    **options: Any,
) -> Any:
    """The tensors whose names begin with `unused` may be missing."""
    import transformers

    Weights(checkpoint.weight_files())  # for an error that names a damaged file
    # A progress bar for a read from the disk would only break up the log.
    hook = transformers.logging.set_tqdm_hook(
        lambda bar, args, named: bar(*args, **named | {"disable": True})
    )
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # its load report would repeat our error
    try:
        model, report = getattr(transformers, auto_class).from_pretrained(
            checkpoint.folder,
            dtype=backend.dtype,
            trust_remote_code=False,
            use_safetensors=True,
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
    if missing := [name for name in report["missing_keys"] if not name.startswith(unused)]:
        raise LoadError(f"the weights lack the tensor {min(missing)}")
    return model.to(backend.device).eval()
