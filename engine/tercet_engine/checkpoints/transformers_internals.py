"""Every use of a name that transformers does not export, and so may move in any release.

`find` imports a name when it is first needed. Methods are called directly, and listed for the test.
"""

import pkgutil
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from tercet_engine.types.errors import LoadError

MODULES = {
    "render_jinja_template": "utils.chat_template_utils",
    "ResponseParser": "utils.chat_parsing",
    "ResponseParser.feed": "utils.chat_parsing",
    "ResponseParser.finalize": "utils.chat_parsing",
    "parse_response": "utils.chat_parsing",
    "load_response_template": "utils.chat_parsing.response_templates",
    "ResponseTemplate.truncate_past_last_anchor": "utils.chat_parsing.response_templates",
    "PreTrainedModel._can_set_attn_implementation": "modeling_utils",
    "PreTrainedModel._from_config": "modeling_utils",
    "get_vision_interpolation_indices_and_weights": "vision_utils",
    "convert_tekken_tokenizer": "integrations.mistral.tokenizer",
    "get_vision_position_ids": "vision_utils",
    # The image processors that work with PIL, and so need no torchvision.
    "Gemma3ImageProcessorPil": "models.gemma3.image_processing_pil_gemma3",
    "Gemma4ImageProcessorPil": "models.gemma4.image_processing_pil_gemma4",
    "GotOcr2ImageProcessorPil": "models.got_ocr2.image_processing_pil_got_ocr2",
    "Idefics3ImageProcessorPil": "models.idefics3.image_processing_pil_idefics3",
    "Qwen2VLImageProcessorPil": "models.qwen2_vl.image_processing_pil_qwen2_vl",
    "SmolVLMImageProcessorPil": "models.smolvlm.image_processing_pil_smolvlm",
}


@cache
def find(name: str) -> Any:
    module = f"transformers.{MODULES[name]}"
    try:
        return pkgutil.resolve_name(f"{module}:{name}")
    except (ImportError, AttributeError) as error:
        raise LoadError(f"this version of transformers has no {name} in {module}") from error


def can_replace_attention(model_class: Any) -> bool:
    return bool(model_class._can_set_attn_implementation())


def model_class(auto_class: Any, config: Any) -> Any:
    return auto_class._model_mapping[type(config)]


def whisper_languages() -> Mapping[str, str]:
    """Each one's English name, by its code."""
    return dict(pkgutil.resolve_name("transformers.models.whisper.tokenization_whisper:LANGUAGES"))


def build_model(model_class: Any, config: Any) -> Any:
    return model_class._from_config(config)


class ResponseTemplate:
    """A compiled description of the fields of a reply, such as its reasoning and its tool calls."""

    def __init__(self, spec: Mapping[str, Any]) -> None:
        self._compiled = find("load_response_template")(dict(spec))
        fields = self._compiled.fields.items()
        self.delimiters = {name: (field.open_re, field.close_re) for name, field in fields}
        """The patterns that open and close each field. Either may be None."""

    def last_turn(self, prompt: str) -> str:
        return str(self._compiled.truncate_past_last_anchor(prompt))

    def streaming_parser(self, prefix: str) -> Any:
        return find("ResponseParser")(self._compiled, prefix=prefix)

    def parse(self, text: str, tools: Sequence[Mapping[str, Any]] | None) -> Any:
        return find("parse_response")(text, self._compiled, prefix="", tools=tools)
