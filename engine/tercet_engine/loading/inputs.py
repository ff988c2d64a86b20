"""Builds a model's `InputProcessor`: its tokenizer, chat template, end tokens and defaults."""

import logging

from tercet_engine.grammar.compiler import GrammarCompiler
from tercet_engine.grammar.vocabulary import GrammarVocabulary
from tercet_engine.inputs.processor import InputProcessor
from tercet_engine.inputs.renderer import PromptRenderer
from tercet_engine.inputs.tokenizer import Tokenizer
from tercet_engine.models.checkpoint import Checkpoint
from tercet_engine.models.weights.dummy_weights import DUMMY_TEMPLATE, dummy_tokenizer
from tercet_engine.types.errors import InvalidRequestError, LoadError, one_line
from tercet_engine.types.options import EngineOptions
from tercet_engine.types.sampling import model_defaults
from tercet_engine.vision.towers import VisionTower

logger = logging.getLogger(__name__)


def read_input_processor(
    checkpoint: Checkpoint,
    options: EngineOptions,
    vocabulary: int,
    context: int,
    tower: VisionTower | None,
) -> InputProcessor:
    template = options.chat_template
    if tower:  # a vision model's template may be stored with its image processor
        template = template or checkpoint.read("chat_template.json").get("chat_template")
    if checkpoint.has_tokenizer:
        tokenizer = Tokenizer(checkpoint.folder)
    else:
        tokenizer, template = Tokenizer(dummy_tokenizer(vocabulary)), template or DUMMY_TEMPLATE
    if tower and tower.token not in tokenizer.added_tokens:
        raise LoadError(f"the tokenizer lacks {tower.token}, which stands for an image")
    renderer = PromptRenderer(tokenizer, template, tower.markers if tower else ())
    try:
        defaults = model_defaults(checkpoint.generation_config)
    except InvalidRequestError as error:
        raise LoadError(f"generation_config.json is not valid: {error}") from error
    # Fine-tunes often get one of these wrong, so any of them ends a reply.
    sources = [
        tokenizer.eos_token_id,
        renderer.end_of_turn(),
        checkpoint.config.get("eos_token_id"),
        checkpoint.generation_config.get("eos_token_id"),
    ]
    end_tokens = frozenset(
        token
        for source in sources
        for token in (source if isinstance(source, list) else [source])
        if isinstance(token, int) and 0 <= token < vocabulary
    )
    names = [
        f"{tokenizer.token_bytes(t).decode(errors='replace')} ({t})" for t in sorted(end_tokens)
    ]
    logger.info("end tokens: %s", ", ".join(names) or "none")
    try:
        described = tokenizer.as_json(), tokenizer.added_tokens, tokenizer.size
        compiler = GrammarCompiler(GrammarVocabulary(*described, vocabulary, end_tokens))
    except ValueError as error:
        logger.warning("replies cannot be constrained with this tokenizer: %s", one_line(error))
        compiler = None
    return InputProcessor(
        tokenizer=tokenizer,
        renderer=renderer,
        vocabulary=vocabulary,
        context=context,
        end_tokens=end_tokens,
        defaults=defaults,
        default_max_tokens=options.default_max_tokens,
        compiler=compiler,
    )
