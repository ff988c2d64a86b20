import gc
import os
import shutil
import threading
from contextlib import ExitStack, contextmanager

import hypothesis
import pytest
import torch
import trio

from tercet_engine.checkpoints.checkpoint import Checkpoint
from tercet_engine.distributed import children
from tercet_engine.inputs.tokenizer import Tokenizer
from tercet_engine.runtime.runner import ModelRunner
from tercet_engine.runtime.sampling_rows import sampling_row
from tercet_kernels.reference.backend import ReferenceBackend
from tests import forking
from tests.chat_formats import write_marked_model
from tests.hub import first_served
from tests.loops import LOOPS, use_loop
from tests.support.launch import SERVE
from tests.support.scripted import sampling_with
from tests.support.tiny_model import write_tiny_model
from tests.threads import spare_threads
from tests.vision import write_idefics3

# Most tests compare replies exactly, which holds only on the CPU. So a GPU is hidden, and Triton
# interprets its kernels, unless `make gpu-check` asks otherwise.
if os.environ.setdefault("TEST_DEVICE", "cpu") == "cpu":
    os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")

spare_threads()

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")

# `make test-quick` runs the tests whose paths begin so, but not those that are marked `slow`, or
# that download a model or start a program, which shows in the fixtures and names that they use.
_QUICK_PATHS = (
    *("engine/formats/", "engine/grammar/", "engine/inputs/", "engine/outputs/", "engine/runtime/"),
    *("engine/scheduler/", "engine/test_"),
    *("kernels/cpu/", "kernels/test_", "server/api/", "test_docs"),
)
_SLOW_NAMES = {
    *("smol", "minilm", "whisper", "first_served", "llama_cpp", "emulator"),
    *("process", "forked_workers", "subprocess", "SERVE", "HYPERCORN"),
}


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only what `make test-quick` runs")


def pytest_ignore_collect(collection_path, config):
    if config.option.quick and collection_path.match("test_*.py"):
        path = collection_path.relative_to(config.rootpath / "tests").as_posix()
        return None if path.startswith(_QUICK_PATHS) else True
    return None


def pytest_collection_modifyitems(config, items):
    def is_slow(item):
        names = {*item.fixturenames, *item.function.__code__.co_names}
        return item.get_closest_marker("slow") or names & _SLOW_NAMES

    if config.option.quick:
        config.hook.pytest_deselected(items=[*filter(is_slow, items)])
        items[:] = [item for item in items if not is_slow(item)]


@pytest.hookimpl(wrapper=True)
def pytest_collection(session):
    """Keeps the garbage collector away from the many objects that the imports make."""
    session.config.add_cleanup(gc.unfreeze)  # or Triton's bindings report leaks at exit
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)  # as a server does
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def _cache_apart_from_the_users(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TERCET_CACHE_DIR", str(folder := tmp_path_factory.mktemp("cache")))
        yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module", autouse=True)
def _cache_without_tiny_models(_cache_apart_from_the_users):
    """Every load lists the folder, so thousands of entries would slow each later test."""
    for entry in _cache_apart_from_the_users.glob("prepared-models/*"):
        if entry.stat().st_size < 2**20:
            entry.unlink()


@pytest.fixture(scope="session")
def reference():
    return ReferenceBackend(torch.device("cpu"), torch.float32)


@pytest.fixture(params=[LOOPS[0], LOOPS[-1]])
def loop(request, monkeypatch):
    """Runs a test with the CPU's step loop, and again with the GPU's, which overlaps and pads."""
    use_loop(request.param, monkeypatch)
    return request.param


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random model."""
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def marked(tmp_path_factory):
    """A tiny random model with tokens for every kind of markup, and a template that thinks."""
    return write_marked_model(tmp_path_factory.mktemp("marked"))


@pytest.fixture(scope="session")
def marked_tokenizer(marked):
    return Tokenizer(marked)


@pytest.fixture
def script(marked_tokenizer):
    """Call it with a text to bias `marked` into saying it. Grammars and limits still apply."""
    wanted = []

    def scripted(request, output):
        draw = sampling_row(request, output)
        token = wanted[len(output)] if len(output) < len(wanted) else marked_tokenizer.eos_token_id
        draw.bias = {token: 1e5, **draw.bias}
        return draw

    def say(text):
        wanted[:] = marked_tokenizer.encode(text, add_special_tokens=False)
        patches.enter_context(sampling_with(scripted))

    with ExitStack() as patches:
        yield say


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """A tiny random model that takes images."""
    return write_idefics3(tmp_path_factory.mktemp("seeing"))


@pytest.fixture(scope="session")
def minilm():
    """The id of a small real embedding model. It is never skipped."""
    return "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(scope="session")
def whisper():
    """The id of a small real speech model. Its tests also need espeak-ng to speak for them."""
    if not shutil.which("espeak-ng"):
        pytest.skip("espeak-ng is not installed")
    return first_served("openai/whisper-tiny")


@pytest.fixture(scope="session")
def smol():
    """The id of a small real chat model. A test that uses it must hold for both of these."""
    return first_served(*(f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")))


@pytest.fixture(scope="session")
def smol_folder(smol):
    """Give transformers this, as with an id it asks the Hub even about a cached model."""
    return Checkpoint(smol).folder


@pytest.fixture(scope="session")
def smol_server(smol):
    with forking.launch([*SERVE, smol]) as server:
        yield server


@pytest.fixture
def forked_workers():
    """An engine in this process gets its workers from `forking`, in a fraction of the time."""
    with forking.forks_in(children):
        yield


class Steps:
    """Intercepts `ModelRunner.launch`, to record steps, hold them back or make them fail."""

    def __init__(self):
        self.plans = []
        self.before = lambda plan: None
        self._permits = None

    def launch(self, plan):
        self.plans.append(plan)
        if permits := self._permits:
            permits.acquire()
        self.before(plan)

    @contextmanager
    def held(self):
        """Inside the block, a step that has begun waits for `allow`."""
        self._permits = permits = threading.Semaphore(0)
        try:
            yield
        finally:
            self._permits = None
            permits.release()

    def allow(self, count=1):
        self._permits.release(count)

    async def begun(self, count):
        while len(self.plans) < count:  # noqa: ASYNC110 (another thread counts them)
            await trio.sleep(0.002)


@pytest.fixture
def steps(monkeypatch):
    steps, launch = Steps(), ModelRunner.launch

    def watched(self, plan):
        steps.launch(plan)
        launch(self, plan)

    monkeypatch.setattr(ModelRunner, "launch", watched)
    return steps
