"""The fields of other servers and APIs that change a reply: each is honoured, or gets a 400.

They are those of vLLM, SGLang, llama.cpp, Ollama, TGI, transformers, KoboldCpp, LM Studio,
OpenRouter, Mistral, DeepSeek, Gemini and Cohere, and those that only another of our routes has.
A route's own fields come first, and names in camelCase count as in snake_case.

A field that only tunes one of these, as `mirostat_tau` does, has no effect by itself, and passes.
"""

from collections.abc import Callable, Collection, Mapping, Sized
from functools import lru_cache
from types import UnionType
from typing import Any, NamedTuple

from pydantic.alias_generators import to_snake

from tercet_server.api.common.fields import MAX_NAME_LENGTH, UnknownField, by_name
from tercet_server.http.errors import invalid, unsupported

LIMITS = "max_output_tokens", "max_completion_tokens", "max_tokens"
MAX_UNKNOWN_FIELDS = 1000  # each costs microseconds, with the GIL held
_EMPTY: tuple[Any, ...] = (None, "", [], {})
_to_snake = lru_cache(MAX_UNKNOWN_FIELDS)(to_snake)  # a long history repeats its names


class _Renamed(NamedTuple):
    ours: str
    convert: Callable[[Any], Any] = lambda value: value
    """Gives our value, or None if theirs asks for nothing."""
    shape: type | UnionType = object
    """A value of another type is some other program's field of the same name."""


class _Unsupported(NamedTuple):
    feature: str
    instead: str = ""
    neutral: tuple[Any, ...] = (0,)
    """The values that ask for nothing, besides empty ones. 0 is also false."""
    shape: type | UnionType = object


def _unless_default(value: Any) -> Any:
    return None if value == -1 else value


def _opposite(value: Any) -> Any:
    return not value if isinstance(value, bool) else value


def _as_response_format(value: Any) -> Any:
    """Ollama's is "json" or a schema. Responses' and Anthropic's are already like ours."""
    if isinstance(value, dict) and value.get("type") not in ("text", "json_object", "json_schema"):
        return {"type": "json_schema", "schema": value}
    return {"type": "json_object"} if value == "json" else value


_WRAPPERS = {
    *("options", "parameters", "params", "sampling_params", "generation_config", "config"),
    *("extra_body", "extra_args", "extra_params", "model_kwargs", "generate_kwargs", "nvext"),
    *("inference_config", "google", "thinking_config", "text", "output_config"),
}
"""Objects whose fields count as the request's own."""

