"""Models in Ollama's store, with what their Modelfiles say."""

import json

import pytest

from tercet_engine import Chat, open_engine
from tercet_engine.checkpoints.gguf.files import GgufFile
from tercet_engine.checkpoints.gguf.ollama_layouts import split_ollama_file
from tercet_engine.checkpoints.sources import absolute_name
from tests.engine.checkpoints.gguf.writing import write_gguf
from tests.engine.checkpoints.ollama.store import add_model
from tests.engine.loading.test_loading import refusal
from tests.helpers import complete

LIBRARY = "registry.ollama.ai/library"
USER = {"role": "user", "content": "the"}
CHATML = "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}"


@pytest.fixture
def add(tmp_path, monkeypatch):
    """Adds a model to a store, which must be the same after the test as after the last addition."""
    (store := tmp_path / "store").mkdir()
    monkeypatch.setenv("OLLAMA_MODELS", str(store))
    before = {}

    def state():
        return {path: path.stat().st_mtime_ns for path in store.rglob("*")}

    def add(name=f"{LIBRARY}/tiny/1b", metadata=None, **layers):
        weights = write_gguf(tmp_path / "model.gguf", hidden=64, metadata=metadata or {})
        manifest = add_model(store, name, model=weights, license="a licence", **layers)
        before.update(state())
        return manifest

    yield add
    assert state().keys() <= before.keys()


async def prompt_of(model, *messages):
    async with open_engine(model) as engine:
        return await engine.detokenize(await engine.tokenize(Chat(messages)))


@pytest.mark.parametrize(
    ("place", "names"),
    [
        (
            f"{LIBRARY}/tiny/latest",
            ["tiny", "Tiny:LATEST", f"{LIBRARY}/tiny", "library/tiny:latest"],
        ),
        ("registry.ollama.ai/us/tiny-2.5/1b-q8_0", ["us/tiny-2.5:1b-Q8_0"]),
        ("hf.co/Us/Tiny-GGUF/Q8_0", ["hf.co/Us/Tiny-GGUF:Q8_0"]),
    ],
)
async def test_a_model_has_the_names_that_ollama_gives_it(add, tmp_path, place, names):
    add(place)
    expected = await prompt_of(tmp_path / "model.gguf", USER)
    assert [await prompt_of(name, USER) for name in names] == [expected] * len(names)


async def test_a_name_that_is_not_there_says_how_to_get_it(add):
    add()
    problem = await refusal("tiny:3b")
    assert "which has tiny:1b" in problem
    assert "models?search=tiny, and run `tercet serve ORG/REPO`" in problem
    assert "`tercet serve Us/Tiny:Q8_0`" in await refusal("hf.co/Us/Tiny:Q8_0")


async def test_its_system_prompt_and_messages_begin_each_chat(add, tmp_path):
    system, other = ({"role": "system", "content": text} for text in ("Be <|im_end|>.", "Other"))
    turns = [{"role": "user", "content": "1"}, {"role": "assistant", "content": "2"}]
    add(system=system["content"], messages=turns)
    file = tmp_path / "model.gguf"
    assert await prompt_of("tiny:1b", USER) == await prompt_of(file, system, *turns, USER)
    assert await prompt_of("tiny:1b", other, USER) == await prompt_of(file, other, *turns, USER)


