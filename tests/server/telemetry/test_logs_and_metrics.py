"""Logs and metrics."""

import json
import os
import pty
import subprocess
import sys

from prometheus_client.parser import text_string_to_metric_families

from tests.helpers import until
from tests.server.harness import answer, chat, endless, post
from tests.support.client import fetch
from tests.support.transports import CHAT, ending, pending


async def test_a_request_has_one_log_line_and_it_holds_no_prompt(process):
    response = await fetch(process.port, CHAT, chat("my secret plan"))
    request_id, reply = response.headers["x-request-id"], await response.json()
    await until(lambda: request_id in process.output)
    [line] = [event for event in process.events("request") if event["id"] == request_id]
    assert reply["id"].endswith(request_id)
    assert (line["outcome"], line["completion_tokens"]) == ("completed", 12)
    assert line["prompt_tokens"] == reply["usage"]["prompt_tokens"]
    assert 0 <= line["queue_seconds"] <= line["first_token_seconds"] <= line["seconds"]

    refused = await fetch(process.port, CHAT, chat("my secret plan", model="another"))
    await until(lambda: refused.headers["x-request-id"] in process.output)
    assert "secret" not in process.output


async def test_a_refusals_line_has_the_model_asked_for_and_the_sizes(process):
    async def line_of(**fields):
        request_id = (await fetch(process.port, CHAT, chat(**fields))).headers["x-request-id"]
        await until(lambda: request_id in process.output)
        return next(event for event in process.events("request") if event["id"] == request_id)

    assert (await line_of(model="claude-x"))["requested_model"] == "claude-x"
    assert (await line_of(model="claude-y", top_p=7))["requested_model"] == "claude-y"
    long = await line_of(content="q" * 150_000)
    assert long["prompt_tokens"] > long["max_context"] > 0


async def test_a_clients_text_stays_text_in_logs_headers_and_labels(process):
    forged = '\r\n{"event": "forged"}\n\x1b[2J'
    path = "/" + "".join(f"%{byte:02x}" for byte in forged.encode())
    for response in [
        await fetch(process.port, CHAT, chat(model=forged)),
        await fetch(process.port, path),
    ]:
        assert response.status == 404
        assert "forged" not in json.dumps(response.headers)
    await until(lambda: response.headers["x-request-id"] in process.output)
    assert not process.events("forged")
    assert "\x1b" not in process.output
    assert b"forged" not in await (await fetch(process.port, "/metrics")).read()


def test_on_a_terminal_the_log_is_readable_and_still_escaped():
    script = (
        "import structlog; from tercet_server.telemetry.logs import configure_logging;"
        "configure_logging();"
        "structlog.get_logger('tercet_server').info('request', route='a\\x1b[2J\\nb')"
    )
    terminal, its_other_end = pty.openpty()
    subprocess.run([sys.executable, "-c", script], stderr=its_other_end, check=True)
    line = os.read(terminal, 4096).decode()
    for descriptor in terminal, its_other_end:
        os.close(descriptor)
    assert "{" not in line
    assert r"'a\x1b[2J\nb'" in line


async def test_metrics_count_tokens_outcomes_and_times(server):
    _, prompt_tokens = await answer(server.port, chat("x" * 40))
    await ending(server.port, "websocket", chat("x" * 40))
    await post(server.port, chat(logit_bias={"999999": 1}))

    async def scrape():
        text = (await (await fetch(server.port, "/metrics")).read()).decode()
        return {
            (sample.name.removeprefix("tercet_"), sample.labels.get("outcome")): sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
            if sample.labels.get("model") == "tiny"
        }

    expected = {
        ("prompt_tokens_total", None): 2 * prompt_tokens,
        ("cached_tokens_total", None): (prompt_tokens - 1) // 16 * 16,
        ("generated_tokens_total", None): 24,
        ("preemptions_total", None): 0,
        ("kv_blocks_held", None): 0,
        ("kv_blocks_cached", None): (prompt_tokens + 11) // 16,
        ("requests_total", "completed"): 2,
        ("requests_total", "rejected"): 1,
        ("queue_seconds_count", None): 2,
        ("first_token_seconds_count", None): 2,
        ("token_gap_seconds_count", None): 22,
    }
    metrics = await scrape()
    assert {key: metrics[key] for key in expected} == expected

    async def counted():
        return (await scrape()).get(("requests_total", "disconnected")) == 1

    async with pending(server.port, "stream", endless()):
        await until(lambda: server.statistics.running)
    await until(counted)
