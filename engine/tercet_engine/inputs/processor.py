"""Turns a caller's prompts into requests for the scheduler, each with its output processor."""

import itertools
import math
import secrets
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial

from tercet_engine.checkpoints.generation_config import ModelDefaults
from tercet_engine.formats.chat import IMAGE, Chat, Infill, Prompt
from tercet_engine.formats.parser import ParserConfig, ReplyFormat
from tercet_engine.formats.tools import Tools
from tercet_engine.grammar.compiler import GrammarCompiler
from tercet_engine.grammar.spec import GrammarSpec
from tercet_engine.inputs.images import open_images
from tercet_engine.inputs.infill import infill_tokens
from tercet_engine.inputs.limits import check_ids, check_length
from tercet_engine.inputs.sampling import keyed_bits, rules_within
from tercet_engine.inputs.text import TextInputs
from tercet_engine.outputs.processor import OutputProcessor
from tercet_engine.outputs.special_stops import SpecialStops, find_special_stops
from tercet_engine.types.client import Client
from tercet_engine.types.errors import InvalidRequestError, blaming_prompt
from tercet_engine.types.images import ImageSpan
from tercet_engine.types.plan import Grammar, InputEmbeddings, Request
from tercet_engine.types.reasoning import ThinkingBudget
from tercet_engine.types.sampling import Sampling, TokenRules

_MAX_BIAS = 1e6  # a smaller bias already decides the token, and this cannot overflow a float32


@dataclass(kw_only=True)
class ProcessedPrompt:
    """What the `n` replies to one prompt have in common."""

    sampling: Sampling
    token_ids: tuple[int, ...]
    turn_start: int
    images: Sequence[ImageSpan]
    end_tokens: frozenset[int]
    echo: str
    keeps_leading_space: bool
    parser_config: ParserConfig | None
    thinking_budget: ThinkingBudget | None
    grammar_spec: GrammarSpec | None
    # These two are filled in on Trio's thread, from the spec and the images.
    grammar: Grammar | None = None
    input_embeddings: tuple[InputEmbeddings, ...] = ()