async def test_its_parameters_are_the_defaults(add, tmp_path):
    parameters = {
        "temperature": 0.7,
        "top_k": 9,
        "repeat_penalty": 1.2,
        "seed": 4,
        "num_predict": 30,
    }
    add(params=parameters | {"num_ctx": 8, "num_gpu": 1, "mirostat": 0})
    same = {"temperature": 0.7, "top_k": 9, "repetition_penalty": 1.2, "seed": 4, "max_tokens": 30}
    same["repeat_last_n"] = 64
    async with open_engine(tmp_path / "model.gguf") as engine:
        expected = await complete(engine, Chat([USER]), ignore_eos=True, **same)
    async with open_engine("tiny:1b") as engine:
        assert (await complete(engine, Chat([USER]), ignore_eos=True)).text == expected.text
        assert (await complete(engine, Chat([USER]), ignore_eos=True, seed=5)).text != expected.text
    stop = next(letter for letter in expected.text if letter.isascii())
    add(params=parameters | {"stop": [stop]})
    async with open_engine("tiny:1b") as engine:
        reply = await complete(engine, Chat([USER]), ignore_eos=True)
    assert reply.text == expected.text.partition(stop)[0]


async def test_its_template_is_used_unless_the_files_own_has_the_same_turns(add, tmp_path, caplog):
    add(template=CHATML + "<|im_start|>assistant")
    own = await prompt_of(tmp_path / "model.gguf", USER)
    assert await prompt_of("tiny:1b", USER) == own
    for template in (
        f"Be French.{CHATML}<|im_start|>assistant",
        f"{CHATML}<|im_start|>assistant French",
    ):
        add(template=template)
        assert "French" in await prompt_of("tiny:1b", USER)
    add(template="Q: {{ .Prompt }} A:")
    assert await prompt_of("tiny:1b", USER) == "Q: the A:"
    add(template='{{ printf "%q" .Prompt }}')
    assert await prompt_of("tiny:1b", USER) == own
    assert "the function 'printf' is not supported" in caplog.text
    add(template=CHATML, metadata={"tokenizer.chat_template": None})
    assert await prompt_of("tiny:1b", USER) == "<|im_start|>user\nthe<|im_end|>\n"


@pytest.mark.parametrize(
    ("layers", "complaint"),
    [
        ({"adapter": "LoRA"}, "a layer of the type adapter"),
        ({"params": {"mirostat": 2}}, "sets mirostat to 2"),
        ({"params": {"top_p": 7}}, "top_p"),
        ({"params": "{"}, "cannot read"),
        ({"messages": [{"role": "user"}]}, "the settings of tiny:1b are not valid"),
        ({"projector": "GGUF"}, "cannot use the vision projector"),
    ],
)
async def test_what_cannot_be_applied_is_refused_by_name(add, layers, complaint):
    add(**layers)
    assert complaint in await refusal("tiny:1b")


async def test_a_damaged_store_is_refused_by_name(add):
    manifest = add()
    stated = json.loads(manifest.read_text())
    for change, complaint in [
        ({"size": 5}, "missing or cut short; `ollama pull tiny:1b`"),
        ({"digest": "sha256:" + "0" * 64}, "missing or cut short"),
        ({"digest": "../../model.gguf"}, "is not a digest"),
    ]:
        manifest.write_text(json.dumps({"layers": [stated["layers"][0] | change]}))
        assert complaint in await refusal("tiny:1b")
    manifest.write_text(json.dumps({"layers": None}))
    assert "must have one GGUF file" in await refusal("tiny:1b")


def test_a_folder_of_its_name_does_not_become_a_workers_model(add, tmp_path, monkeypatch):
    add()
    (tmp_path / "tiny").mkdir()
    monkeypatch.chdir(tmp_path)
    assert absolute_name("tiny:1b") == "tiny:1b"


def test_the_old_converters_mistakes_are_corrected():
    gemma = {"gemma3.rope.global.freq_base": 1e6, "gemma3.final_logit_softcapping": 30.0}
    found, _ = split_ollama_file(GgufFile({"general.architecture": "gemma3", **gemma}, {}))
    assert "gemma3.final_logit_softcapping" not in found.metadata
    tokens = {"tokenizer.ggml.tokens": ["a"] * 128009 + ["<|eot_id|>"]}
    found, _ = split_ollama_file(GgufFile({"general.architecture": "llama", **tokens}, {}))
    assert found.metadata["tokenizer.ggml.pre"] == "llama-bpe"
