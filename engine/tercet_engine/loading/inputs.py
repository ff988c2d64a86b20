"""Sets up a model's text: its tokenizer, its template, its markup and its end tokens."""

import logging

from tercet_engine.formats.chat_format import detect_chat_format
from tercet_engine.grammar.vocabulary import GrammarVocabulary
from tercet_engine.inputs.prompts import ModelText
from tercet_engine.inputs.tokenizer import Tokenizer
from tercet_engine.models.checkpoint import Checkpoint
from tercet_engine.models.weights.dummy_weights import DUMMY_TEMPLATE, dummy_tokenizer
from tercet_engine.types.errors import InvalidRequestError, LoadError, one_line
from tercet_engine.types.sampling import model_defaults
from tercet_engine.vision.towers import VisionTower

logger = logging.getLogger(__name__)


def read_text(
    checkpoint: Checkpoint,
    chat_template: str | None,
    vocabulary: int,
    context: int,
    tower: VisionTower | None,
) -> ModelText:
    if tower:  # its template may be with its processor
        chat_template = chat_template or checkpoint.read("chat_template.json").get("chat_template")
    tokenizer = (
        Tokenizer(checkpoint.folder, chat_template)
        if checkpoint.has_tokenizer
        else Tokenizer(dummy_tokenizer(vocabulary), chat_template or DUMMY_TEMPLATE)
    )
    if tower:
        if tower.token not in tokenizer.added_tokens:
            raise LoadError(f"the tokenizer lacks {tower.token}, which stands for an image")
        tokenizer.template.expect_images(tower.markers)
    try:
        defaults = model_defaults(checkpoint.generation_config)
    except InvalidRequestError as error:
        raise LoadError(f"generation_config.json is not valid: {error}") from error
    # Fine-tunes often get one of these wrong, so any of them ends a reply.
    sources = [
        tokenizer.eos_token_id,
        tokenizer.end_of_turn(),
        checkpoint.config.get("eos_token_id"),
        checkpoint.generation_config.get("eos_token_id"),
    ]
    end_tokens = frozenset(
        token
        for source in sources
        for token in (source if isinstance(source, list) else [source])
        if isinstance(token, int) and 0 <= token < vocabulary
    )
    names = ", ".join(f"{tokenizer.name(token)} ({token})" for token in sorted(end_tokens))
    logger.info("end tokens: %s", names or "none")
    try:
        grammar_vocabulary = GrammarVocabulary(tokenizer, vocabulary, end_tokens)
    except ValueError as error:
        logger.warning("replies cannot be constrained with this tokenizer: %s", one_line(error))
        grammar_vocabulary = None
    markup = detect_chat_format(tokenizer)
    return ModelText(
        tokenizer, vocabulary, context, end_tokens, defaults, markup, grammar_vocabulary
    )
