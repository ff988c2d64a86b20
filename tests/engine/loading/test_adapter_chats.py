"""An adapter's own chat template and end tokens, and an adapter in the weights' folder."""

import json
import shutil

import pytest

from tercet_engine import Chat, Regex, open_engine
from tests.chat_formats import TEMPLATES
from tests.engine.loading.test_loading import refusal
from tests.engine.models.families import write_adapter
from tests.helpers import complete, together
from tests.server.harness import chat, post, serving
from tests.support.tiny_model import TEMPLATE

CHAT = Chat([{"role": "user", "content": "the fox"}])
OWN = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}assistant:"


@pytest.fixture(scope="module")
def original(tiny, tmp_path_factory):
    return write_adapter(tmp_path_factory.mktemp("adapter"), tiny, 0, target_modules=["v_proj"])


@pytest.fixture
def adapter(original, tmp_path):
    return shutil.copytree(original, tmp_path / "adapter")


def write(folder, name, content):
    text = content if isinstance(content, str) else json.dumps(content)
    (folder / name).write_text(text, "utf-8-sig")


async def prompt_of(engine, adapter=None):
    return await engine.detokenize(await engine.tokenize(CHAT, adapter=adapter))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("chat_template.jinja", OWN),
        ("chat_template.json", {"chat_template": OWN}),
        ("tokenizer_config.json", {"chat_template": OWN}),
        ("tokenizer_config.json", {"chat_template": [{"name": "default", "template": OWN}]}),
    ],
)
async def test_an_adapters_template_is_for_its_requests_alone(tiny, adapter, name, content):
    write(adapter, name, content)
    async with open_engine(tiny, lora={"a": adapter}) as engine:
        assert await prompt_of(engine, "a") == "user: the fox<|im_end|>assistant:"
        assert (await prompt_of(engine)).startswith("<|im_start|>user\n")
    async with open_engine(tiny, lora={"a": adapter}, chat_template=TEMPLATE) as engine:
        assert await prompt_of(engine, "a") == await prompt_of(engine)


async def test_an_adapter_has_its_own_end_token_also_under_a_grammar(tiny, adapter):
    write(adapter, "tokenizer_config.json", {"chat_template": OWN, "eos_token": "<|endoftext|>"})
    async with open_engine(tiny, lora={"a": adapter}) as engine:
        assert await prompt_of(engine, "a") == "user: the fox<|endoftext|>assistant:"
        forced = {"logit_bias": {0: 100}, "max_tokens": 3}
        own, base, constrained = await together(
            lambda: complete(engine, CHAT, adapter="a", **forced),
            lambda: complete(engine, CHAT, **forced),
            lambda: complete(engine, CHAT, adapter="a", constraint=Regex("1+"), **forced),
        )
    assert (own.end[0], base.end[0]) == ("stop", "length")
    assert (constrained.text, constrained.end[0]) == ("1", "stop")


async def test_every_route_counts_with_the_adapters_template(marked, tmp_path):
    write_adapter(tmp_path, marked, 0, target_modules=["v_proj"])
    write(tmp_path, "chat_template.jinja", template := "seven wizards" + TEMPLATES["glm"])
    async with (
        serving(marked, lora=[f"a={tmp_path}"]) as server,
        open_engine(marked, chat_template=template) as expected,
    ):
        tokens, body = await expected.tokenize(CHAT), {"model": "a", "messages": CHAT.messages}
        assert (await post(server.port, body, "/tokenize"))[1]["tokens"] == tokens
        _, base = await post(server.port, body | {"model": "tiny"}, "/tokenize")
        assert base["tokens"] != tokens
        _, counted = await post(server.port, body, "/v1/messages/count_tokens")
        _, reply = await post(server.port, chat("the fox", model="a"))
        assert counted["input_tokens"] == reply["usage"]["prompt_tokens"] == len(tokens)
        engine = server.manager.resolve(None).model.engine
        assert engine.tokenizer_info("a")["chat_format"] == expected.chat_format
        assert expected.chat_format != engine.chat_format


async def test_an_adapters_template_that_cannot_work_is_refused(tiny, adapter):
    write(adapter, "chat_template.jinja", "{% if")
    assert "adapter a: the chat template has an error" in await refusal(tiny, lora={"a": adapter})
    write(adapter, "chat_template.jinja", "<|turn|>" + OWN)
    write(adapter, "tokenizer.json", {"added_tokens": [{"id": 2, "content": "<|turn|>"}]})
    assert "use <|turn|> as token 2" in await refusal(tiny, lora={"a": adapter})


async def test_an_adapter_beside_the_weights_is_refused_and_both_remedies_work(tiny, adapter):
    async def tokens(model, name=None, **options):
        async with open_engine(model, **options) as engine:
            sampling = {"max_tokens": 12, "temperature": 0, "ignore_eos": True}
            return (await complete(engine, CHAT, adapter=name, **sampling)).token_ids

    plain, adapted = await tokens(tiny), await tokens(tiny, "a", lora={"a": adapter})
    assert plain != adapted
    assert f"serve its base model, with --lora NAME={adapter}" in await refusal(adapter)
    both = shutil.copytree(tiny, adapter, dirs_exist_ok=True)
    assert await tokens(both, "a", lora={"a": both}) == adapted
    for message in await refusal(both), await refusal(tiny, draft_model=both):
        assert f"--lora NAME={both}" in message
        assert "move adapter_config.json out" in message
    (both / "adapter_config.json").unlink()
    assert await tokens(both) == plain
