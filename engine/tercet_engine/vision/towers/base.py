"""What the families' towers have in common: loading their weights, and running in stages."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias, cast

import torch
import transformers
from PIL import Image
from torch import Tensor

from tercet_engine.checkpoints import transformers_internals
from tercet_engine.checkpoints.sources import AnyCheckpoint
from tercet_engine.checkpoints.weights.safetensors import Weights
from tercet_engine.checkpoints.weights.unread import is_unused, unread_error
from tercet_engine.runtime.image_rows import move_tile
from tercet_engine.types.errors import LoadError
from tercet_engine.types.images import Tile
from tercet_engine.vision.towers.recorded import Packer, Replacements
from tercet_kernels.interface import Backend, Capacity

if TYPE_CHECKING:
    from tercet_kernels.cpu.backend import CpuBackend

logger = logging.getLogger(__name__)

_POOLING_HEAD = "head"  # SigLIP's. A language model reads the patches, which come before it.
_BUFFERS = 5  # a patch's float32 activations take about this many times the width of the MLP

Stage: TypeAlias = Callable[[Tile], Tile]


class VisionTower(ABC):
    """It is made from the configs alone, so that they are checked before any download.

    It keeps nothing of an image, as the stages of several images interleave.
    """

    token: ClassVar[str]
    """The placeholder token, which the prompt has once for each of an image's embeddings."""
    markers: ClassVar[Sequence[str]]
    """What a chat template may write for an image."""
    optional: ClassVar[bool] = False
    """Whether the model is much used for text alone, so that it is served without its tower too."""
    bidirectional_tokens = 0
    """The most tokens in a tile, if they attend to each other in the decoder. 0 if it is causal."""
    _parts: dict[str, Any]
    _max_patches = 0
    """In a tile. Only a tower with `_replacements` needs it."""

    @abstractmethod
    def __init__(self, checkpoint: AnyCheckpoint) -> None: ...

    @classmethod
    def leave_out(cls, error: LoadError) -> None:
        """Log why the model will serve only text, or raise the error if it needs its tower."""
        if not cls.optional:
            raise error
        logger.warning("this model will take no images: %s", error)

    @abstractmethod
    def tile(self, image: Image.Image) -> tuple[Sequence[Tile], str]:
        """Its tiles, which have as many tokens each, and the text that stands for them.

        Raises:
            ValueError: Its message continues a sentence that names the image.
        """

    def rope_grid(self, tile: Tile) -> tuple[int, int] | None:
        """The tile's height and width in tokens, if the decoder uses M-RoPE."""
        return None

    def weight_bytes(self, backend: Backend) -> int:
        """With the buffers that recorded modules share, which stay once an image has used them."""
        packed = [p for module in self._replacements_on(backend) for p in module.parameters()]
        count = sum(p.numel() for p in packed)
        size = count * backend.dtype.itemsize
        size += (self.parameters - count) * _eager_dtype(backend).itemsize
        if packed:
            width = self._model.config.vision_config.intermediate_size
            size += self._max_patches * _BUFFERS * width * torch.float32.itemsize
        return int(size)

    def load(self, weights: Weights, backend: Backend) -> None:
        self._device, self._dtype = device, dtype = backend.device, _eager_dtype(backend)
        weights = weights.renamed(lambda name: name.removeprefix("model."))
        stored = set(weights.unread())
        if replacements := self._replacements_on(backend):
            self._record(replacements, weights, cast("CpuBackend", backend))
        for prefix, part in self._parts.items():
            tensors = {
                name: self._read(weights, f"{prefix}.{name}", empty.shape).to(
                    device, dtype, copy=True
                )
                for name, empty in part.state_dict().items()
            }
            part.load_state_dict(tensors, assign=True)
            part.eval()
            for rotary in rotary_embeddings(part):
                # No checkpoint stores the frequencies, and they stay in float32.
                for name, buffer in type(rotary)(rotary.config).named_buffers():
                    rotary.register_buffer(name, buffer.to(device), persistent=False)
        unread = weights.unread()
        modules = {name.partition(".")[0] for name in stored.difference(unread)}
        for name in unread:
            if name.partition(".")[0] in modules and not is_unused(name, [_POOLING_HEAD]):
                raise unread_error(weights, name)

    @property
    def stages(self) -> int:
        return len(self._stages())

    def run_stage(self, stage: int, tile: Tile) -> Tile:
        """A stage is about one layer. In turn they take a tile's `x` to `[1, tokens, width]`."""
        with torch.inference_mode():
            return self._stages()[stage](move_tile(tile, self._device, self._dtype))

    @abstractmethod
    def _stages(self) -> Sequence[Stage]: ...

    def _replacements(self) -> Replacements:
        """The modules that the `cpu` kernels can compute. The others run eagerly."""
        return {}

    def _replacements_on(self, backend: Backend) -> Replacements:
        return self._replacements() if backend.name.startswith("cpu") else {}

    def _record(self, replacements: Replacements, weights: Weights, backend: "CpuBackend") -> None:
        """The new modules have no parameters, so nothing of theirs is loaded a second time."""
        names = {parameter: name for name, parameter in self._model.named_parameters()}
        paths = {module: path for path, module in self._model.named_modules()}
        packer = Packer(backend, lambda empty: self._read(weights, names[empty], empty.shape))
        recorded = {paths[module]: make(packer, module) for module, make in replacements.items()}
        capacity = Capacity(rows=self._max_patches, spans=1, positions=self._max_patches)
        programs = backend.record_stages([each.trace for each in recorded.values()], capacity)
        for (path, module), program in zip(recorded.items(), programs, strict=True):
            module.program = program
            self._model.set_submodule(path, module)
        self._parts = {name: getattr(self._model, name) for name in self._parts}

    def _build(self, config: Any, parts: Sequence[str]) -> None:
        """`parts` names the modules of transformers' model that make up the tower."""
        with torch.device("meta"):
            # Eager attention would take memory for each pair of patches.
            self._model = transformers.AutoModel.from_config(config, attn_implementation="sdpa")
        self._parts = {name: getattr(self._model, name) for name in parts}
        self.parameters = sum(p.numel() for part in self._parts.values() for p in part.parameters())

    def _load_processor(self, name: str, checkpoint: AnyCheckpoint, **settings: Any) -> None:
        """`name` is that of an image processor's class in transformers."""
        stated = processor_config(checkpoint)
        self._processor = transformers_internals.find(name).from_dict(stated, **settings)

    def _read(self, weights: Weights, name: str, shape: Sequence[int]) -> Tensor:
        return weights.read(name, *shape)


