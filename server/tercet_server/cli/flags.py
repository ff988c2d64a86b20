"""Makes a command's flags from the settings, and groups them in its help."""

import inspect
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Annotated, Any

import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo
from typer.core import TyperCommand

from tercet_server.cli.process import fail
from tercet_server.cli.settings import Settings, flag_of
from tercet_server.cli.spelling import FROM_VLLM

GROUPS = {
    "Model": "model config served_name aliases revision mmproj allow_pickle random_weights "
    "lora chat_template chat_format special_tokens defaults truncate_inputs",
    "Hardware": "backend device dtype quantize kv_cache_dtype exact threads overlap",
    "Speculative decoding": "speculate draft_model",
    "Sizes": "max_context kv_cache_tokens step_tokens max_running max_waiting default_max_tokens "
    "max_body_bytes",
    "Disk caches": "cache_dir cache_bytes kv_disk_bytes",
    "Workers": "replicas tp isolate ray step_timeout",
    "Network and access": "host port api_key admin_key allow_origin allow_host allow_image_urls",
    "Serving": "all on_demand idle_timeout max_connections max_upload_bytes max_audio_seconds "
    "max_inflight_bytes store_bytes "
    "store_seconds request_timeout stall_timeout drain_timeout otlp_traces_endpoint",
}
_METAVARS = {
    "config": "FILE",
    "chat_template": "FILE",
    "aliases": "NAME",
    "defaults": "JSON",
    "mmproj": "FILE",
    "ray": "ADDRESS",
    "special_tokens": "MODE",
    "quantize": "METHOD",
    "speculate": "METHOD",
    "otlp_traces_endpoint": "URL",
}


class SettingsCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for flag in (each.partition("=")[0] for each in args if each.startswith("-")):
            name = "tensor_parallel_size" if flag == "-tp" else flag.lstrip("-").replace("-", "_")
            if ours := FROM_VLLM.get(name):
                fail(f"{flag} is vLLM's; the nearest flag here is {flag_of(ours)}")
            if flag == "--model":
                fail(f"the model needs no flag: {ctx.command_path} MODEL")
        return super().parse_args(ctx, args)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            title = getattr(parameter, "rich_help_panel", None) or "Options"
            sections.setdefault(title, []).extend(filter(None, [parameter.get_help_record(ctx)]))
        for title, rows in sections.items():
            with formatter.section(title):
                formatter.write_dl(rows)


def with_flags(groups: Iterable[str], but: Collection[str] = ()) -> Callable[[Any], Any]:
    """Has a function's `**flags` stand for the settings in these groups."""

    def decorate(function: Any) -> Any:
        *own, _ = inspect.signature(function).parameters.values()
        parameters = [
            *own,
            *(p for group in groups for p in _parameters(group) if p.name not in but),
        ]
        function.__signature__ = inspect.Signature(parameters)
        function.__annotations__ = {each.name: each.annotation for each in parameters}
        return function

    return decorate


def _parameters(group: str) -> Iterator[inspect.Parameter]:
    """Values stay strings, so they are parsed as the variables are."""
    for name in GROUPS[group].split():
        field = Settings.model_fields[name]
        declare: Any = typer.Argument if name == "model" else typer.Option
        kind: Any = list[str] if name == "model" or field.default == [] else str
        described = {"help": _help(field), "rich_help_panel": group}
        if field.annotation in (bool, bool | None):
            kind = bool
        else:
            described["metavar"] = _metavar(name, field)
        annotation = Annotated[kind | None, declare(**described)]
        yield inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
        )


def _help(field: FieldInfo) -> str:
    shown = ", ".join(field.default) if isinstance(field.default, list) else field.default
    default = f"  [default: {shown}]" if shown and not isinstance(shown, BaseModel) else ""
    return f"{field.description}{default}".replace("`", "")


def _metavar(name: str, field: FieldInfo) -> str:
    if name.endswith(("timeout", "seconds")):
        return "SECONDS"
    usual = "N" if field.annotation in (int, int | None) else name.rpartition("_")[2].upper()
    return _METAVARS.get(name, usual)
