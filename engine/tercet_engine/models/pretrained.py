"""Loads a checkpoint into transformers' own modules, with no remote code and no pickles."""

from typing import Any

from tercet_engine.errors import LoadError
from tercet_engine.models.checkpoint import Checkpoint
from tercet_kernels.interface import Backend


def load_pretrained(
    auto_class: str, checkpoint: Checkpoint, backend: Backend, *, unused: str | tuple[str, ...] = ()
) -> Any:
    """The tensors whose names begin with `unused` may be missing."""
    import transformers

    checkpoint.weight_files()
    # A bar for a read from the disk would only break up the log.
    hook = transformers.logging.set_tqdm_hook(
        lambda bar, args, options: bar(*args, **options | {"disable": True})
    )
    try:
        model, report = getattr(transformers, auto_class).from_pretrained(
            checkpoint.folder,
            dtype=backend.dtype,
            trust_remote_code=False,
            use_safetensors=True,
            output_loading_info=True,
        )
    finally:
        transformers.logging.set_tqdm_hook(hook)
    # It makes up any tensor that is missing.
    if missing := [name for name in report["missing_keys"] if not name.startswith(unused)]:
        raise LoadError(f"the weights lack the tensor {min(missing)}")
    return model.to(backend.device).eval()
