"""Tiny checkpoints with a multi-token head, and that head's logits by transformers' layers."""

import shutil
from functools import partial

import torch
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpLayer, MtpLayerHC

from tercet_engine import open_engine
from tercet_engine.runtime.device import LocalDevice
from tercet_engine.speculation.calibration import ModelDrafts
from tercet_engine.speculation.mtp import MtpDrafter
from tests.engine.models.families import randomize, rewrite, write_family
from tests.engine.models.logits import TOKENS
from tests.helpers import complete, together

PROMPT = TOKENS[:37]
_LAYERS = 2
_KINDS = ["linear_attention", "full_attention", "full_attention"]
_QWEN_NAMES = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "post_norm": "norm",
    "eh_proj": "fc",
    "e_proj": "fc_embedding",
    "h_proj": "fc_hidden",
}


class Head:
    """It is made of the last layer of a model that has one more. `folder` has the result."""

    def __init__(self, folder, family, **settings):
        self._is_qwen = family.startswith("qwen")
        settings |= {"layer_types": _KINDS} if self._is_qwen else {}
        longer = write_family(folder / "longer", family, num_hidden_layers=_LAYERS + 1, **settings)
        self._model = AutoModelForCausalLM.from_pretrained(longer, dtype=torch.float32)
        decoder = self._model.model
        self._block, norm = (
            decoder.layers[_LAYERS],
            type(decoder.layers[1].self_attn.q_norm if self._is_qwen else decoder.norm),
        )
        self._mixer = getattr(decoder, "hyper_connection_mixer", None)
        arguments = decoder.config, lambda *_: torch.nn.Identity(), norm
        layer = (
            MtpLayerHC(*arguments, type(self._mixer), 0) if self._mixer else MtpLayer(*arguments, 0)
        )
        self._layer = randomize(layer).bfloat16().float()
        own = {name: tensor.bfloat16() for name, tensor in layer.state_dict().items()}
        layer.mtp_block = self._block
        config = {"num_hidden_layers": _LAYERS}
        if self._is_qwen:
            config |= {"layer_types": decoder.config.layer_types[:-1], "mtp_num_hidden_layers": 1}
        else:
            config |= {"num_nextn_predict_layers": 1, "mlp_layer_types": ["dense", "sparse"]}
        self.folder = shutil.copytree(longer, folder / "model")
        rewrite(self.folder, lambda stored: self._named(stored, own), **config)

    def _named(self, stored, own):
        last = f"model.layers.{_LAYERS}."
        if not self._is_qwen:
            copies = {"embed_tokens": "model.embed_tokens", "shared_head.head": "lm_head"}
            own |= {f"{name}.weight": stored[f"{of}.weight"] for name, of in copies.items()}
            return stored | {
                last + n.replace("post_norm", "shared_head.norm"): t for n, t in own.items()
            }
        named = {name.replace(last, "mtp.layers.0."): tensor for name, tensor in stored.items()}
        for name, tensor in own.items():
            module, _, rest = name.partition(".")
            named[f"mtp.{_QWEN_NAMES.get(module, module)}.{rest}"] = tensor
        return named

    @torch.no_grad()
    def logits(self, tokens, drafts, dtype=torch.float32):
        """For the draft that follows these tokens and drafts."""
        model, layer = self._model, self._layer
        for weight in *model.parameters(), *layer.parameters():  # RoPE's buffers stay in float32
            weight.data = weight.data.to(dtype)
        hidden = self._inputs_of_the_block(tokens[:-1])[0]
        hidden = hidden if self._mixer else model.model.norm(hidden)
        for count in range(len(drafts) + 1):
            following = [*tokens[1:], *drafts[:count]]
            _, given = self._inputs_of_the_block(following)  # its mask and its rotations
            outputs = []
            with self._block.register_forward_hook(lambda *call: outputs.append(call[-1])):  # noqa: B023
                normed = layer(
                    model.model.embed_tokens(torch.tensor([following])),
                    hidden,
                    **{key: given.get(key) for key in ("position_embeddings", "attention_mask")},
                    position_ids=None,
                    cache=None,
                )
            hidden = torch.cat([hidden, (outputs[0] if self._mixer else normed)[:, -1:]], 1)
        return model.lm_head(normed[0, -1]).float()

    def _inputs_of_the_block(self, tokens):
        calls = []
        with self._block.register_forward_pre_hook(
            lambda *call: calls.append(call), with_kwargs=True
        ):
            self._model.model(torch.tensor([tokens]), use_cache=False)
        [(_, [hidden, *_], keywords)] = calls
        return hidden, keywords


def watch_passes(monkeypatch):
    """Each row of the head that drafts: its reply's tokens, the drafts before it, its logits."""
    seen, run, add = [], MtpDrafter._run, ModelDrafts.add

    def watched(self, decodes, rows):
        samples = run(self, decodes, rows)
        for row, (request, output, *_) in enumerate(decodes):
            logits = (
                isinstance(self._device, LocalDevice)
                and self._device._logits[row].float().cpu().clone()
            )
            seen.append(([*request.prompt, *output], [*self._drafts[request.id].token_ids], logits))
        return samples

    monkeypatch.setattr(MtpDrafter, "_run", watched)
    monkeypatch.setattr(ModelDrafts, "add", lambda *args: add(*args) or True)  # however unsure
    return seen


async def draft(model, tokens=4, **options):
    """Two replies at once, after a third has left their prefix in the cache."""
    async with open_engine(model, speculate="mtp", step_tokens=20, **options) as engine:
        assert engine.backend.startswith(options["backend"])
        ask = partial(complete, engine, max_tokens=tokens, ignore_eos=True, temperature=0)
        await ask(PROMPT, max_tokens=1)
        replies = await together(partial(ask, [*PROMPT, 9]), partial(ask, PROMPT[:30]))
    assert replies[0].usage.cached_tokens >= 16


def error(head, passes, logits=None):
    assert len({len(drafts) for _, drafts, _ in passes}) > 1
    expected = torch.stack([head.logits(tokens, drafts) for tokens, drafts, _ in passes])
    found = torch.stack(logits or [ours for _, _, ours in passes])
    return float((found - expected).norm() / expected.norm())
