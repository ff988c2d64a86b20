import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder
from sentence_transformers.sentence_transformer import modules
from transformers import AutoTokenizer

from tercet_engine import ContextLengthError, InvalidRequestError, LoadError, open_engine
from tests.engine.tasks.models import (
    FAMILIES,
    PAIR_TEMPLATE,
    texts,
    update,
    write_qwen3,
    write_transformer,
)
from tests.helpers import complete
from tests.hub import first_served

CLASSIFIER, CAUSAL_LM = "AutoModelForSequenceClassification", "AutoModelForCausalLM"
[QUERY], DOCUMENTS = texts(5), [*texts(9, 500, 2, 60), "", "犬 😀 </b>"]
# From Qwen3-Reranker's model card.
PREFIX = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n"
)
SUFFIX = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
USUAL = "Given a web search query, retrieve relevant passages that answer the query"


async def check_against(theirs, engine, query=QUERY, documents=DOCUMENTS, instruction=None):
    ranking = await engine.rerank(query, documents, instruction=instruction, truncate=True)
    pairs = [(query, document) for document in documents]
    scores = theirs.predict(pairs, prompt=instruction, activation_fn=torch.nn.Sigmoid())
    np.testing.assert_allclose(ranking.scores, scores, rtol=2e-4, atol=1e-7)
    assert [ranking.scores[index] for index in ranking.order] == sorted(ranking.scores)[::-1]
    return ranking


async def test_a_real_cross_encoder_matches_sentence_transformers():
    model = first_served("cross-encoder/ms-marco-MiniLM-L6-v2")
    theirs, query = CrossEncoder(model, device="cpu"), "How many people live in Berlin?"
    documents = ["Berlin has museums.", "Berlin has 3.5 million people.", "", "Ein Hund. " * 300]
    async with open_engine(model) as engine:
        assert engine.backend.startswith("cpu")
        assert (engine.reranks, engine.embeds, engine.generates) == (True, False, False)
        ranking = await check_against(theirs, engine, query, documents)
        assert ranking.order[0] == 1
        assert (await engine.rerank(query, documents[1:2])).scores[0] == ranking.scores[1]
        rates = "The central bank raised interest rates again, and bond yields followed. "
        ferry, answer = "When does the ferry leave?", "The ferry to the island leaves at nine. "
        long = [rates * n + answer + rates * (70 - n) for n in (70, 45, 20)]
        *found, blue, none = (
            await engine.rerank(ferry, [*long, "The ferry is blue", rates * 70])
        ).scores
        assert min(found) > blue > none
        with pytest.raises(InvalidRequestError, match="reranks, and cannot make embeddings"):
            await engine.embed(["a"])
        with pytest.raises(InvalidRequestError, match="reranks, and cannot generate"):
            await complete(engine, "a")


@pytest.mark.parametrize(
    ("settings", "backend"),
    [
        *((FAMILIES[name], "cpu") for name in ["bert", "xlm-roberta", "modernbert", "qwen3"]),
        (FAMILIES["modernbert with biases"], "cpu"),
        ({"model_type": "electra"}, "reference"),
        (FAMILIES["llama"] | {"hidden_act": "gelu"}, "reference"),
    ],
)
async def test_a_classifier_matches_with_and_without_modules(tmp_path, settings, backend):
    write_transformer(tmp_path / "bare", CLASSIFIER, settings)
    update(tmp_path / "bare/tokenizer_config.json", model_max_length=99)
    theirs = CrossEncoder(str(tmp_path / "bare"), device="cpu")
    theirs.save(str(tmp_path / "saved"), create_model_card=False)
    assert (tmp_path / "saved/modules.json").is_file()
    for name in "bare", "saved":
        async with open_engine(tmp_path / name) as engine:
            assert engine.backend.startswith(backend)
            await check_against(theirs, engine)


@pytest.mark.parametrize("side", ["right", "left"])
async def test_the_longer_text_is_cut_first(tmp_path, side):
    write_transformer(tmp_path, CLASSIFIER, FAMILIES["bert"])
    update(tmp_path / "tokenizer_config.json", model_max_length=25, truncation_side=side)
    theirs = CrossEncoder(str(tmp_path), device="cpu")
    async with open_engine(tmp_path) as engine:
        for query in texts(3, 10, 11, 15, 40):
            await check_against(theirs, engine, query, texts(2, 9, 10, 11, 15, 22, 40, 50))
        with pytest.raises(ContextLengthError, match=r"documents\[1\] has \d\d tokens"):
            await engine.rerank(QUERY, texts(2, 30), truncate=False)


