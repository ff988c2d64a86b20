import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import psutil
import pytest

from tercet_engine import Chat, LoadError, open_engine
from tercet_engine.loading.machine import available_cores, available_memory
from tercet_engine.loading.memory import sizing
from tests.engine.models.families import rewrite
from tests.helpers import complete
from tests.support.tiny_model import TEMPLATE, write_tiny_model


async def refusal(model, **options):
    with pytest.raises(LoadError) as caught:
        async with open_engine(model, **options):
            pass
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"model_type": "mamba"}, "'mamba' is not supported: it has recurrent layers"),
        ({"model_type": "bloom"}, "an attention of its own"),
        ({"model_type": "t5"}, "not a decoder"),
        ({"model_type": "paligemma"}, "lacks its text model, 'gemma'"),
        ({"model_type": ["a"]}, "is not supported"),
        ({"num_key_value_heads": 0}, "one key head"),
        ({"num_hidden_layers": 1}, "the weights have model.layers.1."),
        ({"model_type": "qwen"}, "use a Qwen2"),
        ({"model_type": "chatglm"}, "use GLM-4"),
        ({"model_type": "mine", "auto_map": {"AutoModel": "my.Code"}}, "code of its own"),
        ({"model_type": "qwen3", "layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "(bitsandbytes)"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 3}}, "gptq with 3 bits"),
        ({"quantization_config": {"quant_method": "awq", "bits": 4, "version": "GEMV"}}, "gemv"),
        ({"hidden_act": "gelu", "intermediate_size": 97}, "config.json implies [64, 97]"),
        ({"hidden_act": "gelu", "num_hidden_layers": 3}, "lack the tensor model.layers.2"),
        ({"rope_scaling": {"rope_type": "spiral", "factor": 2.0}}, "'spiral'"),
        ({"intermediate_size": 97}, "config.json implies [97, 64]"),
        ({"num_hidden_layers": 3}, "lack the tensor model.layers.2"),
        ({"intermediate_size": 10**11}, "not enough memory"),
        ({"hidden_size": "wide"}, "config.json is not valid"),
    ],
)
async def test_a_config_that_we_cannot_compute_is_refused_by_name(copy, change, complaint):
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | change))
    assert complaint in await refusal(copy)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
async def test_a_file_that_is_cut_short_or_missing_is_named(copy, name):
    (copy / name).write_bytes((copy / name).read_bytes()[:100])
    assert name.partition(".")[0] in await refusal(copy)
    (copy / name).unlink()
    assert f"has no {name}" in await refusal(copy)


async def test_files_saved_by_a_windows_editor_load(copy):
    for name in "config.json", "tokenizer_config.json":
        text = json.dumps(json.loads((copy / name).read_text()), indent=2).replace("\n", "\r\n")
        (copy / name).write_bytes(text.encode())
    (copy / "generation_config.json").write_text('{"top_k": 1}', "utf-8-sig")
    async with open_engine(copy) as engine:
        assert (await complete(engine, "a", max_tokens=1)).token_ids


@pytest.mark.parametrize(
    ("status", "code", "complaint"),
    [
        (404, "RepoNotFound", "check the spelling"),
        (401, "GatedRepo", "is gated"),
        (403, "", "downloading it failed"),
    ],
)
async def test_the_hubs_refusals_are_put_in_plain_words(monkeypatch, status, code, complaint):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("Content-Length", "0")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        api = huggingface_hub.HfApi(f"http://127.0.0.1:{hub.server_port}", token=False)
        monkeypatch.setattr(huggingface_hub, "list_repo_files", api.list_repo_files)
        threading.Thread(target=hub.handle_request, daemon=True).start()
        assert complaint in await refusal("nobody/nothing")


async def test_a_path_that_does_not_exist_is_not_taken_for_a_hub_id(tmp_path):
    assert "neither a folder nor" in await refusal(tmp_path / "missing")


async def test_the_cache_is_sized_within_free_memory(tiny, monkeypatch):
    monkeypatch.setattr(sizing, "available_memory", lambda: 300 * 2**20)
    async with open_engine(tiny) as engine:
        block_bytes = 16 * 2 * 2 * 2 * 16 * 2  # tokens, layers, keys and values, heads, size, bytes
        assert 20 * 2**20 < engine.statistics().blocks_total * block_bytes <= 22 * 2**20
    assert "set --kv-cache-tokens to at most" in await refusal(tiny, kv_cache_tokens=10**6)
    monkeypatch.setattr(sizing, "available_memory", lambda: 2**20)
    assert "not enough memory" in await refusal(tiny)