_ROWS: Mapping[str, _Renamed | _Unsupported] = {
    # Limits
    "max_new_tokens max_output_tokens max_tokens_to_sample": _Renamed("max_tokens"),
    "max_gen_len max_predicted_tokens max_token_count num_predict": _Renamed("max_tokens"),
    "n_predict": _Renamed("max_tokens", _unless_default),
    "max_length": _Unsupported("this limit", "max_tokens"),
    "min_new_tokens": _Renamed("min_tokens"),
    "min_length ban_eos_token use_default_badwordsids": _Unsupported("this minimum", "min_tokens"),
    "max_time": _Renamed("deadline_seconds"),
    "t_max_predict_ms": _Unsupported("this limit", "deadline_seconds", (0, -1)),
    "truncate_prompt_tokens truncate": _Unsupported("cutting the prompt"),
    "candidate_count num_return_sequences num_generations n_cmpl": _Renamed("n"),
    # Stops
    "stop_sequences stop_sequence stop_strings stopping_strings": _Renamed("stop"),
    "stop_words end_sequences": _Renamed("stop"),
    "eos_token_id eos_token_ids": _Renamed("stop_token_ids"),
    "stop_regex n_indent repetition_detection": _Unsupported("this way of stopping", "stop"),
    "bypass_eos": _Renamed("ignore_eos"),
    # Samplers
    "do_sample": _Renamed("temperature", lambda samples: None if samples else 0),
    "temp": _Renamed("temperature", shape=int | float),
    "k top_k_sampling": _Renamed("top_k", shape=int | float),
    "p top_p_sampling": _Renamed("top_p", shape=int | float),
    "min_p_sampling": _Renamed("min_p"),
    "repeat_penalty rep_pen": _Renamed("repetition_penalty"),
    "random_seed sampler_seed": _Renamed("seed", _unless_default),
    "logit_biases": _Renamed("logit_bias"),
    "typical_p typical typ_p tfs tfs_z top_h min_keep": _Unsupported(
        "this sampler", "top_p", (0, 1)
    ),
    "top_a epsilon_cutoff eta_cutoff xtc_probability": _Unsupported("this sampler", "min_p"),
    "top_n_sigma top_nsigma nsigma adaptive_target": _Unsupported("this sampler", "min_p", (0, -1)),
    "mirostat mirostat_mode smoothing_factor skew": _Unsupported("this sampler", "temperature"),
    "dynatemp_range dynamic_temperature": _Unsupported("this sampler", "temperature"),
    "samplers sampler_order sampler_priority temperature_last": _Unsupported("ordering samplers"),
    "dry_multiplier no_repeat_ngram_size encoder_no_repeat_ngram_size penalty_alpha": _Unsupported(
        "this penalty", "repetition_penalty"
    ),
    "encoder_repetition_penalty": _Unsupported("this penalty", "repetition_penalty", (1,)),
    "rep_pen_range repetition_penalty_range penalty_range": _Renamed(
        "repeat_last_n", lambda window: window or -1
    ),
    "use_beam_search diversity_penalty force_words_ids": _Unsupported("beam search"),
    "num_beams num_beam_groups beam_width": _Unsupported("beam search", "", (0, 1)),
    "guidance_scale cfg_scale negative_prompt": _Unsupported("guidance", neutral=(1,)),
    "watermark watermarking watermarking_config": _Unsupported("watermarking"),
    "logits_processors custom_logit_processor vllm_xargs token_healing dola_layers": _Unsupported(
        "this change to the logits"
    ),
    "exponential_decay_length_penalty": _Unsupported("this penalty", "max_tokens"),
    "bad_words bad_words_ids banned_strings banned_tokens custom_token_bans": _Unsupported(
        "banning words", "logit_bias"
    ),
    "suppress_tokens begin_suppress_tokens sequence_bias": _Unsupported("this bias", "logit_bias"),
    "allowed_token_ids forced_bos_token_id forced_eos_token_id": _Unsupported(
        "forcing tokens", "logit_bias", ()
    ),
    # Constraints
    "format output_format": _Renamed("response_format", _as_response_format),
    "guided_decoding": _Renamed("structured_outputs"),
    "regex_pattern": _Renamed("regex"),
    "response_schema response_json_schema schema structured json_mode": _Unsupported(
        "this way of asking for JSON", "response_format"
    ),
    "response_mime_type": _Unsupported("a media type", "response_format", ("text/plain",)),
    "grammar guided_grammar grammar_string ebnf structural_tag": _Unsupported(
        "a grammar of your own", "response_format, or structured_outputs.regex"
    ),
    "guided_whitespace_pattern whitespace_pattern disable_any_whitespace": _Unsupported(
        "choosing JSON's whitespace"
    ),
    "disable_additional_properties": _Unsupported("this", "additionalProperties in the schema"),
    # Tools
    "functions": _Unsupported("the older form of tool calling", "tools"),
    "function_call": _Unsupported("the older form of tool calling", "tools", ("none", "auto")),
    "tool_config strict_tools": _Unsupported("this setting", "tool_choice, or a tool's strict"),
    "web_search_options search_parameters enable_search": _Unsupported("web search"),
    "plugins connectors mcp_servers": _Unsupported("a tool on the server", "tools", shape=list),
    # Reasoning
    "think": _Renamed("enable_thinking"),
    "disable_reasoning": _Renamed("enable_thinking", _opposite),
    "effort thinking_level": _Renamed("reasoning_effort"),
    "thinking_budget thinking_budget_tokens max_thinking_tokens": _Renamed("thinking_token_budget"),
    "reasoning_budget reasoning_budget_tokens": _Renamed("thinking_token_budget"),
    "budget_tokens token_budget": _Renamed("thinking_token_budget"),
    "reasoning thinking reasoning_effort enable_thinking": _Unsupported(
        "setting reasoning in a text completion", "thinking_token_budget", (True,)
    ),
    "include_thoughts": _Renamed("include_reasoning"),
    "separate_reasoning parse_tool_calls": _Unsupported("raw output", "/v1/completions", (True,)),
    "reasoning_format": _Unsupported(
        "this format", "include_reasoning", ("auto", "deepseek", "parsed")
    ),
    "clear_thinking preserve_thinking": _Unsupported("this setting", "chat_template_kwargs", ()),
    # The prompt
    "system system_prompt system_instruction instructions preamble memory": _Unsupported(
        "this field", "a system message"
    ),
    "chat_history context": _Unsupported("this history", "messages", shape=list),
    "previous_response_id conversation cached_content": _Unsupported(
        "a stored history in this API", "messages"
    ),
    "documents": _Unsupported("this field", "chat_template_kwargs.documents", shape=list),
    "chat_template template": _Unsupported("a request's template", "--chat-template", shape=str),
    "raw": _Unsupported("leaving out the template", "/v1/completions", shape=bool),
    "safe_prompt prompt_mode": _Unsupported("a built-in prompt", "a system message"),
    "images image_data multi_modal_data": _Unsupported("this field", "an image in a message"),
    "mm_processor_kwargs media_io_kwargs": _Unsupported("setting how images are processed"),
    "prompt_embeds input_ids": _Unsupported("this input", "token ids as the prompt"),
    "suffix input_prefix input_suffix input_extra": _Unsupported(
        "filling in the middle in this way", "prompt and suffix at /v1/completions"
    ),
    "add_bos_token": _Renamed("add_special_tokens", lambda adds: None if adds else False),
    "special_tokens": _Unsupported("escaping a text completion", neutral=("parse", "auto")),
    "lora lora_path lora_request adapter_id": _Unsupported(
        "this field", "the adapter as the model"
    ),
    # The output
    "no_stop_trim include_stop_sequence": _Renamed("include_stop_str_in_output"),
    "trim_stop": _Renamed("include_stop_str_in_output", _opposite),
    "render_special": _Renamed("skip_special_tokens", _opposite),
    "return_tokens": _Renamed("return_token_ids"),
    "detokenize": _Unsupported("a reply with no text", "return_token_ids", (True,)),
    "echo return_full_text": _Unsupported("repeating the prompt here", "echo at /v1/completions"),
    "top_logprobs n_probs top_n_tokens response_logprobs return_logprob top_logprobs_num": (
        _Unsupported("this way of asking for logprobs", "logprobs in a chat or text completion")
    ),
    "logprob_token_ids post_sampling_probs decoder_input_details": _Unsupported(
        "this kind of logprobs", "logprobs"
    ),
    "return_tokens_as_token_ids": _Unsupported("naming tokens by id in this API"),
    "return_prompt_text": _Unsupported("returning the prompt", "/tokenize"),
    "return_hidden_states return_routed_experts": _Unsupported("returning the model's internals"),
    "modalities response_modalities audio": _Unsupported(
        "output other than text", neutral=(0, ["text"], ["TEXT"])
    ),
    "moderation": _Unsupported("moderation"),
}
# Inside messages and tools most of those names mean something else, as an audio part's `format`.
_ITEM_ROWS = {
    "prefix partial": _Unsupported("this field here", "continue_final_message", shape=bool),
    "images parts": _Unsupported("this field", "content", shape=list),
    "tool_calls reasoning_content": _Unsupported("this field here", "this API's own items"),
    "input_schema parameters_json_schema parameter_definitions": _Unsupported(
        "this name for a schema", "parameters"
    ),
}
_FIELDS = by_name(_ROWS)
_ITEM_FIELDS = by_name(_ITEM_ROWS)


