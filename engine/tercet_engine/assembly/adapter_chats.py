"""Reads the chat template, the end tokens and the added tokens that an adapter was trained with.

Trainers save the whole tokenizer beside an adapter. Unless it has added tokens, and embeddings for
them, only its settings are read.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from tercet_engine.checkpoints.adapters import Adapter
from tercet_engine.checkpoints.text_files import read_json, read_text
from tercet_engine.inputs.tokenizer import Tokenizer, TokenizerData
from tercet_engine.loading.spec import ModelDescription
from tercet_engine.models.adapter_tables import vocabulary_with
from tercet_engine.models.architecture import Architecture
from tercet_engine.types.errors import LoadError

_ROLES = "bos_token", "eos_token"


class AdapterChat(NamedTuple):
    description: ModelDescription
    generation_config: dict[str, Any]


def read_adapter_chat(
    adapter: Adapter, base: ModelDescription, *, keeps_chats: bool
) -> AdapterChat | None:
    """None if its chats are its base model's. With `keeps_chats`, only its tokens may differ."""
    folder, arch = adapter.folder, base.architecture
    assert isinstance(arch, Architecture)
    settings = read_json(folder / "special_tokens_map.json")
    settings |= read_json(folder / "tokenizer_config.json")
    special = {role: _content(settings[role]) for role in _ROLES if settings.get(role)}
    templates, generation_config = (
        _templates(folder, settings),
        read_json(folder / "generation_config.json"),
    )
    if keeps_chats:
        templates, special, generation_config = {}, {}, {}
    vocabulary, tokenizer = vocabulary_with(adapter, arch), base.tokenizer
    if added := _added_tokens(folder, settings, tokenizer):
        if max(added.values()) < vocabulary and adapter.trains_embeddings:
            tokenizer = _with_own_vocabulary(folder, tokenizer)
        elif used := [
            t for t in added if any(t in x for x in (*templates.values(), *special.values()))
        ]:
            raise LoadError(  # the base would spell it out as text
                f"its chats use {used[0]} as token {added[used[0]]}, which the base model's "
                "tokenizer lacks; copy its tokenizer's files into the base model's folder"
            )
    own = base._replace(
        architecture=replace(arch, vocabulary=vocabulary),
        tokenizer=tokenizer.with_chat_settings(
            templates, special, settings.get("response_template")
        ),
        template=None if templates else base.template,
    )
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


def _added_tokens(folder: Path, settings: Mapping[str, Any], base: Tokenizer) -> dict[str, int]:
    """Those that its trainer has added or renamed."""
    added = {_content(each): int(i) for i, each in settings.get("added_tokens_decoder", {}).items()}
    stored = read_json(folder / "tokenizer.json").get("added_tokens", ())
    added |= {each["content"]: each["id"] for each in stored}
    return {token: at for token, at in added.items() if base.fast.token_to_id(token) != at}


def _with_own_vocabulary(folder: Path, base: Tokenizer) -> Tokenizer:
    own = Tokenizer(folder)
    if own.fast.get_vocab_size() < base.fast.get_vocab_size():
        raise LoadError("its tokenizer has fewer tokens than the base model's; is it another's?")
    settings = {**base.settings, "longest_token": own.longest_token}
    return Tokenizer(TokenizerData(own.fast, settings))


def _chat_settings(description: ModelDescription) -> list[object]:
    tokenizer, template = description.tokenizer, description.template
    sources = [template or tokenizer.chat_template(with_tools=each) for each in (False, True)]
    vocabulary = description.architecture.vocabulary, id(tokenizer.fast)
    return [*sources, *map(tokenizer.special_tokens.get, _ROLES), *vocabulary]


def _content(token: str | Mapping[str, Any]) -> str:
    return token if isinstance(token, str) else str(token["content"])
