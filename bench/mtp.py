"""Trains a small multi-token head for a Llama, and counts how many of its drafts are accepted.

The head learns from the model's own replies, for a few minutes, so it is far weaker than a
published one. The result is saved as GLM-4.5, which with no experts is a Llama, and has a head.
"""

import shutil
import tempfile
from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import torch
import trio
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional
from transformers import AutoModelForCausalLM, Glm4MoeConfig
from transformers.modeling_layers import MtpLayer
from typer import Option

from bench.common import cli
from tercet_engine import Chat, Statistics, open_engine
from tercet_engine.checkpoints.checkpoint import Checkpoint
from tests.helpers import complete, together

_FORMS = "Explain {}.", "Write a short story about {}.", "Give three facts about {}.", "Why {}?"
_TOPICS = """
rain bread trains music chess rivers sleep glass bees money stars gardens bridges coffee whales
clocks fire maps cities snow forests paper sailing volcanoes libraries football deserts medicine
cats painting islands electricity farming languages mountains dancing computers birds schools tea
oceans history cooking planets friendship bicycles weather museums horses photography markets wind
""".split()  # noqa: SIM905
_HELD_OUT = "Explain tides.", "Write a short story about a robot.", "Give three facts about owls."
_SAMPLING = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "ignore_eos": True}
_BATCH, _LEARNING_RATE = 4, 2e-3


async def reply_to(
    model: Path, questions: Sequence[str], tokens: int, speculate: str, *, at_once: bool = False
) -> tuple[list[list[int]], Statistics]:
    """Each prompt's tokens, with its reply's."""

    async def ask(seed: int, question: str) -> list[int]:
        prompt = await engine.tokenize(Chat([{"role": "user", "content": question}]))
        reply = await complete(engine, prompt, seed=seed, max_tokens=tokens, **_SAMPLING)
        return [*prompt, *reply.token_ids]

    async with open_engine(model, speculate=speculate, cache_bytes=0) as engine:
        asks = [partial(ask, *each) for each in enumerate(questions)]
        texts = await together(*asks) if at_once else [await each() for each in asks]
        return texts, engine.statistics()


def train(llama: Any, texts: Sequence[Sequence[int]], epochs: int) -> MtpLayer:
    """It imitates the model's next distribution, over the tokens in the texts, to save time."""
    decoder, length = llama.requires_grad_(False).model, min(map(len, texts))
    ids = torch.tensor([text[:length] for text in texts])
    hidden = torch.cat([decoder(batch).last_hidden_state for batch in ids.split(_BATCH)])
    lm_head = llama.lm_head.weight[ids.unique()]
    block = type(decoder.layers[-1])
    head = MtpLayer(llama.config, block, type(decoder.norm), layer_idx=0)
    head.post_norm = deepcopy(decoder.norm).requires_grad_()
    rotations = decoder.rotary_emb(hidden, torch.arange(length - 2)[None])
    steps = epochs * -(-len(texts) // _BATCH)
    optimizer = torch.optim.AdamW(head.parameters(), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _LEARNING_RATE, total_steps=steps)
    for epoch in range(epochs):
        for batch in torch.randperm(len(texts)).split(_BATCH):
            embeddings, wanted = decoder.embed_tokens(ids[batch, 1:-1]), hidden[batch, 1:-1]
            found = head(embeddings, hidden[batch, :-2], rotations, None, None, None)
            logits, its = ((each @ lm_head.T).flatten(0, 1) for each in (found, wanted))
            loss = functional.cross_entropy(logits, its.softmax(1))
            (loss + functional.smooth_l1_loss(found, wanted)).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        print(f"epoch {epoch + 1}: loss {loss.item():.2f}", flush=True)
    return head


def save_as_glm(llama: Any, head: MtpLayer, folder: Path) -> None:
    """GLM's head always has experts, so this one's MLP is its only expert."""
    given, tensors = llama.config.to_dict(), dict[str, Tensor](llama.state_dict())
    layers, hidden = given["num_hidden_layers"], given["hidden_size"]
    own = {
        "mlp.gate.weight": torch.zeros(1, hidden),
        "mlp.gate.e_score_correction_bias": torch.zeros(1),
    }
    for name, tensor in head.state_dict().items():
        name = name.removeprefix("mtp_block.").replace("post_norm", "shared_head.norm")
        own[name.replace("mlp.", "mlp.experts.0.")] = tensor
    tensors |= {f"model.layers.{layers}.{name}": tensor for name, tensor in own.items()}
    save_file(
        {name: each.bfloat16() for name, each in tensors.items()}, folder / "model.safetensors"
    )
    shared = {key: given[key] for key in given.keys() & Glm4MoeConfig().to_dict().keys()}
    shared |= {"model_type": "glm4_moe", "architectures": None, "dtype": "bfloat16"}
    shared["rope_parameters"] = given["rope_parameters"] | {"partial_rotary_factor": 1.0}
    experts = {"n_routed_experts": 1, "num_experts_per_tok": 1, "n_shared_experts": 0}
    experts |= {
        "first_k_dense_replace": layers,
        "moe_intermediate_size": given["intermediate_size"],
    }
    Glm4MoeConfig(**shared | experts, head_dim=given["head_dim"]).save_pretrained(folder)


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    replies: Annotated[int, Option(min=1, help="How many it learns from, up to 208.")] = 208,
    tokens: Annotated[int, Option(min=4, help="In each reply.")] = 128,
    epochs: Annotated[int, Option(min=1)] = 8,
    out: Annotated[Path | None, Option(help="A folder to keep the checkpoint in.")] = None,
) -> None:
    torch.manual_seed(0)
    (checkpoint := Checkpoint(model)).weight_files()
    original = checkpoint.folder
    questions = [form.format(topic) for topic, form in product(_TOPICS, _FORMS)][:replies]
    texts, _ = trio.run(partial(reply_to, original, questions, tokens, "off", at_once=True))
    llama = AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32)
    head = train(llama, texts, epochs)
    with tempfile.TemporaryDirectory() as temporary:
        folder = out or Path(temporary)
        weights = shutil.ignore_patterns("*.safetensors*")
        shutil.copytree(original, folder, ignore=weights, dirs_exist_ok=True)
        save_as_glm(llama, head, folder)
        drafted, counts = trio.run(reply_to, folder, _HELD_OUT, tokens, "mtp")
    if drafted != trio.run(reply_to, original, _HELD_OUT, tokens, "off")[0]:
        raise SystemExit("the head changed a reply")
    print(
        f"on new questions, {counts.accepted_tokens} of {counts.drafted_tokens} drafts were "
        f"accepted: {counts.generated_tokens / counts.steps:.2f} tokens a step"
    )


if __name__ == "__main__":
    cli.run(main)
