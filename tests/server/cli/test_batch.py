"""`tercet batch`."""

import json
import resource
import shutil
import signal
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from tercet_engine.checkpoints.hashing import hash_model
from tercet_server.cli.batch_files import Line, Results, read_requests
from tercet_server.models.settings import ModelSettings, SettingsError
from tests import forking
from tests.server.harness import answer, chat
from tests.support.tiny_model import write_tiny_model
from tests.support.transports import CHAT, TEXT

BATCH = [sys.executable, "-m", "tercet_server", "batch"]


def line(custom_id, body, url=CHAT, **fields):
    return json.dumps(
        {"custom_id": custom_id, "method": "POST", "url": url, "body": body, **fields}
    )


def start(model, folder, *flags):
    files = "--input", folder / "in.jsonl", "--output", folder / "out.jsonl"
    with (folder / "log").open("w") as log:
        return forking.Process([*BATCH, *map(str, [model, *files, *flags])], stderr=log)


def run(model, folder, *flags):
    return start(model, folder, *flags).wait(), (folder / "log").read_text()


def results(folder):
    return [*map(json.loads, (folder / "out.jsonl").read_text().splitlines())]


async def test_results_are_the_servers_and_a_bad_line_fails_alone(tiny, server, tmp_path):
    good = [line(f"good {n}", chat(seed=n, stream=n == 1)) for n in range(30)]
    bad = [
        "{not json",
        line("good 0", chat()),
        line("url", chat(), "/admin/models"),
        line("range", chat(top_p=2)),
        line(None, chat()),
    ]
    text = line(7, {"prompt": "fox", "max_tokens": 1}, f"https://example.com{TEXT}/")
    (tmp_path / "in.jsonl").write_text("\ufeff" + "\r\n".join([*good, "", *bad, text]))
    for _ in range(2):  # the second run repeats only the failures
        status, log = run(tiny, tmp_path, "--max-running", 4, "--max-waiting", 1)
        assert (status, "36 of 36 requests" in log, "5 failed" in log) == (0, True, True), log
        found = results(tmp_path)
        errors = {each["error"]["line"]: each for each in found if each["error"]}
        assert (len(found), sorted(errors)) == (36, [32, 33, 34, 35, 36])
    assert "already that of line 1" in errors[33]["error"]["message"]
    assert errors[35]["response"]["status_code"] == 400
    bodies = {each["custom_id"]: each["response"]["body"] for each in found if not each["error"]}
    assert bodies[7]["object"] == "text_completion"
    for n in 1, 29:
        assert bodies[f"good {n}"]["choices"] == (await answer(server.port, chat(seed=n)))[0]


def test_a_model_that_cannot_load_on_demand_fails_only_its_own_lines(tiny, tmp_path):
    (empty := tmp_path / "empty").mkdir()
    (config := tmp_path / "tercet.toml").write_text(f"[models.'{empty}']\non_demand = true")
    lines = [line(n, chat(model=str(tiny if n else empty))) for n in range(20)]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    status, log = run(tiny, tmp_path, "--config", config)
    assert status == 0, log
    statuses = {each["custom_id"]: each["response"]["status_code"] for each in results(tmp_path)}
    assert statuses == {n: 200 if n else 503 for n in range(20)}


def test_a_run_that_was_stopped_or_killed_goes_on_where_it_was(tiny, tmp_path):
    lines = [line(f"r{n}", chat(max_tokens=100)) for n in range(100)]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    (output := tmp_path / "out.jsonl").touch()
    for number, status in (signal.SIGINT, 130), (signal.SIGKILL, -9):
        before, process = output.read_text().count("\n"), start(tiny, tmp_path, "--max-running", 2)
        while output.read_text().count("\n") <= before and process.poll() is None:
            time.sleep(0.002)
        process.send_signal(number)
        assert process.wait() == status
    earlier = results(tmp_path)
    output.write_text(output.read_text() + '{"id":"batch_req_1","custom_id":"r99","resp')
    assert run(tiny, tmp_path)[0] == 0
    found = results(tmp_path)
    assert 1 < len(earlier) < 100
    assert found[: len(earlier)] == earlier
    assert sorted(each["custom_id"] for each in found) == sorted(f"r{n}" for n in range(100))


