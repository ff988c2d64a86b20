"""`python -m bench`. The figures of these runs mean nothing."""

import itertools
import json
import logging
import re
import shlex
import subprocess
import sys
from functools import partial, update_wrapper
from pathlib import Path
from types import SimpleNamespace

import pytest
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import bench.__main__
import bench.common.contenders
import tests.support.launch
from bench import soak, variants
from bench.common import cli
from bench.common.contenders import ContenderError, open_contender
from bench.common.limit import Limit, ModelCost
from bench.common.workloads import Workload
from tercet_kernels.cpu.backend import CpuBackend
from tercet_kernels.cpu.loading import cpu_variants
from tests import forking
from tests.support import floods
from tests.support.launch import SERVE
from tests.support.shapes import SHAPES
from tests.support.tiny_model import TEMPLATE

ROOT = Path(__file__).parent.parent
LONG = "long prefill", "long decode"


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def run_here(monkeypatch, capsys):
    """Runs a benchmark in this process, which has done its imports, and returns its output."""

    def run_here(*arguments):
        monkeypatch.setattr(sys, "argv", ["bench", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            bench.__main__.main()
        output = capsys.readouterr()
        assert not ended.value.code, output.out + output.err
        return output.out

    with forking.forks_in(tests.support.launch, bench.common.contenders):
        yield run_here


def test_the_benchmarks_are_listed_with_no_package_installed():
    listed = re.findall(r"^  (\w+) +[A-Z].*\.$", python("-S", "-m", "bench"), re.MULTILINE)
    assert listed == [*bench.__main__.BENCHMARKS]
    assert {"speed", "soak", "gpu_check"} <= {*listed}


# `encoders` is left to its extended test, as sentence-transformers takes seconds to import.
@pytest.mark.parametrize("name", sorted(bench.__main__.BENCHMARKS.keys() - {"encoders"}))
@pytest.mark.filterwarnings("ignore:.* found in sys.modules")  # as other tests import them
def test_each_benchmark_has_help(name, run_here):
    assert re.match(rf"usage: python -m bench.{name}", run_here(name, "--help"), re.IGNORECASE)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--peer a b --rounds 2 --peer c", (["a", "b", "c"], None)),
        ("--tercet= --tercet='--quantize int8'", (None, ["", "--quantize int8"])),
        ("--peer --tercet '--quantize int8'", ([""], ["--quantize int8"])),
        ("--rounds 2 --peer", ([""], None)),
    ],
)
def test_a_flag_takes_a_list(line, expected, monkeypatch):
    def main(peer: list[str] | None = None, tercet: list[str] | None = None, rounds: int = 1):
        assert (peer, tercet) == expected

    monkeypatch.setattr(sys, "argv", ["bench", *shlex.split(line)])
    with pytest.raises(SystemExit, match="0"):
        cli.run(main)


@pytest.mark.extended
def test_the_benchmark_measures_tercet_and_a_peer(tiny, tmp_path, run_here):
    with forking.launch([*SERVE, tiny, "--max-context", "1500"]) as peer:
        run_here(
            *("speed", "--model", tiny, "--rounds", "1", "--settle", "0", "--no-variants"),
            *("--tercet=--quantize int8 --speculate ngram", "--out", tmp_path),
            *("--peer", f"other=http://127.0.0.1:{peer.port}/v1/"),
            f"lone@single=http://127.0.0.1:{peer.port}",
        )
    report = json.loads((tmp_path / "speed.json").read_text())
    assert list(report["workloads"]) == ["single", "batch", "prefill", "turns", "churn", *LONG]
    for name, workload in report["workloads"].items():
        ours, theirs = (workload["servers"][each] for each in [*report["servers"]][:2])
        assert ("lone" in workload["servers"]) == (name == "single")
        if name in ("prefill", *LONG):  # too long for the peer, and Tercet still gets its figure
            assert "context" in theirs["failures"][0]
            assert 0 < ours["share_of_limit"] < 1
        else:
            best = max(its["tokens_a_second"] for its in [*workload["servers"].values()][1:])
            assert ours["ratio_to_best_peer"] == ours["tokens_a_second"] / best
            assert ours["median_gap_seconds"] < ours["longest_gap_seconds"]
    assert [bool(its["peak_memory"]) for its in report["servers"].values()] == [True, False, False]
    assert re.search(
        r"\| churn +\| other +\| [\d.]+ +\| 1.00x", (tmp_path / "speed.md").read_text()
    )
    assert "<svg" in (tmp_path / "speed.svg").read_text()


@pytest.mark.extended
def test_replicas_are_soaked_and_speech_is_timed(run_here, whisper):
    assert "'same'" in run_here("replicas", "--seconds", 8, "--kill-every", 3, "--streams", 0)
    flags = "--precisions", "int8", "--rounds", 1, "--no-peer"
    assert "eight at once" in run_here("speech", "--models", whisper, *flags)


def test_the_benchmark_names_a_variant_that_is_faster_than_the_default(monkeypatch):
    if (best := cpu_variants()[0]) == "cpu-portable":
        pytest.skip("this machine has one kernel variant")
    monkeypatch.setattr(
        variants, "Stepper", lambda *_: SimpleNamespace(seconds=lambda _: next(times))
    )
    for order, seconds, advice in [
        ([best, "cpu-portable"], [1, 2], f"no variant is faster here than {best}"),
        (["cpu-portable", best], [2, 1], f"--backend {best} would be faster here on single and"),
    ]:
        times = itertools.cycle(seconds)
        monkeypatch.setattr(variants, "cpu_variants", lambda order=order: [*order, "last resort"])
        assert advice in variants.advice()


