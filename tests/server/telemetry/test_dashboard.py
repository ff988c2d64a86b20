"""What dashboards and gateways read from `/metrics`."""

import json
import re
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.helpers import until
from tests.server.harness import answer, bearer, chat, endless, serving
from tests.support.client import fetch, open_request
from tests.support.transports import CHAT

DASHBOARD = Path(__file__).parents[3] / "examples/grafana.json"


async def scrape(port, headers=None):
    text = (await (await fetch(port, "/metrics", None, headers)).read()).decode()
    return {s.name: s for family in text_string_to_metric_families(text) for s in family.samples}


async def test_each_query_of_the_dashboard_reads_a_series_by_labels_that_it_has(server):
    _, prompt_tokens = await answer(server.port, chat())
    await until(lambda: not server.live_requests)
    samples, panels = await scrape(server.port), json.loads(DASHBOARD.read_text())["panels"]
    for query in (target["expr"] for panel in panels for target in panel["targets"]):
        sums = re.findall(r"by \((.*?)\) \((?:rate\()?(\w+){(\w+)=", query)
        assert len(sums) == query.count("tercet_") > 0
        for labels, name, filtered in sums:
            assert {*labels.split(", "), filtered} <= samples[name].labels.keys(), query
    lengths = [
        samples[f"tercet_request_{kind}_tokens_sum"].value for kind in ("prompt", "generated")
    ]
    assert (lengths, samples["tercet_request_seconds_count"].value) == ([prompt_tokens, 12], 1)


async def test_vllms_gauges_are_for_the_models_that_a_key_may_use(tiny, tmp_path):
    keys = '[keys.a]\nkey = "a"\n[keys.b]\nkey = "b"\nmodels = ["other"]'
    (config := tmp_path / "tercet.toml").write_text(keys)
    async with (
        serving(tiny, config=config, max_running=1) as server,
        open_request(server.port, CHAT, endless(n=3), bearer("a")),
    ):
        await until(lambda: server.statistics.blocks_held)
        samples = await scrape(server.port, bearer("a"))
        assert not [name for name in await scrape(server.port, bearer("b")) if "vllm" in name]
    names = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"
    running, waiting, usage = (samples[f"vllm:{name}"] for name in names)
    assert (running.value, waiting.value, running.labels) == (1, 2, {"model_name": "tiny"})
    assert 0 < usage.value < 1
