"""Chooses one model's GGUF files from a folder or a repository, which may hold many."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from tercet_engine.checkpoints.ollama.store import Modelfile
from tercet_engine.types.errors import LoadError

_SPLIT = re.compile(r"-(\d{5})-of-(\d{5})(\.gguf)$", re.IGNORECASE)
_MAX_SPLITS = 1024
_DRAFTS = "(mtp|eagle3|dflash2?|dspark)"
# A vision projector; or a head for drafts, by its folder or by the start of its name.
_SIDECAR = re.compile(rf"mmproj|(^|/){_DRAFTS}([-_./]|$)", re.IGNORECASE)
# Elsewhere in a name, it may mean such a head, or a whole model that has one.
_MAY_BE_SIDECAR = re.compile(rf"[-_.]{_DRAFTS}([-_./]|$)", re.IGNORECASE)
_PROJECTOR = re.compile(r"(?!\.).*mmproj.*\.gguf", re.IGNORECASE)
_RANKS = {"BF16": 0, "F32": 1, "F16": 2}  # the first two hold the published weights exactly
_IMATRIX = re.compile(r"(^|[-.])imatrix(_\w+)?\.gguf", re.IGNORECASE)
_TYPE = re.compile(r"(?<![a-z0-9])(UD-)?([IT]?Q\d(_[a-z0-9]+)+|B?F(16|32)|MXFP4\w*)", re.IGNORECASE)


class GgufSource(NamedTuple):
    paths: Sequence[Path]
    """The model's file, or its splits in order."""
    projector: Path | None = None
    names_projector: bool = False
    """Whether `--mmproj` chose it, or chose to have none."""
    modelfile: Modelfile = Modelfile()


def loads_from_gguf(model_type: object) -> bool:
    return not re.match(r"qwen4|muse|mistral4|minicpm5|lfm2_moe|lfm3|nemotron", str(model_type))


def has_only_gguf(files: Sequence[str]) -> bool:
    others = any(
        file.endswith((".safetensors", "pytorch_model.bin", ".index.json")) for file in files
    )
    return bool(_models(files)) and not others


def splits_of(name: str) -> list[str]:
    """All the files of the model that this one belongs to."""
    if not (split := _SPLIT.search(name)) or not 0 < int(split[2]) <= _MAX_SPLITS:
        return [name]
    numbers = range(1, int(split[2]) + 1)
    return [f"{name[: split.start()]}-{n:05}-of-{split[2]}{split[3]}" for n in numbers]


def choose(source: str, files: Sequence[str], tag: str | None, default: str = "") -> list[str]:
    """`tag` is a quantization, such as `Q4_K_M`, or a file's name, in any case."""
    if not (models := _models(files)):
        raise LoadError(f"{source} has no GGUF file of a model")
    if tag and (named := _exactly(tag, models)):
        return splits_of(models[named])
    if tag and _exactly(tag, map(_stem, filter(_SIDECAR.search, files))):
        raise LoadError(
            f"{tag} in {source} is a vision projector or a head for drafts, not a model"
        )
    found = [*models]
    if wanted := tag or (default if len(models) > 1 else ""):
        ending = re.compile(rf"(^|[-._/]){re.escape(_stem(wanted))}$", re.IGNORECASE)
        inside = re.compile(rf"(^|[-._/]){re.escape(wanted)}(_MOE)?($|[-./])", re.IGNORECASE)
        found = [*filter(ending.search, models)] or [*filter(inside.search, models)]
        # `Q4_K_M` also ends `UD-Q4_K_M`, which it means only if there is no other.
        found = [stem for stem in found if _label(stem).lower() == wanted.lower()] or found
    if not all(map(_MAY_BE_SIDECAR.search, models)):
        found = [stem for stem in found if not _MAY_BE_SIDECAR.search(stem)]
    if len(found) == 1:
        return splits_of(models[found[0]])
    labels = [*map(_label, models)]
    choices = ", ".join(labels if len(set(labels)) == len(labels) else models.values())
    problem = f"no GGUF file for {tag}" if tag and not found else "several GGUF models"
    raise LoadError(f"{source} has {problem}; choose as {source}:NAME, from {choices}")


def tagged_models(files: Sequence[str]) -> dict[str, list[str]]:
    """Each model's files, by the shortest tag that chooses it."""
    models = _models(files)
    labels = [*map(_label, models)]
    tags = labels if len({label.lower() for label in labels}) == len(labels) else models
    return {tag: splits_of(file) for tag, file in zip(tags, models.values(), strict=True)}


def projectors_for(model: str, files: Sequence[str]) -> list[str]:
    """The vision projectors that may be this model's. Of one in several types, only the best."""
    folders = PurePosixPath(model).parent, PurePosixPath(".")
    paths = [PurePosixPath(f) for f in sorted(files) if _PROJECTOR.fullmatch(PurePosixPath(f).name)]
    near = next(filter(None, ([p for p in paths if p.parent == each] for each in folders)), [])
    best: dict[str, str] = {}
    for path in sorted(near, key=lambda path: _RANKS.get(_label(path.stem).upper(), len(_RANKS))):
        best.setdefault(_title(path.name), str(path))
    own = best.get(_title(PurePosixPath(model).name))
    return [own] if own else [*best.values()]


def _title(name: str) -> str:
    """What a model's files have in common."""
    return re.sub(r"mmproj|[\W_]", "", _TYPE.sub("", _stem(name)).lower())


def _exactly(name: str, stems: Iterable[str]) -> str | None:
    """The one with this path or, failing that, this name in any folder."""
    wanted, known = _stem(name).lower(), [*stems]
    found = [stem for stem in known if stem.lower() == wanted]
    found = found or [stem for stem in known if PurePosixPath(stem).name.lower() == wanted]
    return found[0] if len(found) == 1 else None


def _models(files: Sequence[str]) -> dict[str, str]:
    """One file of each, by the name that its splits share."""
    paths = (PurePosixPath(file) for file in sorted(files) if file.lower().endswith(".gguf"))
    kept = (path for path in paths if _is_model(path.name) and not _SIDECAR.search(str(path)))
    return {_stem(str(path)): str(path) for path in kept}


def _is_model(name: str) -> bool:
    # A quantization that was made with an importance matrix may be named for it too.
    is_imatrix = _IMATRIX.search(name) and not re.search(r"Q\d_", name, re.IGNORECASE)
    return not (name.startswith(".") or is_imatrix)


def _stem(name: str) -> str:
    return re.sub(r"\.gguf$", "", _SPLIT.sub(r"\3", name), flags=re.IGNORECASE)


def _label(stem: str) -> str:
    return [stem, *(kind[0] for kind in _TYPE.finditer(stem))][-1]