def translate(body: Mapping[str, Any], own: Collection[str]) -> dict[str, Any]:
    """The request under a route's `own` names. Unknown fields stay, named by their paths."""
    result = {name: value for name, value in body.items() if name in own and value is not None}
    others = _flattened({k: v for k, v in body.items() if k not in own}, own)
    others.sort(key=lambda field: field[1] == "do_sample")  # last, as it overrides a temperature
    for param, name, value in others:
        row = _row(name, value, own)
        if not isinstance(row, _Renamed):
            result[param] = value
        elif (converted := row.convert(value)) is not None:
            if row.ours not in own:
                raise unsupported(f"{row.ours}, in this API,", param)
            for ours in LIMITS if row.ours in LIMITS else [row.ours]:
                if name != "do_sample" and _contradicts(result.get(ours), converted):
                    raise invalid(f"{param} contradicts {ours}; send only {ours}", param)
            result[row.ours] = converted
    for param, name, value in others:
        if isinstance(row := _row(name, value, own), _Unsupported):
            _check(param, row, value)
    return result


def check_nested(field: UnknownField, own: Collection[str]) -> None:
    """For an unknown field within one of the route's `own`, such as `reasoning.max_new_tokens`."""
    if "[" in field.within:
        row = _ITEM_FIELDS.get(_to_snake(field.name))
        is_repeat = field.name == "parts" and "content" in field.beside  # as Vercel's useChat sends
        if row and isinstance(field.value, row.shape) and not is_repeat:
            _check(field.param, row, field.value)
        return
    for param, name, value in _flattened({field.name: field.value}, own, field.within):
        found = _row(name, value, own)
        if isinstance(found, _Renamed):
            raise invalid(f"{param} has no effect there; send {found.ours} at the top level", param)
        if found:
            _check(param, found, value)


def check_count(unknown_fields: Sized) -> None:
    if len(unknown_fields) > MAX_UNKNOWN_FIELDS:
        raise invalid(f"the request has more than {MAX_UNKNOWN_FIELDS} unknown fields")


def _contradicts(ours: Any, theirs: Any) -> bool:
    """One stop may be sent alone, or in a list."""
    return ours not in (*_EMPTY, theirs, [theirs]) and [ours] != theirs


def _row(name: str, value: Any, own: Collection[str]) -> _Renamed | _Unsupported | None:
    if name == "think" and value in ("minimal", "low", "medium", "high", "max"):  # Ollama's levels
        name = "effort"
    row = _Renamed(name) if name in own else _FIELDS.get(name)
    return row if row and isinstance(value, row.shape) else None


def _flattened(
    fields: Mapping[str, Any], own: Collection[str], within: str = ""
) -> list[tuple[str, str, Any]]:
    """Each field that is not empty: its path, its name in snake_case, and its value."""
    found = []
    for key, value in fields.items():
        if value not in _EMPTY:
            param, name = within + key[:MAX_NAME_LENGTH], _to_snake(key[:MAX_NAME_LENGTH])
            is_wrapper = name in _WRAPPERS and name not in own and isinstance(value, dict)
            found += _flattened(value, own, f"{param}.") if is_wrapper else [(param, name, value)]
            check_count(found)
    return found


def _check(param: str, row: _Unsupported, value: Any) -> None:
    if value not in (*_EMPTY, *row.neutral):
        raise unsupported(row.feature, param, row.instead)
