"""Finds a model in Ollama's store: a manifest for each name, whose layers are files in `blobs/`."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tercet_engine.checkpoints.text_files import read_json, read_text
from tercet_engine.types.errors import LoadError, as_load_error

# A user's own, and then those of the Linux service, as its installer and distributions set it up.
_FOLDERS = (
    *("~/.ollama/models", "/usr/share/ollama/.ollama/models"),
    *("/var/lib/ollama/.ollama/models", "/var/lib/ollama/models", "/var/lib/ollama"),
)
_DEFAULT_PLACE = "registry.ollama.ai", "library"
_NAME = re.compile(r"((?:[\w.:-]+/){0,2}\w[\w.-]*)(?::(\w[\w.-]*))?")
_MEDIA_TYPE = "application/vnd.ollama.image."
_KNOWN_LAYERS = {"model", "projector", "template", "system", "params", "messages"}
_HARMLESS_LAYERS = {"license", "draft"}

_PARAMETERS = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "typical_p")},
    **{name: name for name in ("presence_penalty", "frequency_penalty", "repeat_last_n")},
    "repeat_penalty": "repetition_penalty",
    "num_predict": "max_new_tokens",
    "stop": "stop_strings",
    "seed": "default_seed",
}
# These tune Ollama itself, or a sampler that is refused if it is on. `num_ctx` would cut prompts.
_IGNORED = re.compile(
    r"(draft_)?num_\w+|use_m\w+|\w+_(gpu|vram|kv|all|only)|numa|mirostat_\w+|penalize_newline"
)
_NEUTRAL = {"tfs_z": (1,), "mirostat": (0,)}
_PENALTY_WINDOW = 64  # Ollama's default


class Modelfile(NamedTuple):
    """What Ollama keeps beside a model's weights."""

    generation_config: Mapping[str, Any] = {}
    messages: Sequence[Mapping[str, str]] = ()
    """Its system prompt, and any turns that begin each chat."""
    template: str | None = None
    """In Go's syntax. It is empty if Ollama's code writes the prompts."""
    files: Sequence[Path] = ()


class OllamaModel(NamedTuple):
    weights: Path
    projector: Path | None
    modelfile: Modelfile


def find_manifest(model: str) -> Path | None:
    """As in Ollama, case does not count, and the tag defaults to `latest`."""
    return next((path for name, path in manifests() if name.lower() == _normalized(model)), None)


def manifests() -> Iterator[tuple[str, Path]]:
    """Each model's shortest name, with its tag."""
    for folder in _folders():
        for path in sorted(folder.glob("manifests/*/*/*/*")):
            *place, tag = path.parts[-4:]
            if path.is_file() and not tag.startswith("."):
                yield f"{_shortest(place)}:{tag}", path


def not_found(model: str) -> LoadError:
    name = model.partition(":")[0]
    if name.startswith(("hf.co/", "huggingface.co/")):
        remedy = f"`tercet serve {model.partition('/')[2]}` gets it from Hugging Face"
    else:
        remedy = (
            f"to get it from Hugging Face, search for it at https://huggingface.co/models?search="
            f"{name.rpartition('/')[2]}, and run `tercet serve ORG/REPO` or `ORG/REPO:Q4_K_M`"
        )
    others = [each for each, _ in manifests() if each.lower().startswith(f"{name.lower()}:")]
    has = f", which has {', '.join(others)}" if others else ""
    return LoadError(f"{model} is not in Ollama's store at {_folders()[0]}{has}; {remedy}")


def read_model(model: str, manifest: Path) -> OllamaModel:
    layers: dict[str, list[Path]] = {}
    with as_load_error(f"{manifest} is not a valid manifest"):
        for layer in read_json(manifest)["layers"] or ():
            kind = layer["mediaType"].removeprefix(_MEDIA_TYPE).partition(";")[0]
            if kind in _KNOWN_LAYERS:
                layers.setdefault(kind, []).append(_blob(model, manifest, layer))
            elif kind not in _HARMLESS_LAYERS:
                raise LoadError(f"{model} has a layer of the type {kind}, which is not supported")
    if len(weights := layers.pop("model", [])) != 1:
        raise LoadError(f"{model} must have one GGUF file in Ollama's store, not {len(weights)}")
    files = {kind: paths[-1] for kind, paths in layers.items()}
    projector = files.pop("projector", None)
    with as_load_error(f"the settings of {model} are not valid"):
        messages = read_json(files["messages"], list) if "messages" in files else []
        if "system" in files and (system := read_text(files["system"])):
            messages.insert(0, {"role": "system", "content": system})
        parameters = read_json(files["params"]) if "params" in files else {}
        modelfile = Modelfile(
            _generation_config(model, parameters, weights[0]),
            [{"role": str(each["role"]), "content": str(each["content"])} for each in messages],
            read_text(files["template"]) if "template" in files else "",
            [*files.values()],
        )
    return OllamaModel(weights[0], projector, modelfile)


def _folders() -> list[Path]:
    named = os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'")
    return [Path(os.path.expanduser(each)) for each in ([named] if named else _FOLDERS)]  # noqa: PTH111


def _normalized(model: str) -> str | None:
    if not (match := _NAME.fullmatch(model)):
        return None
    parts = match[1].lower().split("/")
    return (
        f"{_shortest([*_DEFAULT_PLACE[: 3 - len(parts)], *parts])}:{match[2] or 'latest'}".lower()
    )


def _shortest(place: Sequence[str]) -> str:
    implied = 2 if tuple(place[:2]) == _DEFAULT_PLACE else int(place[0] == _DEFAULT_PLACE[0])
    return "/".join(place[implied:])


def _blob(model: str, manifest: Path, layer: Mapping[str, Any]) -> Path:
    if not (digest := re.fullmatch(r"sha256[:-]([0-9a-fA-F]{64})", layer["digest"])):
        raise ValueError(f"{layer['digest']!r:.80} is not a digest")
    path = manifest.parents[4] / "blobs" / f"sha256-{digest[1]}"
    if not path.is_file() or path.stat().st_size != layer.get("size", path.stat().st_size):
        raise LoadError(f"{path} is missing or cut short; `ollama pull {model}` fetches it again")
    return path


def _generation_config(model: str, parameters: Mapping[str, Any], weights: Path) -> dict[str, Any]:
    given = {name: value for name, value in parameters.items() if value is not None}
    if any("penalty" in name for name in given):
        given.setdefault("repeat_last_n", _PENALTY_WINDOW)
    for name, value in given.items():
        if not (name in _PARAMETERS or _IGNORED.fullmatch(name) or value in _NEUTRAL.get(name, ())):
            raise LoadError(
                f"{model} sets {name} to {value!r:.40}, which is not supported; "
                f"to go without its settings, serve {weights}"
            )
    for name in "num_predict", "seed":
        if given.get(name, 0) < 0:  # no limit, or a random one
            del given[name]
    return {ours: given[its] for its, ours in _PARAMETERS.items() if its in given}
