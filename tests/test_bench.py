import itertools
import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import bench.common.contenders
import tests.support.launch
from bench import variants
from bench.common.contenders import ContenderError, open_contender
from bench.common.limit import Limit, ModelCost
from bench.common.workloads import Workload
from tercet_kernels.cpu.loading import cpu_variants
from tests import forking
from tests.support.launch import SERVE
from tests.support.shapes import SHAPES, write_shape

ROOT = Path(__file__).parent.parent


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def run_here(monkeypatch, capsys):
    """Runs a benchmark in this process, which has done its imports, and returns its output."""

    def run_here(module, *arguments):
        monkeypatch.setattr(sys, "argv", [module, *map(str, arguments)])
        runpy.run_module(module, run_name="__main__")
        return capsys.readouterr().out

    with forking.forks_in(tests.support.launch, bench.common.contenders):
        yield run_here


@pytest.mark.extended
def test_the_benchmark_measures_tercet_and_a_peer(tiny, tmp_path, run_here):
    with forking.launch([*SERVE, tiny, "--max-context", "1500"]) as peer:
        run_here(
            *("bench.speed", "--model", tiny, "--rounds", "1", "--settle", "0", "--no-variants"),
            *("--tercet=--quantize int8 --speculate ngram", "--out", tmp_path),
            *("--peer", f"other=http://127.0.0.1:{peer.port}/v1/"),
        )
    report = json.loads((tmp_path / "speed.json").read_text())
    assert list(report["workloads"]) == ["single", "batch", "prefill", "turns", "churn"]
    for name, workload in report["workloads"].items():
        ours, theirs = workload["servers"].values()
        if name == "prefill":  # too long for the peer, and Tercet still gets its figure
            assert "context" in theirs["failures"][0]
            assert 0 < ours["share_of_limit"] < 1
        else:
            assert ours["ratio_to_best_peer"] == ours["tokens_a_second"] / theirs["tokens_a_second"]
            assert ours["median_gap_seconds"] < ours["longest_gap_seconds"]
    assert [bool(server["peak_memory"]) for server in report["servers"].values()] == [True, False]
    assert re.search(
        r"\| churn +\| other +\| [\d.]+ +\| 1.00x", (tmp_path / "speed.md").read_text()
    )
    assert "<svg" in (tmp_path / "speed.svg").read_text()


def test_the_benchmark_names_a_variant_that_is_faster_than_the_default(monkeypatch):
    if (best := cpu_variants()[0]) == "cpu-portable":
        pytest.skip("this machine has one kernel variant")
    monkeypatch.setattr(variants, "_CONFIG", variants._CONFIG | {"hidden_size": 64})
    monkeypatch.setattr(variants.Stepper, "seconds", lambda self, step: next(times))
    for order, seconds, advice in [
        ([best, "cpu-portable"], [1, 2], f"no variant is faster here than {best}"),
        (["cpu-portable", best], [2, 1], f"--backend {best} would be faster here on single and"),
    ]:
        times = itertools.cycle(seconds)
        monkeypatch.setattr(variants, "cpu_variants", lambda order=order: [*order, "last resort"])
        assert advice in variants.advice()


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


def test_the_schedulers_benchmark_runs(run_here):
    output = run_here("bench.scheduling", "--steps", "3", "--rounds", "1")
    assert re.search(r"256 running, 1000 waiting: [\d.]+ us stepping", output)


@pytest.mark.extended
def test_the_comparison_with_the_libraries_runs(tiny, run_here):
    output = run_here("bench.library", "--model", tiny, "--rounds", "1")
    assert re.search(r"64 streams\W+[\d.]+\W+Python API", output)


def test_the_benchmark_of_constraints_runs(tiny, run_here):
    output = run_here("bench.constraints", "--model", tiny, "--rounds", "1")
    assert re.search(r"constrained / free, median: [\d.]+", output)


def test_a_random_shape_replies_in_words_that_tokenize_as_they_were_sampled(tmp_path):
    thin = {"num_hidden_layers": 4, "hidden_size": 64, "vocab_size": 1024}
    write_shape(tmp_path, SHAPES["qwen3.5-0.8b"] | thin)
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


def test_a_short_soak():
    # Its server is not forked, as malloc reads the soak's settings only when a process starts.
    few = "--requests", "1000", "--hang-ups", "0", "--log-requests", "0"
    assert '"broken": []' in python("-m", "bench.soak", *few)


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux only")
@pytest.mark.extended
def test_the_hosts_time_can_be_measured():
    output = python("-m", "bench.host_time", "--streams", "4", "--seconds", "0.5", "--rounds", "1")
    assert re.search(r"[\d.]+ ms a step", output)