def test_a_file_that_is_not_ours_is_left_alone_and_a_failed_load_is_an_error(tiny, tmp_path):
    (tmp_path / "in.jsonl").write_text(line("a", chat()))
    (tmp_path / "out.jsonl").write_text("my notes")
    files = "--input", tmp_path / "in.jsonl", "--output", tmp_path / "out.jsonl"
    done = forking.run([*BATCH, tiny, *files])
    assert (done.returncode, "is not a batch's result" in done.stderr) == (1, True)
    assert (tmp_path / "out.jsonl").read_text() == "my notes"
    (tmp_path / "out.jsonl").unlink()
    status, log = run(tmp_path, tmp_path)
    assert (status, "has no config.json" in log.splitlines()[-1]) == (1, True)


@pytest.mark.parametrize("earlier", ["", '{"id":"batch_req_1","cust'])
def test_results_reach_a_file_that_is_named_by_its_descriptor(tmp_path, earlier):
    (tmp_path / "out.jsonl").write_text(earlier)
    with (
        (tmp_path / "out.jsonl").open("a") as redirected,
        closing(Results(Path(f"/dev/fd/{redirected.fileno()}"))) as output,
    ):
        output.start([])
        output.add(Line(1, "a"), "1", 200, "id", {})
    assert [each["custom_id"] for each in results(tmp_path)] == ["a"]


def test_a_second_run_at_once_is_refused_and_costs_the_first_nothing(tmp_path):
    with closing(Results(tmp_path / "out.jsonl")) as first:
        first.add(Line(1, "a"), "1", 400, "id", {"error": {"message": "bad"}})
        with pytest.raises(SettingsError, match="another batch is writing"):
            Results(tmp_path / "out.jsonl")
        first.add(Line(2, "b"), "2", 200, "id", {})
    assert [each["custom_id"] for each in results(tmp_path)] == ["a", "b"]


def test_another_programs_errors_are_not_taken_for_failed_results(tmp_path):
    (path := tmp_path / "out.jsonl").write_text(text := '{"error": "disk full"}\n')
    with pytest.raises(SettingsError, match="not a batch's result"):
        Results(path)
    assert path.read_text() == text


def test_true_is_not_the_custom_id_1(tmp_path):
    (path := tmp_path / "in.jsonl").write_text(f"{line(True, chat())}\n{line(1, chat())}")
    assert [each.error is None for each in read_requests(path)] == [False, True]


def test_a_result_is_kept_only_for_its_own_request_and_model(tmp_path):
    model, output = write_tiny_model(tmp_path / "model"), tmp_path / "out.jsonl"

    def run_with(**lengths):
        lines = [line(name, chat(max_tokens=n, ignore_eos=True)) for name, n in lengths.items()]
        (tmp_path / "in.jsonl").write_text("\n".join(lines))
        before, (status, log) = output.read_text(), run(model, tmp_path)
        [backup] = [path for path in tmp_path.glob("out.jsonl.*") if f"now in {path}" in log]
        assert (status, backup.read_text()) == (0, before)
        bodies = {each["custom_id"]: each["response"]["body"] for each in results(tmp_path)}
        assert {k: body["usage"]["completion_tokens"] for k, body in bodies.items()} == lengths
        assert len(results(tmp_path)) == len(lengths)
        return bodies

    # The last release gave each result a random id, which says nothing of its request.
    response = {"status_code": 200, "request_id": "1", "body": {}}
    old = {"id": "batch_req_" + "0" * 24, "custom_id": "a", "response": response, "error": None}
    output.write_text(json.dumps(old) + "\n")
    first = run_with(a=1, b=2, c=3)
    second = run_with(a=1, b=4)
    assert second["a"] == first["a"]
    write_tiny_model(model, seed=1)
    assert run_with(a=1, b=4)["a"]["id"] != first["a"]["id"]
    before = output.read_text()
    assert (run(tmp_path / "mistyped", tmp_path)[0], output.read_text()) == (1, before)


