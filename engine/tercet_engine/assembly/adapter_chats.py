"""Reads the chat template and the end tokens that a LoRA adapter was trained with.

Trainers save the whole tokenizer beside an adapter. Its vocabulary is the base model's, as an
adapter has no embeddings, so only its settings are read.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tercet_engine.checkpoints.text_files import read_json, read_text
from tercet_engine.inputs.tokenizer import Tokenizer
from tercet_engine.loading.spec import ModelDescription
from tercet_engine.types.errors import LoadError

_ROLES = "bos_token", "eos_token"


class AdapterChat(NamedTuple):
    description: ModelDescription
    generation_config: dict[str, Any]


def read_adapter_chat(folder: Path, base: ModelDescription) -> AdapterChat | None:
    """None if its chats are the same as its base model's."""
    settings = read_json(folder / "special_tokens_map.json")
    settings |= read_json(folder / "tokenizer_config.json")
    special = {role: _content(settings[role]) for role in _ROLES if settings.get(role)}
    templates = _templates(folder, settings)
    _check_tokens(folder, settings, base.tokenizer, [*templates.values(), *special.values()])
    tokenizer = base.tokenizer.with_chat_settings(
        templates, special, settings.get("response_template")
    )
    own = base._replace(tokenizer=tokenizer, template=None if templates else base.template)
    generation_config = read_json(folder / "generation_config.json")
    differs = generation_config or _chat_settings(own) != _chat_settings(base)
    return AdapterChat(own, generation_config) if differs else None


def _templates(folder: Path, settings: Mapping[str, Any]) -> dict[str, str]:
    """By name. As in transformers, a file of its own goes before `tokenizer_config.json`."""
    stated = read_json(folder / "chat_template.json").get("chat_template")
    stated = stated or settings.get("chat_template") or {}
    if isinstance(stated, list):
        stated = {each["name"]: each["template"] for each in stated}
    files = {
        "default": folder / "chat_template.jinja",
        "tool_use": folder / "additional_chat_templates/tool_use.jinja",
    }
    in_files = {name: read_text(path) for name, path in files.items() if path.is_file()}
    return in_files or ({"default": stated} if isinstance(stated, str) else dict(stated))


def _check_tokens(
    folder: Path, settings: Mapping[str, Any], base: Tokenizer, used: list[str]
) -> None:
    """Some trainers rename a token, or add one. The base would spell it out as text."""
    added = {_content(each): int(i) for i, each in settings.get("added_tokens_decoder", {}).items()}
    stored = read_json(folder / "tokenizer.json").get("added_tokens", ())
    added |= {each["content"]: each["id"] for each in stored}
    for token, token_id in added.items():
        if base.fast.token_to_id(token) != token_id and any(token in text for text in used):
            raise LoadError(
                f"its chats use {token} as token {token_id}, which the base model's tokenizer "
                "lacks; copy its tokenizer's files into the base model's folder"
            )


def _chat_settings(description: ModelDescription) -> list[object]:
    tokenizer, template = description.tokenizer, description.template
    sources = [template or tokenizer.chat_template(with_tools=each) for each in (False, True)]
    return [*sources, *map(tokenizer.special_tokens.get, _ROLES)]


def _content(token: str | Mapping[str, Any]) -> str:
    return token if isinstance(token, str) else str(token["content"])
