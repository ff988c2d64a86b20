"""What `--random-weights` uses in place of a checkpoint's files, so a config is enough."""

import tokenizers
import torch

from tercet_engine.checkpoints.weights.safetensors import Weights
from tercet_engine.types.errors import CancelCheck

DUMMY_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
_ANY_SIZE = 16


class RandomWeights(Weights):
    """Makes up any tensor on request, scaled so that activations stay finite even in float16."""

    def __init__(self, device: torch.device, check_cancelled: CancelCheck) -> None:
        super().__init__([], check_cancelled)
        self._generator = torch.Generator(device).manual_seed(0)
        self._last: dict[str, torch.Tensor] = {}  # fused experts are read once for each expert

    def __contains__(self, name: str) -> bool:
        return not name.endswith(("k_scale", "v_scale"))  # an FP8 cache needs none

    def read(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        self._check_cancelled()
        if name not in self._last:
            sizes = [_ANY_SIZE if size < 0 else size for size in shape]
            self._last = {name: self._make(name, sizes, dtype or torch.bfloat16)}
        return self._last[name]

    def _make(self, name: str, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=self._generator.device)
        if len(shape) <= 1:
            return tensor.fill_(0 if name.endswith(("bias", "_min")) else 1)
        bound = (3 / shape[-1]) ** 0.5
        return tensor.uniform_(-bound, bound, generator=self._generator)


def dummy_tokenizer(vocabulary: int) -> tokenizers.Tokenizer:
    """A byte-level tokenizer. Ids from 256 decode to their own number, so replies have text."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    names = [*sorted(byte_level.alphabet()), *(f"\u0120{n}" for n in range(256, vocabulary))]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({name: index for index, name in enumerate(names)}, [])
    )
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return tokenizer
