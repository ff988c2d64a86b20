"""A model's `defaults`, which a request overrides."""

import pytest

from tercet_server.cli.settings import read_settings
from tercet_server.models.settings import SettingsError
from tests.server.harness import answer, post, serving

ASK = {"messages": [{"role": "user", "content": "Go"}]}


async def test_they_fill_what_a_request_leaves_unset(
    marked, tmp_path, steps, script, marked_tokenizer
):
    (template := tmp_path / "t.jinja").write_text(
        "<think></think>{{ mood }}{{ messages[0].content }}."
    )
    (config := tmp_path / "tercet.toml").write_text(f"""
        [models.a]
        model = "{marked}"
        chat_template = "{template}"
        [models.a.defaults]
        temperature = 0.25
        top_k = 7
        max_tokens = 9
        enable_thinking = false
        chat_template_kwargs = {{ mood = "calm" }}
    """)

    async def ask(**fields):
        [choice], _ = await answer(server.port, ASK | fields)
        request = steps.plans[-1][0].request
        settings = request.sampling.temperature, request.sampling.top_k, request.max_tokens
        thinks = "reasoning" in choice["message"] and "Hm" in choice["message"]["reasoning"]
        return settings, marked_tokenizer.decode(request.prompt).partition("</think>")[2], thinks

    script("<think>Hm</think>")
    async with serving(config=config) as server:
        assert await ask() == ((0.25, 7, 9), "calmGo.", False)
        own = {"temperature": 1, "max_tokens": 20, "chat_template_kwargs": {"mood": "sad"}}
        assert await ask(**own, reasoning_effort="high") == ((1, 7, 20), "sadGo.", True)
        tokens = (await post(server.port, ASK, "/tokenize"))[1]["tokens"]
        assert marked_tokenizer.decode(tokens).endswith("calmGo.")


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ('{"temprature": 1}', "has temprature, which is not a setting"),
        ('{"top_p": 2}', "top_p must be from 0 to 1"),
        ('{"top_k": "many"}', "has top_k as 'many'"),
        ("{", "--defaults is '{'"),
    ],
)
def test_a_mistake_stops_the_start(given, complaint):
    with pytest.raises(SettingsError, match=complaint):
        read_settings(defaults=given)
