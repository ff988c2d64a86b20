"""Builds a GGUF file's tokenizer. It has the vocabulary, but only a name for the rest."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers
from tokenizers import pre_tokenizers as pre
from tokenizers.processors import TemplateProcessing

from tercet_engine.checkpoints.gguf.encoder_tokenizers import unigram, word_pieces, wordpiece
from tercet_engine.types.errors import LoadError

logger = logging.getLogger(__name__)

_SPACE = "\u2581"
_ENDS = "eos", "eot", "eom"
_ADDED = TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# The file lacks `generation_config.json`'s list of end tokens. These are on those lists.
_END_TOKENS = {
    *("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>"),
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<turn|>", "<|observation|>"),
}
_MARKER = re.compile(r"<[|\uff5c][^<>\s]+[|\uff5c]>|<(?:start|end)_of_turn>")
_SPARE = re.compile(r"<unused\d+>|\[PAD\d+\]")
_MAX_MERGED_CHARACTERS = 256  # finding a token's merges takes time quadratic in its length

# The parts of the published patterns.
_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOLS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|\s+(?!\S)|\s+"


def _gpt4(number: str, letter: str = r"\p{L}") -> str:
    return rf"{_SUFFIX}|{_LEAD}[{letter}]+|{number}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(number: str, suffix: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{number}|{_SYMBOLS}[\r\n/]*|{_SPACES}"


class _Pipeline(NamedTuple):
    splits: Sequence[str]
    """Patterns, each of which cuts up the pieces of the one before."""
    ignore_merges: bool = False
    """Whether a piece that is in the vocabulary is taken whole."""
    nfc: bool = False
    adds_bos: bool = False


TEKKEN_SPLIT = _by_case(_DIGIT)
_CJK = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
_DEEPSEEK_V3 = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES
)
_DEEPSEEK_CODER = r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT
_SEED_CODER = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|{_DIGIT}| ?[^\s\p{{L}}\p{{N}}\r\n]+|{_SPACES}"
# By the names that `tokenizer.ggml.pre` may have.
_PIPELINES = {
    "gpt-2 phi-2 mellum granite-docling trillion roberta-bpe": _Pipeline([_GPT2]),
    "modern-bert": _Pipeline([_GPT2], nfc=True),
    "smollm starcoder refact minerva-7b": _Pipeline([_DIGIT, _GPT2]),
    "llama-bpe llama3 llama-v3 lfm2 midm-2.0": _Pipeline([_gpt4(_DIGITS)], True, adds_bos=True),
    "smaug-bpe glm4 chatglm-bpe": _Pipeline([_gpt4(_DIGITS)], True),
    "dbrx": _Pipeline([_gpt4(_DIGITS)]),
    "qwen2 deepseek-r1-qwen megrez": _Pipeline([_gpt4(_DIGIT)], nfc=True),
    "qwen35": _Pipeline([_gpt4(_DIGIT, r"\p{L}\p{M}")], nfc=True),
    "tekken pixtral": _Pipeline([TEKKEN_SPLIT], True, adds_bos=True),
    "gpt-4o llama4": _Pipeline([_by_case(_DIGITS, f"{_SUFFIX}?")], True),
    "seed-coder": _Pipeline([_SEED_CODER], nfc=True),
    "minicpm5": _Pipeline([_DIGITS, _gpt4(r"\p{N}+")], True),
    "deepseek-v3": _Pipeline([_DIGITS, _CJK, _DEEPSEEK_V3]),
    "deepseek-coder": _Pipeline(_DEEPSEEK_CODER),
}


class GgufVocabulary:
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata
        if not (tokens := self._get("tokens")):
            raise LoadError("the GGUF file has no tokenizer")
        self._tokens: list[str] = tokens
        self._types: list[int] = [*(self._get("token_type") or [TokenType.NORMAL] * len(tokens))]
        if self._get("model") == "bert":
            self._tokens = word_pieces(tokens, self._types)
        # Fine-tunes' files often have their chat markers as plain tokens, which text never gives.
        markers = {*_MARKER.findall("".join(map(str, self._templates())))}
        markers |= {*filter(_MARKER.fullmatch, filter(None, map(self._special, ["bos", *_ENDS])))}
        for index, token in enumerate(tokens):
            if token in markers and self._types[index] == TokenType.NORMAL:
                self._types[index] = TokenType.CONTROL

    def reserve_placeholder(self, text: str, vocabulary: int) -> bool:
        """Whether this token can stand for an image. Gemma 3's may lie past the embeddings' end,
        and then takes the place of an unused one."""
        tokens = self._tokens[:vocabulary]
        if text in tokens:
            self._types[tokens.index(text)] = TokenType.CONTROL
            return True
        spare = [index for index, token in enumerate(tokens) if _SPARE.fullmatch(token)]
        if not (spare and text == "<image_soft_token>"):
            return False
        self._tokens[spare[-1]], self._types[spare[-1]] = text, TokenType.CONTROL
        return True

    def end_tokens(self) -> list[int]:
        stated = *(self._get(f"{role}_token_id") for role in _ENDS), *self._get("eos_token_ids", ())
        kinds = enumerate(zip(self._tokens, self._types, strict=True))
        named = (
            i for i, (text, kind) in kinds if kind == TokenType.CONTROL and text in _END_TOKENS
        )
        return [token for token in (*stated, *named) if token is not None]

    def settings(
        self, choose: Callable[[str | None], str | None] = lambda own: own
    ) -> dict[str, Any]:
        """What `tokenizer_config.json` would have. `choose` may replace the file's template."""
        settings: dict[str, Any] = {
            f"{role}_token": self._special(key) for role, key in _ROLES.items()
        }
        if self._is_bert and self._get("token_type_count", 1) > 1:
            settings["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
        own, with_tools = self._templates()
        if (chosen := choose(own or with_tools)) != (own or with_tools):
            own, with_tools = chosen, None
        default, with_tools = self._as_jinja(own), self._as_jinja(with_tools)
        template = {"default": default or with_tools, "tool_use": with_tools or default}
        return settings | {"chat_template": template if default or with_tools else None}

    def tokenizer(self) -> Tokenizer:
        # The converter pads the list to the embeddings' rows. Of two ids spelled alike, text gets
        # the first.
        tokens = reversed([*enumerate(self._tokens)])
        vocabulary = {token: index for index, token in tokens if token != f"[PAD{index}]"}
        if (model := self._get("model")) == "gpt2":
            tokenizer = self._byte_level(vocabulary)
        elif model in ("llama", "gemma4"):
            tokenizer = self._sentencepiece(vocabulary)
        elif model == "bert":
            tokenizer = wordpiece(vocabulary, self._special("unknown"), self._get)
        elif model == "t5":
            tokenizer = unigram(self._tokens, self._types, self._get)
        else:
            raise LoadError(f"the GGUF tokenizer model {model!r} is not supported")
        self._add_tokens(tokenizer)
        tokenizer.post_processor = self._post_processor(vocabulary)
        return tokenizer

    def _post_processor(self, vocabulary: Mapping[str, int]) -> TemplateProcessing:
        pair = None
        if self._is_bert:  # older files have only one of each two
            bos = self._special("cls") or self._special("bos")
            eos = self._special("seperator") or self._special("eos")  # GGUF's spelling
            is_roberta = eos == "</s>"
            pair = "bos $A eos eos $B eos" if is_roberta else "bos $A eos $B:1 eos:1"
        else:
            bos, eos = (
                self._added_bos(),
                self._special("eos") if self._get("add_eos_token") else None,
            )
        # They go by their roles, as the template's syntax cannot hold every token's text.
        ends = {role: text for role, text in [("bos", bos), ("eos", eos)] if text}
        return TemplateProcessing(
            single=" ".join(part for part in ("bos", "$A", "eos") if part in (*ends, "$A")),
            pair=pair,
            special_tokens=[
                {"id": role, "ids": [vocabulary[text]], "tokens": [text]}
                for role, text in ends.items()
            ],
        )

    def _templates(self) -> list[str | None]:
        return [self._metadata.get(f"tokenizer.chat_template{name}") for name in ("", ".tool_use")]

    def _as_jinja(self, template: str | None) -> str | None:
        if not template:
            return None
        if re.fullmatch(r"[\w.-]+", template.strip()):  # llama.cpp has some built in, by name
            logger.warning(
                "the chat template is only a name, %.50r; give --chat-template", template
            )
            return None
        # llama.cpp puts the BOS before a chat too, so many files have had it taken out of this.
        bos = self._added_bos()
        lacks_bos = bos and "bos_token" not in template and bos not in template
        return "{{ bos_token }}" + template if lacks_bos else template

    def _added_bos(self) -> str | None:
        usual = self._pipeline().adds_bos if self._get("model") == "gpt2" else True
        # Gemma 4's first files say false, though the model needs it.
        adds = self._get("add_bos_token", usual) or self._get("model") == "gemma4"
        return self._special("bos") if adds else None

    def _pipeline(self) -> _Pipeline:
        if (name := self._get("pre", "default")) == "default":
            raise LoadError("the GGUF file does not say how text is split; convert the model again")
        for names, pipeline in _PIPELINES.items():
            if name in names.split():
                return pipeline
        raise LoadError(
            f"the GGUF pre-tokenizer {name!r} is not supported, so text could be split wrongly"
        )

    def _byte_level(self, vocabulary: dict[str, int]) -> Tokenizer:
        pipeline = self._pipeline()
        model = models.BPE(vocabulary, self._merges(), ignore_merges=pipeline.ignore_merges)
        tokenizer = Tokenizer(model)
        if self._get("normalizer.nfc", pipeline.nfc):
            tokenizer.normalizer = normalizers.NFC()
        to_bytes = pre.ByteLevel(add_prefix_space=False, use_regex=False)
        splits = (pre.Split(Regex(pattern), "isolated") for pattern in pipeline.splits)
        tokenizer.pre_tokenizer = pre.Sequence([*splits, to_bytes])
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer

    def _sentencepiece(self, vocabulary: dict[str, int]) -> Tokenizer:
        merges = self._merges() or self._implied_merges(vocabulary)
        unknown = self._special("unknown")
        model = models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
        tokenizer, escape = Tokenizer(model), normalizers.Replace(" ", _SPACE)
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        has_prefix = self._get("add_space_prefix", self._get("model") == "llama")
        if not has_prefix:
            tokenizer.normalizer = escape
        elif self._is_phi3:
            tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend(_SPACE), escape])
        else:
            tokenizer.pre_tokenizer = pre.Metaspace(_SPACE, prepend_scheme="first", split=False)
        tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * has_prefix)
        return tokenizer

    def _merges(self) -> list[tuple[str, str]]:
        return [tuple(merge.split(" ")) for merge in self._get("merges", ())]

    def _implied_merges(self, vocabulary: Mapping[str, int]) -> list[tuple[str, str]]:
        """SentencePiece joins any two tokens that make a third, the best scoring first."""
        scores = self._get("scores") or [0] * len(self._tokens)
        normal = (index for index, kind in enumerate(self._types) if kind == TokenType.NORMAL)
        return [
            (token[:cut], token[cut:])
            for token in (self._tokens[i] for i in sorted(normal, key=lambda i: -scores[i]))
            if len(token) <= _MAX_MERGED_CHARACTERS
            for cut in range(len(token) - 1, 0, -1)
            if token[:cut] in vocabulary and token[cut:] in vocabulary
        ]

    def _add_tokens(self, tokenizer: Tokenizer) -> None:
        added = []
        for token, kind in zip(self._tokens, self._types, strict=True):
            # Phi-3's padding is UNKNOWN.
            if kind in _ADDED and tokenizer.token_to_id(token) is not None:
                special = kind != TokenType.USER_DEFINED
                # Phi-3's special tokens swallow the whitespace after them.
                strips = self._is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>")
                added.append(AddedToken(token, special=special, normalized=False, rstrip=strips))
        tokenizer.add_tokens(added)

    @property
    def _is_bert(self) -> bool:
        return str(self._metadata.get("general.architecture")).endswith("bert")

    @property
    def _is_phi3(self) -> bool:
        """Some of its files have Llama's architecture."""
        names = (str(self._metadata.get(f"general.{key}")) for key in ("architecture", "name"))
        return self._get("model") == "llama" and bool(re.search("phi-?3", " ".join(names).lower()))

    def _special(self, role: str) -> str | None:
        index = self._get(f"{role}_token_id", -1)
        token = self._tokens[index] if 0 <= index < len(self._tokens) else None
        return None if token == f"[PAD{index}]" else token

    def _get(self, key: str, default: Any = None) -> Any:
        return self._metadata.get(f"tokenizer.ggml.{key}", default)