async def test_a_score_may_come_from_pooling_and_dense_modules(tmp_path):
    write_transformer(tmp_path / "base", "AutoModel", FAMILIES["modernbert"])
    stack = [
        modules.Transformer(str(tmp_path / "base")),
        modules.Pooling(48, "cls"),
        modules.Dense(48, 20, activation_function=torch.nn.ReLU()),
        modules.LayerNorm(20),
        modules.Dense(20, 1, activation_function=None, module_output_name="scores"),
    ]
    theirs = CrossEncoder(modules=stack, prompts={"p": "find: "}, default_prompt_name="p")
    theirs.save(str(tmp_path / "model"), create_model_card=False)
    async with open_engine(tmp_path / "model") as engine:
        await check_against(theirs, engine)


@pytest.mark.parametrize(("backend", "tied"), [("cpu", True), ("cpu", False), ("reference", True)])
async def test_a_logit_score_reranker_follows_its_template(tmp_path, backend, tied):
    write_qwen3(tmp_path / "base", CAUSAL_LM, PAIR_TEMPLATE, tie_word_embeddings=tied)
    theirs = CrossEncoder(str(tmp_path / "base"), prompts={"p": "tea"}, default_prompt_name="p")
    theirs.save(str(tmp_path / "model"), create_model_card=False)
    async with open_engine(tmp_path / "model", backend=backend) as engine:
        assert engine.backend.startswith(backend)
        assert not engine.generates
        await check_against(theirs, engine)
        await check_against(theirs, engine, instruction="seven wizards")
        assert (
            len(set((await engine.rerank(*texts(900), ["fox", "dog"], truncate=True)).scores)) == 2
        )
        cut = await engine.rerank(QUERY, ["the quick brown fox"], max_document_tokens=2)
        assert cut == await engine.rerank(QUERY, ["the quick"])
        with pytest.raises(InvalidRequestError, match="instruction leaves no room"):
            await engine.rerank(QUERY, ["fox"], instruction="tea " * 500)


@pytest.mark.parametrize("auto_class", [CAUSAL_LM, CLASSIFIER])
async def test_a_qwen3_without_modules_gets_the_prompt_of_the_model_card(tmp_path, auto_class):
    model, documents = write_qwen3(tmp_path, auto_class), DOCUMENTS * 2
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    yes, no = tokenizer.convert_tokens_to_ids(["yes", "no"])
    context = 400 - (auto_class == CAUSAL_LM)  # a generator keeps room for its answer

    @torch.inference_mode()
    def score(document, instruction=USUAL):
        text = f"{PREFIX}<Instruct>: {instruction}\n<Query>: {QUERY}\n<Document>: {document}"
        ids, suffix = tokenizer([text, SUFFIX]).input_ids
        logits = model(torch.tensor([ids[: context - len(suffix)] + suffix])).logits[0]
        return float((logits if logits.ndim == 1 else logits[-1, yes] - logits[-1, no]).sigmoid())

    async with open_engine(tmp_path, dtype="float32", kv_cache_tokens=8192) as engine:
        assert (engine.reranks, engine.generates) == (True, auto_class == CAUSAL_LM)
        ranking = await engine.rerank(QUERY, documents, truncate=True)
        np.testing.assert_allclose(ranking.scores, [*map(score, documents)], rtol=2e-4)
        [ours] = (await engine.rerank(QUERY, ["fox"], instruction="brew")).scores
        assert ours == pytest.approx(score("fox", "brew"), rel=2e-4)
        by_hand = f"{PREFIX}<Instruct>: brew\n<Query>: {QUERY}\n", [f"<Document>: fox{SUFFIX}"]
        assert (await engine.rerank(*by_hand)).scores == pytest.approx([ours], rel=2e-4)
        assert engine.statistics().blocks_held == 0


async def test_a_given_template_that_lacks_the_two_roles_is_refused(tmp_path):
    write_qwen3(tmp_path, CLASSIFIER)
    with pytest.raises(LoadError, match="does not write out the roles query and document"):
        async with open_engine(tmp_path, chat_template="{{ messages[0].content }}"):
            pass


async def test_an_ordinary_generator_does_not_rerank(tiny):
    async with open_engine(tiny) as engine:
        assert not engine.reranks
        with pytest.raises(InvalidRequestError, match="generates, and cannot rerank"):
            await engine.rerank("a", ["b"])


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"num_labels": 3}, "BertForSequenceClassification.* a classifier with 3 labels"),
        ({"type_vocab_size": 1}, "token type id 1, but type_vocab_size"),
        ({"sbert_ce_default_activation_function": "torch.nn.Tanh"}, "activation_fn is .*Tanh"),
    ],
)
async def test_a_classifier_that_cannot_be_served_is_told_why(tmp_path, settings, complaint):
    write_transformer(tmp_path, CLASSIFIER, FAMILIES["bert"] | settings)
    with pytest.raises(LoadError, match=complaint):
        async with open_engine(tmp_path):
            pass
