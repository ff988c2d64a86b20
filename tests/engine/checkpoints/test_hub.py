"""Downloads and the cache, against a Hub on loopback."""

import json

import huggingface_hub
import pytest

from tercet_engine import Chat, Tool, Tools, open_engine
from tests.chat_formats import TEMPLATES
from tests.engine.checkpoints.gguf.writing import write_gguf
from tests.engine.loading.test_loading import refusal
from tests.engine.models.families import write_adapter
from tests.local_hub import COMMITS, MODEL, local_hub, template
from tests.support.tiny_model import TEMPLATE


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    with local_hub(tiny, tmp_path, monkeypatch) as server:
        yield server


async def template_of(**options):
    """The branch that its template is from. It is empty for the tokenizer's own."""
    async with open_engine(MODEL, **options) as engine:
        return engine.tokenizer_info()["chat_template"].removesuffix(TEMPLATE)


def cache_all_but_the_template():
    for name in "config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors":
        huggingface_hub.hf_hub_download(MODEL, name)


async def test_a_revision_is_served_and_a_whole_cache_needs_no_hub(hub, tiny):
    asked = {None: "main", "old": "old", COMMITS["old"]: "old"}
    for _ in range(2):
        hub.requests.clear()
        assert {revision: await template_of(revision=revision) for revision in asked} == asked
    assert not hub.requests
    assert "no branch, tag or commit" in await refusal(MODEL, revision="next")
    assert "is a folder" in await refusal(tiny, revision="old")


async def test_a_part_of_a_model_in_the_cache_is_completed(hub):
    cache_all_but_the_template()
    assert await template_of() == "main"


async def test_without_the_hub_a_cache_is_used_unless_it_is_known_to_lack_a_file(
    hub, tmp_path, caplog
):
    cache_all_but_the_template()
    hub.is_down = True
    assert await template_of() == ""
    assert "whether the cached copy of us/tiny is whole" in caplog.text
    hub.is_down = False
    await template_of()
    next(tmp_path.rglob("snapshots/*/chat_template.jinja")).unlink()
    hub.is_down = True
    assert "downloading chat_template.jinja failed" in await refusal(MODEL)


async def test_a_cache_that_lacks_only_what_is_never_read_needs_no_hub(hub):
    unread = {"pytorch_model.bin.index.json": b"{}", "additional_chat_templates/rag.jinja": b"x"}
    hub.commits[COMMITS["main"]] |= unread
    huggingface_hub.snapshot_download(MODEL, ignore_patterns=[*unread])
    hub.is_down = True
    assert await template_of() == "main"


async def test_a_config_alone_does_not_hold_a_model_at_an_old_commit(hub, monkeypatch):
    huggingface_hub.hf_hub_download(MODEL, "config.json")
    monkeypatch.setitem(COMMITS, "main", COMMITS["old"])
    assert await template_of() == "old"


async def test_only_the_files_that_are_read_are_downloaded(hub):
    hub.commits[COMMITS["main"]] |= {"pytorch_model.bin": b"x"}
    await template_of()
    hub.commits[COMMITS["old"]] = {"model.onnx": b"x"}
    assert "has no config.json" in await refusal(MODEL, revision="old")
    assert not [path for path in hub.requests if path.endswith((".bin", ".onnx"))]


@pytest.mark.parametrize(
    ("tag", "wanted"),
    [
        ("", ["tiny-Q4_K_M.gguf"]),
        (":q4_k_m", ["tiny-Q4_K_M.gguf"]),
        (":Q4_K_XL", ["tiny-UD-Q4_K_XL.gguf"]),
        (":F16", ["tiny.f16.gguf"]),
        (":tiny-BF16.gguf", ["tiny-BF16.gguf"]),
        (":Q8_0", [f"Q8_0/tiny-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]),
    ],
)
async def test_only_the_chosen_gguf_files_are_downloaded_and_only_once(hub, tmp_path, tag, wanted):
    whole = write_gguf(tmp_path / "tiny.gguf").read_bytes()
    write_gguf(tmp_path / "tiny-Q8_0.gguf", split_max_tensors=12)
    files = {f"Q8_0/{path.name}": path.read_bytes() for path in tmp_path.glob("tiny-Q8_0-*")}
    names = "-Q4_K_M", "-UD-Q4_K_M", "-UD-Q4_K_XL", ".f16", "-BF16"
    files |= {f"tiny{name}.gguf": whole for name in names} | {"mmproj-F16.gguf": b"x"}
    hub.commits[COMMITS["main"]] = files
    async with open_engine(MODEL + tag):
        fetched = {path.partition(COMMITS["main"] + "/")[2] for path in hub.requests}
    assert sorted(name for name in fetched if name.endswith(".gguf")) == sorted(
        [*wanted, "mmproj-F16.gguf"]
    )
    hub.requests.clear()
    async with open_engine(MODEL + tag):
        assert not hub.requests
    assert "no GGUF file for Q2_K; choose as us/tiny:NAME, from Q8_0, BF16" in await refusal(
        f"{MODEL}:Q2_K"
    )


async def test_the_template_for_tools_is_downloaded_too(hub):
    name = "additional_chat_templates/tool_use.jinja"
    hub.commits[COMMITS["main"]][name] = TEMPLATES["glm"].encode()
    async with open_engine(MODEL) as engine:
        chat = Chat([{"role": "user", "content": "Hi"}], tools=Tools([Tool("f")]))
        assert (await engine.detokenize(await engine.tokenize(chat))).startswith(
            "<|im_start|>tools"
        )


@pytest.mark.parametrize("knows_its_files", [True, False])
async def test_without_the_hub_a_name_with_no_tag_is_its_one_cached_gguf_file(
    hub, tmp_path, knows_its_files
):
    whole = write_gguf(tmp_path / "tiny.gguf").read_bytes()
    hub.commits[COMMITS["main"]] = {"tiny-Q8_0.gguf": whole, "tiny-Q4_K_M.gguf": whole}
    if knows_its_files:
        huggingface_hub.snapshot_download(MODEL, allow_patterns="*Q8_0*")
    else:
        huggingface_hub.hf_hub_download(MODEL, "tiny-Q8_0.gguf")
    hub.is_down = True
    assert await template_of() == ""
    assert "failed" in await refusal(f"{MODEL}:Q4_K_M")


async def test_an_adapter_in_the_repository_is_refused_or_served_by_name(hub, tiny, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", tiny, 0, target_modules=["v_proj"])
    hub.commits[COMMITS["main"]] |= {p.name: p.read_bytes() for p in adapter.glob("adapter_*")}
    assert f"--lora NAME={MODEL}" in await refusal(MODEL)
    for hub.is_down in False, True:
        async with open_engine(tiny, lora={"a": MODEL}) as engine:
            assert engine.tokenizer_info("a")["chat_template"] == template("main")
        assert await template_of(lora={"a": MODEL}) == "main"


async def test_shards_beside_a_single_file_are_refused_before_they_are_downloaded(hub):
    index = json.dumps({"weight_map": {"a": (shard := "model-00001-of-00001.safetensors")}})
    hub.commits[COMMITS["main"]] |= {shard: b"x", "model.safetensors.index.json": index.encode()}
    assert f"two sets of weights, model.safetensors and {shard}" in await refusal(MODEL)
    assert not [path for path in hub.requests if path.endswith(".safetensors")]
