"""Puts an embedding model's weights on a device. This blocks, and may run in a worker."""

from tercet_engine.embedding.encoder import Encoder
from tercet_engine.embedding.modules import Modules, default_prompt
from tercet_engine.embedding.shape import EmbeddingShape
from tercet_engine.loading.backends import choose_max_running, for_transformers, open_backend
from tercet_engine.loading.spec import LoadSpec, MemoryProfile, Placement
from tercet_engine.models.checkpoint import Checkpoint
from tercet_engine.models.pretrained import load_pretrained
from tercet_engine.runtime.device import Device
from tercet_engine.types.errors import LoadError
from tercet_kernels.interface import Capacity


class EncoderWeights:
    block_salts: tuple[str, ...] = ()

    def __init__(self, checkpoint: Checkpoint, spec: LoadSpec, placement: Placement) -> None:
        from tercet_engine.models.configs import check_own_code, read_config

        # These two may be meant for another served model.
        options = spec.options.model_copy(update={"exact": False, "kv_cache_dtype": "auto"})
        options = for_transformers(options, "float32")
        self.backend = backend = open_backend(checkpoint, options, placement)
        modules = Modules(checkpoint, backend.device)
        if default_prompt(checkpoint) and not modules.includes_prompt:
            raise LoadError("a default prompt that is left out of the pooling is not supported")
        if checkpoint.config.get("is_encoder_decoder"):
            raise LoadError("an embedding model with an encoder and a decoder is not supported")
        config = read_config(checkpoint.config)
        check_own_code(config, checkpoint.read("tokenizer_config.json"))
        transformer = load_pretrained(
            "AutoModel", checkpoint, backend, headless=True, config=config
        )
        transformer.config.use_cache = False
        self._encoder = Encoder(transformer, modules, backend)
        shape = EmbeddingShape(
            vocabulary=transformer.get_input_embeddings().num_embeddings,
            max_positions=getattr(transformer.config, "max_position_embeddings", None),
            dimensions=self._encoder.encode([[0]]).shape[1],
            normalized=modules.normalized,
        )
        max_running = choose_max_running(options, backend)
        step_tokens = options.step_tokens or (1024 if backend.device.type == "cpu" else 16384)
        capacity = Capacity(step_tokens, max_running, 0)
        self._profile = MemoryProfile(0, capacity, max_running, backend.name, embedding=shape)

    def profile(self) -> MemoryProfile:
        return self._profile

    def start(self, profile: MemoryProfile) -> Device:
        return self._encoder
