"""`--config`, and the flags' help."""

import re
import sys
from pathlib import Path

import pytest

from tercet_engine import open_engine
from tercet_server.cli.flags import GROUPS
from tercet_server.cli.settings import Settings, misspelt_variables, read_settings
from tercet_server.cli.spelling import FROM_VLLM
from tercet_server.models.settings import SettingsError
from tests import forking


@pytest.fixture
def read(tmp_path):
    def read(text, **flags):
        (tmp_path / "t.toml").write_bytes(text.encode())
        return read_settings(config=tmp_path / "t.toml", **flags)

    return read


def test_flags_override_the_environment_and_that_the_file(read, monkeypatch):
    monkeypatch.setenv("TERCET_MAX_RUNNING", "2")
    monkeypatch.setenv("TERCET_MAX_WAITING", "2")
    text = "\ufeffmax-running = 3\r\nmax_waiting = 3\r\nthreads = 3\r\nstep_tokens = 3\r\n"
    text += "[models.a]\nmax_running = 4\nmax_waiting = 4\nthreads = 4"
    settings = read(text, max_running="1")
    [(_, own)] = settings.served_models()
    found = [(s.max_running, s.max_waiting, s.threads, s.step_tokens) for s in (settings, own)]
    assert found == [(1, 2, 3, 3), (1, 2, 4, 3)]


def test_the_models_are_those_given_and_then_the_files_tables(read):
    text = """
        [models.short]
        model = "org/long"
        lora = {sql = "./sql"}
        [models."./b"]
        aliases = "x-*"
        revision = "v2"
    """
    found = read(text, model=["a", "b/"], revision="v1").served_models()
    assert [(name, s.served_name, s.revision, s.aliases, s.lora) for name, s in found] == [
        ("a", None, "v1", [], []),
        ("b/", None, "v2", ["x-*"], []),
        ("org/long", "short", None, [], ["sql=./sql"]),
    ]
    assert [name for name, _ in read(text).served_models()] == ["org/long", "./b"]
    assert [name for name, _ in read("# nothing").served_models()] == Settings().model


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("max_runing = 1", "max_runing is not a setting; did you mean max_running?"),
        ("max-model-len = 1", "did you mean max_context?"),
        ("[key.a]", "did you mean keys?"),
        ("[models.a]\nquantise = 'int8'", "quantise in [models.a] is not a setting; did you mean"),
        ("[models.a]\nport = 1", "it belongs above the first table"),
        ("[models.SmolLM2-1.7B]", "needs quotes"),
        (
            "[models.a]\nidle_timeout = 0",
            "idle_timeout in [models.a] is 0: input should be greater",
        ),
        ("[models.a]\naliases = [1]", "a list of strings"),
        ("[keys.a]\nkey = 'k'\nwieght = 2", "did you mean weight?"),
        ("[keys.a]\nkey = 12345", "key in [keys.a] must be given, as a string"),
        ("[keys.a]\nkey = 'k'\n[keys.b]\nkey = 'k'", "another name has the key of a"),
        ("keys = ['k']", 'each as [keys."NAME"]'),
        ("port = 'high'", "port in the config file is 'high'"),
        ("port = ", "cannot read"),
        ("port =\xa01", "no-break space"),
        *((text, "it is empty") for text in ("", " \r\n\t", "\ufeff", "\0" * 99)),
        ("max_running = true", "max_running in the config file is True: input should be a number"),
        ("drain_timeout = false", "should be a number"),
        ("[models.a]\nidle_timeout = true", "should be a number"),
        ("[keys.a]\nkey = 'k'\nweight = true", "should be a number"),
        ("[server]\nport = 1", "server is not a setting; settings need no table"),
        ("[model.a]", "did you mean models?"),
        ("api_key = 12345", "api_key in the config file must be a string"),
    ],
)
def test_a_mistake_is_named(read, text, complaint):
    with pytest.raises(SettingsError, match=re.escape(complaint)):
        read(text)


@pytest.mark.parametrize("name", ["~/m", "./m", "m/", "link"])
def test_a_folder_gets_its_table_by_any_path(read, tmp_path, monkeypatch, name):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "link").symlink_to("m")
    settings = read(f'[models."{name}"]\nquantize = "int8"', model=[str(tmp_path / "m")])
    assert [own.quantize for _, own in settings.served_models()] == ["int8"]


def test_a_file_in_another_encoding_or_an_empty_template_is_refused(tmp_path):
    (path := tmp_path / "file").write_text("port = 1", "utf-16")
    with pytest.raises(SettingsError, match="save it as UTF-8"):
        read_settings(config=path)
    path.write_text("")
    with pytest.raises(SettingsError, match="is empty"):
        read_settings(chat_template=path).engine_options()


async def test_open_engine_refuses_a_boolean_for_a_number(tiny):
    with pytest.raises(ValueError, match="max_running is True"):
        async with open_engine(tiny, max_running=True):
            pass


def test_the_example_is_valid():
    settings = read_settings(config=Path(__file__).parents[3] / "examples/tercet.toml")
    assert [*settings.keys] == ["web", "nightly-jobs"]
    assert [each.on_demand for _, each in settings.served_models()] == [False, True]


def test_a_misspelt_variable_is_noticed_but_not_kubernetes_own(monkeypatch):
    for name in "TERCET_MAX_CONTXT", "TERCET_SERVICE_HOST", "TERCET_URL":
        monkeypatch.setenv(name, "1")
    assert [*misspelt_variables()] == [("TERCET_MAX_CONTXT", "TERCET_MAX_CONTEXT")]


def test_help_groups_every_flag_and_vllms_names_get_a_hint():
    grouped = " ".join(GROUPS.values()).split()
    assert sorted(grouped) == sorted(Settings.model_fields)
    assert {*FROM_VLLM.values()} <= {*grouped}
    command = [sys.executable, "-m", "tercet_server", "serve"]
    text = forking.output_of(*command[1:], "--help")
    assert re.search(r"\nSpeculative decoding:\n  --speculate METHOD", text)
    done = forking.run([*command, "--max-model-len=9"])
    assert (done.returncode, done.stderr.endswith("is --max-context\n")) == (1, True)
    done = forking.run([*command, "-tp", "2"])
    assert (done.returncode, done.stderr.endswith("is --tp\n")) == (1, True)