def test_a_variants_step_can_be_timed():
    config, step = variants._CONFIG | {"hidden_size": 64}, variants.Step(2, 20, 3)
    assert variants.Stepper(config, CpuBackend(cpu_variants()[0], 1), step).seconds(step) > 0


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("http://127.0.0.1:abc", "Port could not be cast"),
        ("serve --port 80", "a command with {port}"),
        ("serve '{port}", "No closing quotation"),
        ("false {port}", "exited with 1"),
        (f"{sys.executable} -m http.server --bind 127.0.0.1 {{port}}", "it answered 404"),
    ],
)
async def test_a_peer_that_cannot_take_part_is_told_why(source, complaint):
    with pytest.raises(ContenderError, match=complaint):
        async with open_contender("other", source):
            pass


@pytest.mark.extended
@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("drafts --model {tiny} --tasks prose --tokens 16 --rounds 1", r"prose, drafts: .*x"),
        ("encoders --models minilm --dtypes float32 --rounds 1", r"minilm \| float32 .*x\)"),
        ("gaps --model {tiny} --prompt 99 --rounds 1 --quantize int8", r"usual gap \d+ ms"),
        ("images --model {seeing} --size 64 48 --rounds 1", r"transformers float32\W+[\d.]+"),
        ("logits {tiny} --tokens 16", r"cpu in bfloat16: relative error"),
        (
            "mtp --model {tiny} --replies 2 --tokens 8 --epochs 3",
            r"of [1-9]\d* drafts were accepted",
        ),
        ("quality --model {tiny} --pieces 1", r"int4: 0\.\d+"),
        ("steps --model {tiny} --steps 2,40,1 --rounds 1", r"int8 cache [\d.]+x; FP8 [\d.]+x"),
        ("restart --rounds 1 --quantize int8 --model {tiny}", r"second start: [\d.]+ s"),
    ],
    ids=lambda text: text.split()[0],
)
def test_a_benchmark_runs_at_a_toy_size(line, expected, tiny, seeing, run_here):
    arguments = [word.format(tiny=tiny, seeing=seeing) for word in line.split()]
    assert re.search(expected, run_here(*arguments))


def test_a_folder_of_templates_is_checked(tmp_path, run_here, monkeypatch):
    monkeypatch.setattr(logging, "disable", lambda level: None)
    (tmp_path / "forgetful.jinja").write_text(TEMPLATE.replace("in messages", "in messages[-1:]"))
    assert re.match(r"FAIL forgetful .*\n +history: no 'Rule0'", run_here("chat_formats", tmp_path))


def test_a_random_shape_replies_in_words_that_tokenize_as_they_were_sampled(
    tiny, tmp_path, run_here, monkeypatch
):
    thin = {"num_hidden_layers": 4, "hidden_size": 64, "vocab_size": 1024}
    monkeypatch.setitem(SHAPES, "qwen3.5-0.8b", SHAPES["qwen3.5-0.8b"] | thin)
    run_here("shapes", "qwen3.5-0.8b", tmp_path, "--tokenizer", tiny)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    prompt = tokenizer("the lazy fox", return_tensors="pt")["input_ids"]
    reply = model.generate(prompt, max_new_tokens=8, do_sample=False)[0, prompt.shape[1] :].tolist()
    assert tokenizer.encode(tokenizer.decode(reply)) == reply


def test_the_limit_counts_only_the_chosen_experts_and_the_window(tmp_path):
    def speed(shape, load, **changes):
        AutoConfig.for_model(**SHAPES[shape] | changes).save_pretrained(tmp_path)
        return Limit(40e9, 200e9).speed(load, ModelCost.read(tmp_path))

    decoding = Workload("decoding", 1, 1, 1, 64)
    fewer = speed("qwen3.5-moe", decoding, num_experts=8)
    assert speed("qwen3.5-moe", decoding) == pytest.approx(fewer, rel=0.01)
    long = Workload("long", 1, 1, 32_000, 1)
    assert speed("gemma3-1b", long) > 1.5 * speed("gemma3-1b", long, sliding_window=32_768)


def test_a_short_soak(monkeypatch, capsys):
    # Still more than the server has room for, or works on at once.
    fewer = {floods.long_prompts: 40, floods.refused_bodies: 100, floods.new_schemas: 8}
    fewer = {f: update_wrapper(partial(f, count=count), f) for f, count in fewer.items()}
    monkeypatch.setattr(floods, "FLOODS", [fewer.get(flood, flood) for flood in floods.FLOODS])
    # Its server is not forked, as malloc reads the soak's settings only when a process starts.
    with pytest.raises(SystemExit):
        soak.main(requests=1000, hang_ups=0, log_requests=0)
    assert json.loads(capsys.readouterr().out)["broken"] == []


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux only")
@pytest.mark.extended
def test_the_hosts_time_can_be_measured():
    output = python(
        "-m", "bench", "host_time", "--streams", "4", "--seconds", "0.5", "--rounds", "1"
    )
    assert re.search(r"[\d.]+ ms a step", output)