def processor_config(checkpoint: AnyCheckpoint) -> Any:
    nested = checkpoint.read("processor_config.json").get("image_processor")
    if not (stated := nested or checkpoint.read("preprocessor_config.json")):
        raise LoadError("it has no preprocessor_config.json, nor one in processor_config.json")
    return stated


def _eager_dtype(backend: Backend) -> torch.dtype:
    # On most CPUs, PyTorch is several times slower in bfloat16.
    return torch.float32 if backend.device.type == "cpu" else backend.dtype


def plain_stages(*layers: Callable[[Tensor], Tensor]) -> list[Stage]:
    """For layers that need only a tile's `x`, as every tile has the same size."""

    def stage(layer: Callable[[Tensor], Tensor]) -> Stage:
        return lambda tile: Tile(layer(tile.x))

    return [*map(stage, layers)]


def fixed_tiles(pixels: Tensor) -> list[Tile]:
    """From `[tiles, channels, height, width]`."""
    return [Tile(tile[None].clone()) for tile in pixels]  # a view takes them all along to a worker


def rotary_embeddings(module: Any) -> list[Any]:
    """Their attribute's name differs between versions of transformers."""
    return [inner for inner in module.modules() if hasattr(inner, "inv_freq")]


def check_processor(processor: Any, **expected: int) -> None:
    """An image processor that disagrees with config.json would fail every image, or garble it."""
    for name, value in expected.items():
        if (found := getattr(processor, name)) != value:
            raise LoadError(f"the image processor's {name} is {found}, but the tower's is {value}")