@dataclass(frozen=True, kw_only=True)
class InputProcessor(TextInputs):
    end_tokens: frozenset[int]
    defaults: ModelDefaults
    default_max_tokens: int
    compiler: GrammarCompiler | None = None
    needs_turn_start: bool = False
    """Whether the model has a cache that cannot be cut back to any position."""
    max_scored_span: float = math.inf
    """See `scheduler/capacity.py`."""
    _request_ids: Iterator[int] = field(default_factory=itertools.count)

    async def process(
        self, prompts: Sequence[Prompt], samplings: Sequence[Sampling], adapter: int, client: Client
    ) -> list[OutputProcessor]:
        """Tokenize the prompts. Each reply gets an `OutputProcessor`, which holds its `Request`."""
        blaming, with_images = partial(blaming_prompt, prompts=len(prompts)), []
        for index, prompt in enumerate(prompts):
            with blaming(index):
                with_images.append(await self._open_images(prompt))

        def tokenize() -> tuple[list[ProcessedPrompt], list[OutputProcessor]]:
            processed = []
            check = cache(lambda key: self._check_sampling(by_id[key], len(prompts)))
            for index, (each, sampling) in enumerate(zip(with_images, samplings, strict=True)):
                with blaming(index):
                    processed.append(self.process_prompt(*each, check(id(sampling))))
            if any(prompt.grammar_spec or prompt.images for prompt in processed):
                return processed, []  # its replies must wait for those
            return processed, self._replies(processed, adapter, client)

        by_id = {id(each): each for each in samplings}  # one that prompts share is checked once
        resumed = samplings[0].resume_token_ids
        processed, processors = await self.in_thread(tokenize, [*prompts, resumed])
        if not processors:
            for index, ready in enumerate(processed):
                with blaming(index):
                    if self.compiler and ready.grammar_spec:
                        ready.grammar = await self.compiler.compile(ready.grammar_spec)
                    if self.images and ready.images:
                        ready.input_embeddings = await self.images.encode(ready.images)
            replies = partial(self._replies, processed, adapter, client)
            processors = await self.in_thread(replies, [resumed])
        if len(resumed) and samplings[0].seed is None and not processed[0].sampling.is_greedy:
            problem = (
                "seed must be the first request's, or resuming would give another reply's rest"
            )
            raise InvalidRequestError(problem, "seed")
        return processors

    @cached_property
    def _bos_and_eos(self) -> tuple[list[int], list[int]]:
        """Only what the tokenizer puts before a text: after its EOS, a model would start anew."""
        return self.tokenizer.bos_and_eos()[0], []

    @cached_property
    def _token_rules(self) -> TokenRules | None:
        rules = self.defaults.token_rules
        return rules and rules_within(rules, self.vocabulary)

    def process_prompt(
        self, prompt: Prompt, images: Sequence[ImageSpan], sampling: Sampling
    ) -> ProcessedPrompt:
        """Render and tokenize one prompt, and work out how to constrain and parse its replies."""
        chat = self.renderer.with_defaults(prompt) if isinstance(prompt, Chat) else None
        tools, chat_format = chat.tools if chat else Tools(), self.renderer.format
        constrained = sampling.constraint is not None or tools.need_grammar
        if isinstance(prompt, Chat):
            fewest = prompt.fewest_characters // self.tokenizer.longest_token
            check_length(fewest, self.context, "messages", at_least=True)
            prompt = self.renderer.render(chat or prompt, constrained=constrained)
        turn_start = self._turn_start(chat, images) if chat and self.needs_turn_start else 0
        end_tokens = self.end_tokens
        if isinstance(prompt, Infill):
            prompt, own_ends = self._infill(prompt, sampling)
            end_tokens |= own_ends
        add_bos = sampling.add_special_tokens
        token_ids, images = self._tokenize(prompt, images, is_chat=bool(chat), add_bos=add_bos)
        if not isinstance(prompt, str):
            needs_text = sampling.echo or sampling.max_thinking_tokens is not None
            prompt = self.tokenizer.decode(token_ids) if needs_text else ""

        tags = chat_format.reasoning_after(prompt, chat, sampling.constraint)
        reply = chat_format.reply_format(chat, tags, sampling.constraint)
        parser = spec = budget = None
        if chat:
            parser = chat_format.parser_config(prompt, reply)
        if constrained:
            spec = self._grammar_spec(sampling, reply)
        limit = sampling.max_thinking_tokens
        if chat and chat.template_kwargs.get("enable_thinking") is False:
            limit = 0  # not every template has a switch
        if limit and parser and tags is None and chat_format.reasoning_is_irregular:
            problem = "this model's reasoning has no plain closing tag, so it cannot be capped"
            raise InvalidRequestError(problem, "max_thinking_tokens")
        if limit is not None and tags:
            closing_ids = self.tokenizer.encode_within(tags.closing)
            budget = ThinkingBudget(tags, limit, closing_ids, self.tokenizer.token_bytes)
        return ProcessedPrompt(
            sampling=sampling,
            token_ids=token_ids,
            turn_start=min(turn_start, len(token_ids)),
            images=images,
            end_tokens=end_tokens,
            echo=prompt if sampling.echo else "",
            keeps_leading_space=not chat or bool(chat.continued_text or sampling.constraint),
            parser_config=parser,
            thinking_budget=budget,
            grammar_spec=spec,
        )

    def _turn_start(self, chat: Chat, images: Sequence[ImageSpan]) -> int:
        """See `Request.turn_start`."""
        roles = [message.get("role") for message in chat.messages]
        if "user" in roles and "tool" in roles[(end := len(roles) - roles[::-1].index("user")) :]:
            with suppress(InvalidRequestError):  # it only guides the cache
                text = self.renderer.render(replace(chat, messages=chat.messages[:end]))
                return len(self._tokenize(text, images[: text.count(IMAGE)], is_chat=True)[0])
        return 0

    def _grammar_spec(self, sampling: Sampling, reply: ReplyFormat) -> GrammarSpec:
        constraint = None if reply.tools.required else sampling.constraint
        if self.compiler is None:
            param = "constraint" if constraint else "tools"
            problem = f"{param} cannot be enforced with this model's tokenizer; the log says why"
            raise InvalidRequestError(problem, param)
        spec, tools = GrammarSpec(constraint, reply, self.compiler.vocabulary.special), reply.tools
        # One tool's grammar is no reason to hold the others to their schemas.
        others = replace(tools, offered=[replace(tool, grammar=None) for tool in tools.offered])
        return spec if constraint or others.need_grammar else spec.loosest()

    def _infill(self, prompt: Infill, sampling: Sampling) -> tuple[list[int], frozenset[int]]:
        if sampling.echo:
            raise InvalidRequestError("echo and suffix cannot be used together", "echo")
        fewest = self.tokenizer.fewest_tokens(prompt.prefix + prompt.suffix, self.context)
        check_length(fewest, self.context, "prompt", at_least=True)
        # A file may well hold these tokens' text, and one more of them would spoil the layout.
        escaped = Infill(*self.renderer.escape([prompt.prefix, prompt.suffix]))
        token_ids, ends = infill_tokens(escaped, self.tokenizer)
        bos = [] if sampling.add_special_tokens is False else self._bos_and_eos[0]
        return bos + token_ids, ends

    async def _open_images(self, prompt: Prompt) -> tuple[Prompt, list[ImageSpan]]:
        if not (isinstance(prompt, Chat) and prompt.images):
            return prompt, []
        check = partial(check_length, context=self.context, param="messages", at_least=True)
        return await open_images(prompt, self.images, check)

    def _tokenize(
        self,
        prompt: str | Sequence[int],
        images: Sequence[ImageSpan],
        *,
        is_chat: bool,
        add_bos: bool | None = None,
    ) -> tuple[tuple[int, ...], Sequence[ImageSpan]]:
        param = "messages" if is_chat else "prompt"
        if len(prompt) == 0:
            raise InvalidRequestError(f"{param} is empty", param)
        if isinstance(prompt, str):
            fewest = self.tokenizer.fewest_tokens(prompt, self.context)
            check_length(fewest, self.context, param, at_least=True)
            if is_chat:
                prompt, images = self._encode_rendered(prompt, images)
            else:
                prompt = self.tokenizer.encode(prompt, add_special_tokens=False)
            if add_bos or (add_bos is None and not is_chat):
                bos, _ = self._bos_and_eos
                prompt, shift = [*bos, *prompt], len(bos)
                images = [replace(i, positions=[at + shift for at in i.positions]) for i in images]
            if not prompt:
                raise InvalidRequestError(f"{param} has no tokens", param)
        check_length(len(prompt), self.context, param)
        check_ids(prompt, self.vocabulary, param)
        return tuple(prompt), images

    def _check_sampling(self, sampling: Sampling, prompts: int) -> Sampling:
        """A copy with the model's defaults, which the caller can no longer change."""
        if len(sampling.resume_token_ids) and prompts > 1:
            raise InvalidRequestError("resume_token_ids needs a single prompt", "resume_token_ids")
        check_ids(sampling.logit_bias, self.vocabulary, "logit_bias")
        check_ids(sampling.stop_token_ids, self.vocabulary, "stop_token_ids")
        check_ids(sampling.resume_token_ids, self.vocabulary, "resume_token_ids")
        sampling = self.defaults.fill(sampling)
        biases, seed, budget = (
            sampling.logit_bias.items(),
            sampling.seed,
            sampling.max_thinking_tokens,
        )
        return replace(
            sampling,
            max_thinking_tokens=None if budget == -1 else budget,
            logit_bias={token: max(-_MAX_BIAS, min(bias, _MAX_BIAS)) for token, bias in biases},
            stop_token_ids=tuple(set(sampling.stop_token_ids)),
            resume_token_ids=tuple(sampling.resume_token_ids),
            # Several prompts draw one each, or equal prompts would get equal replies.
            seed=_new_seed() if seed is None and prompts == 1 else seed,
        )

    def _replies(
        self, prompts: Sequence[ProcessedPrompt], adapter: int, client: Client
    ) -> list[OutputProcessor]:
        group, replies = next(self._request_ids), list[OutputProcessor]()
        special_stops = cache(self._special_stops)
        for number, prompt in enumerate(prompts):
            sampling, config = prompt.sampling, prompt.parser_config
            markup = config.markup if config else ""
            stops = special_stops(tuple(sampling.stop), markup)
            with blaming_prompt(number, len(prompts)):
                for request, reason in self._requests(prompt, group, adapter, client):
                    continues = prompt.keeps_leading_space
                    detokenizer = self.tokenizer.detokenizer(continues=continues, markup=markup)
                    parser = config.parser() if config else None
                    parts = detokenizer, parser, stops, prompt.echo, reason
                    replies.append(OutputProcessor(len(replies), request, *parts))
        return replies

    def _requests(
        self, prompt: ProcessedPrompt, group: int, adapter: int, client: Client
    ) -> Iterator[tuple[Request, str | None]]:
        """One for each of its replies, with the `stop_reason` for reaching `max_tokens`."""
        sampling = prompt.sampling
        token_ids = prompt.token_ids + (prompt.grammar.forced_prefix if prompt.grammar else ())
        check_length(len(token_ids), self.context, "messages")
        max_tokens, reason = self._max_tokens(len(token_ids), sampling)
        end_tokens = frozenset(() if sampling.ignore_eos else prompt.end_tokens)
        end_tokens = end_tokens.union(sampling.stop_token_ids)
        seed = _new_seed() if sampling.seed is None else sampling.seed
        images = [(range(i.start, i.start + len(i.rows)), i) for i in prompt.input_embeddings]
        atomic_spans = tuple(span for span, image in images if image.bidirectional)
        if sampling.scores_prompt and any(len(s) > self.max_scored_span for s in atomic_spans):
            problem = "the prompt's logprobs are not available with this image"
            raise InvalidRequestError(problem, "logprobs")
        for reply in range(sampling.n):
            request = Request(
                id=next(self._request_ids),
                prompt=token_ids,
                max_tokens=max_tokens,
                end_tokens=end_tokens,
                sampling=sampling,
                seed=keyed_bits(seed, reply),
                group=group,
                grammar=prompt.grammar,
                thinking_budget=prompt.thinking_budget,
                token_rules=self._token_rules,
                input_embeddings=prompt.input_embeddings,
                extra_keys=tuple((span, image.digest) for span, image in images),
                atomic_spans=atomic_spans,
                adapter=adapter,
                turn_start=prompt.turn_start,
                client=client,
            )
            yield request, reason

    def _special_stops(self, stops: Sequence[str], markup: str) -> SpecialStops | None:
        """Tags such as `</think>` may not be marked as special, but the parser hides them too."""
        if not stops:
            return None
        tags = [tag for tag in self.tokenizer.added_tokens if tag.strip() and tag in markup]
        return find_special_stops(stops, {*self.tokenizer.special_texts, *tags})

    def _max_tokens(self, prompt_tokens: int, sampling: Sampling) -> tuple[int, str | None]:
        """The most tokens that a reply may have, and its `stop_reason` if it gets there."""
        cap, reason = sampling.max_tokens, None
        if cap is None:
            own = self.defaults.max_tokens(prompt_tokens) or self.default_max_tokens
            cap = max(min(own, self.default_max_tokens), sampling.min_tokens or 0)
            reason = "default_max_tokens"
        room = self.context - prompt_tokens
        # A prompt that is only echoed samples one token all the same, which its reader never sees.
        return (room, "context") if room < cap else (max(cap, 1), reason)


def _new_seed() -> int:
    return secrets.randbits(53)  # JavaScript would round a larger one