def test_a_models_hash_follows_what_changes_its_replies(tmp_path):
    model, adapter = write_tiny_model(tmp_path / "model"), tmp_path / "adapter"
    adapter.mkdir()
    (adapter / "adapter_config.json").write_text("{}")
    (adapter / "adapter_model.safetensors").write_text("1")
    (template := tmp_path / "template.jinja").write_text("{{ messages }}")

    def hashed(folder=model, name=None, **settings):
        options = ModelSettings(**settings).engine_options()
        return hash_model(str(folder), None, options, lambda: None)[name]

    lora = {"lora": [f"mine={adapter}"]}
    copy = shutil.copytree(model, tmp_path / "copy")
    assert hashed() == hashed(copy, max_running=3, threads=1, kv_cache_tokens=999, **lora)
    seen = [hashed(), hashed(quantize="int8"), hashed(default_max_tokens=5)]
    seen += hashed(chat_template=template), hashed(name="mine", **lora)
    template.write_text("{{ messages[0] }}")
    (adapter / "adapter_model.safetensors").write_text("2")
    seen += hashed(chat_template=template), hashed(name="mine", **lora)
    (model / "generation_config.json").write_text('{"top_k": 2}')
    weights = bytearray((copy / "model.safetensors").read_bytes())
    weights[-1] ^= 1
    (copy / "model.safetensors").write_bytes(weights)
    seen += hashed(), hashed(copy)
    assert len(set(seen)) == len(seen)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_file_reads_the_same_in_each_unicode_encoding(tmp_path, encoding):
    text = "上海有什么好吃的 😀\u2028不"  # in UTF-16, 上 has a line feed's byte
    requests = [{"custom_id": name, "url": TEXT, "body": {"prompt": text}} for name in "甲乙"]
    lines = "".join(json.dumps(each, ensure_ascii=False) + "\r\n" for each in requests)
    (path := tmp_path / "in.jsonl").write_bytes(lines.encode(encoding))
    found = [(each.number, each.custom_id, json.loads(each.body)) for each in read_requests(path)]
    assert found == [(1, "甲", {"prompt": text}), (2, "乙", {"prompt": text})]


def test_a_line_in_another_encoding_fails_alone(tmp_path):
    lines = line("a", {"prompt": "cafe"}).replace("cafe", "café"), line("b", {"prompt": "tea"})
    (path := tmp_path / "in.jsonl").write_text("\n".join(lines), "cp1252")
    bad, good = read_requests(path)
    assert (bad.custom_id, "not UTF-8" in str(bad.error), good.error) == ("a", True, None)


def test_a_json_array_is_told_what_a_batch_file_is(tmp_path):
    (path := tmp_path / "in.jsonl").write_text(f"[{line('a', chat())}]")
    [found] = read_requests(path)
    assert "one JSON object on each line" in str(found.error)


def test_a_full_disk_is_one_line(tiny, tmp_path):
    (tmp_path / "in.jsonl").write_text("\n".join(line(n, chat()) for n in range(5)))
    (tmp_path / "out.jsonl").symlink_to("/dev/full")
    status, log = run(tiny, tmp_path)
    [message] = log.splitlines()
    assert (status, "No space left on device" in message) == (1, True)


@contextmanager
def files_up_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_disk_that_fills_within_a_line_or_a_rewrite_loses_no_result(tmp_path):
    with closing(Results(path := tmp_path / "out.jsonl")) as output:
        for name in "ab":
            output.add(Line(1, name), f"batch_req_{name}", 200, "id", {})
    path.write_bytes(cut := path.read_bytes()[:-9])
    with closing(Results(path)) as output:
        with pytest.raises(OSError, match="too large"), files_up_to(10):
            output.start(["batch_req_a"])
        assert ([*tmp_path.iterdir()], path.read_bytes()) == ([path], cut)
        assert output.start(["batch_req_a"]) is None
    assert [each["custom_id"] for each in results(tmp_path)] == ["a"]