@pytest.mark.parametrize(
    ("free", "way"),
    [(12, "--quantize int8"), (8, "--quantize int4"), (4.4, "a GGUF file in IQ3_XXS"), (2, None)],
)
async def test_a_model_that_does_not_fit_says_what_would(tiny, tmp_path, monkeypatch, free, way):
    rewrite(shutil.copytree(tiny, model := tmp_path / "large"), intermediate_size=25_000_000)
    monkeypatch.setattr(sizing, "available_memory", lambda: int(free * 2**30))
    assert (await refusal(model)).partition("; it would fit with ")[2] == (way or "")


@pytest.mark.parametrize("backend", ["cpu", "reference"])
async def test_the_caches_pages_are_touched_only_as_needed(tmp_path, backend):
    model = write_tiny_model(tmp_path, head_dim=256)  # 4 kB a token
    before = psutil.Process().memory_info().rss
    async with open_engine(model, backend=backend, kv_cache_tokens=2**18) as engine:
        await complete(engine, [5] * 100, max_tokens=2)
        assert psutil.Process().memory_info().rss - before < 2**30 / 4


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def test_the_limits_of_an_enclosing_cgroup_v2_count(tmp_path):
    files = {
        "proc/self/cgroup": "0::/pod/box\n",
        "sys/fs/cgroup/pod/box/memory.max": "max\n",
        "sys/fs/cgroup/pod/box/cpu.max": "max 100000\n",
        "sys/fs/cgroup/pod/memory.max": "9000\n",
        "sys/fs/cgroup/pod/memory.current": "5000\n",
        "sys/fs/cgroup/pod/memory.stat": "anon 4700\nactive_file 100\ninactive_file 200\n",
        "sys/fs/cgroup/pod/cpu.max": "50000 100000\n",
    }
    root = write_files(tmp_path, files)
    assert (available_memory(root), available_cores(root)) == (4300, 1)


def test_the_limits_of_a_cgroup_v1_count(tmp_path):
    files = {
        "proc/self/cgroup": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "9000\n",
        "sys/fs/cgroup/memory/memory.usage_in_bytes": "5000\n",
        "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 200\n",
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "100000\n",
        "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
    }
    root = write_files(tmp_path, files)
    assert (available_memory(root), available_cores(root)) == (4200, 1)


@pytest.mark.parametrize(
    ("mask", "cores"), [({0, 4}, 1), ({0, 1}, 2), ({0, 1, 4, 5, 6}, 3), ({9}, 1)]
)
def test_hyperthreads_under_an_affinity_mask_count_as_one_core(tmp_path, monkeypatch, mask, cores):
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    files = {siblings.format(cpu): f"{cpu % 4},{cpu % 4 + 4}\n" for cpu in range(8)}
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 4)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: mask, raising=False)
    assert available_cores(write_files(tmp_path, files)) == cores


async def test_named_templates_with_no_default_need_one_to_be_given(copy):
    config = json.loads((copy / "tokenizer_config.json").read_text())
    config["chat_template"] = [{"name": name, "template": "a"} for name in ("chat", "tool_use")]
    (copy / "tokenizer_config.json").write_text(json.dumps(config))
    assert "cannot choose a chat template" in await refusal(copy)
    async with open_engine(copy, chat_template=TEMPLATE) as engine:
        assert engine.tokenizer_info()["chat_template"] == TEMPLATE


async def test_random_weights_need_only_a_config(tiny, tmp_path):
    shutil.copy(tiny / "config.json", tmp_path)
    async with open_engine(tmp_path, random_weights=True) as engine:
        chat = Chat([{"role": "user", "content": "hi"}])
        reply = await complete(engine, chat, seed=1, max_tokens=60, ignore_eos=True)
    assert len(set(reply.token_ids)) > 30
    assert len(reply.text) > 30


async def test_a_chat_template_that_does_not_parse_is_refused_at_load(tiny):
    assert "error on line 2" in await refusal(tiny, chat_template="a\n{% for m in %}")
