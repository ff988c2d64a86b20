"""From a prompt to its tokens."""

import shutil
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

from tercet_engine import (
    Chat,
    InvalidRequestError,
    LoadError,
    Regex,
    Sampling,
    Tool,
    Tools,
    open_engine,
)
from tercet_engine.assembly.chats import read_input_processor
from tercet_engine.checkpoints.checkpoint import Checkpoint
from tercet_engine.inputs.renderer import PromptRenderer
from tercet_engine.inputs.tokenizer import Tokenizer
from tercet_engine.loading.spec import ModelDescription
from tercet_engine.types.options import EngineOptions


@pytest.fixture(scope="module")
def process(piece_folder):
    description = ModelDescription(SimpleNamespace(vocabulary=264), Tokenizer(piece_folder))
    inputs = read_input_processor(Checkpoint(str(piece_folder)), EngineOptions(), description, 9000)
    return lambda prompt, **sampling: inputs.process_prompt(prompt, [], Sampling(**sampling))


def test_only_a_constraint_gives_a_chat_reply_its_leading_space(process):
    chat = Chat([{"role": "user", "content": "a"}], tools=Tools([Tool("f", strict=True)]))
    assert not process(chat).keeps_leading_space
    assert process(chat, constraint=Regex(" a")).keeps_leading_space


def test_a_prompt_has_one_bos_whoever_writes_it(process, piece_folder):
    messages = [{"role": "user", "content": "a b"}]
    theirs = AutoTokenizer.from_pretrained(piece_folder).apply_chat_template(messages)["input_ids"]
    assert list(process(Chat(messages)).token_ids) == theirs
    assert theirs.count(1) == process("a b").token_ids.count(1) == 1


TURN = "[{{ m.role }}: {{ m.content }}]"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (TURN, "[system: A][user: hi][system: B]"),
        (
            "{% if m.role != 'system' or loop.first %}" + TURN + "{% endif %}",
            "[system: A][user: hi\n\nB]",
        ),
        ("{% if m.role != 'system' %}" + TURN + "{% endif %}", "[user: A\n\nhi\n\nB]"),
        (
            "{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}" + TURN,
            "[user: A\n\nhi\n\nB]",
        ),
    ],
)
def test_system_text_reaches_the_model_in_its_place_whatever_the_template(tiny, body, expected):
    renderer = PromptRenderer(Tokenizer(tiny), "{% for m in messages %}" + body + "{% endfor %}")
    turns = [("system", "A"), ("user", "hi"), ("system", "B")]
    assert renderer.render(Chat([{"role": r, "content": c} for r, c in turns])) == expected


def test_template_variables_are_passed_but_cannot_replace_the_template(tiny):
    renderer = PromptRenderer(Tokenizer(tiny), "{{ mood }}")
    messages = [{"role": "user", "content": "hi"}]
    assert renderer.render(Chat(messages, {"mood": "calm"})) == "calm"
    with pytest.raises(InvalidRequestError, match="may not set chat_template"):
        renderer.render(Chat(messages, {"chat_template": "{{ 1 }}"}))


POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a21\nsize 4168\n"


@pytest.mark.parametrize(
    ("template", "problem"),
    [
        (POINTER, "Git LFS pointer"),
        ("", "does not write the messages"),
        ("<html>Sign in to see your messages</html>", "does not write the messages"),
        ("{% for m in messages %}{{ m.role }}{% endfor %}", "does not write the messages"),
        ("{% for m in messages %}{{ '>' + m.value }}{% endfor %}", "does not write the messages"),
    ],
)
def test_a_template_that_writes_no_messages_fails_the_check(pieces, template, problem):
    with pytest.raises(LoadError, match=problem):
        PromptRenderer(pieces, template).template.check()


async def test_a_checkpoint_whose_template_is_an_lfs_pointer_is_refused(tiny, tmp_path):
    shutil.copytree(tiny, folder := tmp_path / "model")
    (folder / "chat_template.jinja").write_text(POINTER)
    with pytest.raises(LoadError, match="git lfs pull"):
        async with open_engine(folder):
            pass


def test_a_template_may_need_a_variable(pieces):
    renderer = PromptRenderer(pieces, "{{ language + messages[0].content }}")
    renderer.template.check()
    assert renderer.render(Chat([{"role": "user", "content": "b"}], {"language": "a"})) == "ab"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            "{{ e if e in ('low', 'medium', 'xhigh') else raise_exception('no') }}",
            "low low low medium xhigh xhigh xhigh",
        ),
        ("{{ e if e in ('none', 'high') else raise_exception('no') }}", "none" + " high" * 6),
        (
            "{{ e if e in ('no_think', 'low', 'high') else 'no_think' }}",
            "no_think low low high high high high",
        ),
        ("{{ e if e in ('low', 'high') else 'usual' }}", "low low low usual high high high"),
        ("{{ 'most' if e == 'max' else 'usual' }}", "usual usual usual usual usual most most"),
        ("{{ e }}", "none minimal low medium high xhigh max"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(pieces, body, expected):
    default = "high" if "'high'" in body else "medium"
    start = f"{{% set e = reasoning_effort | default('{default}') %}}{{{{ messages[0].content }}}}"
    render = PromptRenderer(pieces, start + body).render
    asked = "none", "minimal", "low", "medium", "high", "xhigh", "max"
    prompts = [
        render(Chat([{"role": "user", "content": ""}], {"reasoning_effort": e})) for e in asked
    ]
    assert " ".join(prompts) == expected


def test_thinking_that_is_turned_off_outranks_an_effort(pieces):
    body = "{{ e if e in ('no_think', 'low', 'high') else raise_exception('no') }}"
    start = "{% set e = reasoning_effort | default('high') %}{{ messages[0].content }}"
    chat = Chat(
        [{"role": "user", "content": ""}], {"enable_thinking": False, "reasoning_effort": "low"}
    )
    assert PromptRenderer(pieces, start + body).render(chat) == "no_think"
