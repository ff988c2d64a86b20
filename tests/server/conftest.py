import anthropic
import openai
import pytest

from tests import forking
from tests.server.harness import HYPERCORN, serving
from tests.support.launch import SERVE, launch

# One reply at a time and small steps, so that a request stays queued or in prefill long enough.
SETTINGS = {
    "TERCET_MAX_RUNNING": "1",
    "TERCET_STEP_TOKENS": "2",
    "TERCET_MAX_BODY_BYTES": "200000",
    "TERCET_API_KEY": "",
}


@pytest.fixture
async def server(tiny):
    """In this process, with default settings."""
    async with serving(tiny) as served:
        yield served


@pytest.fixture
def client(smol_server):
    url = f"http://127.0.0.1:{smol_server.port}/v1"
    with openai.OpenAI(base_url=url, api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture
async def agent(marked, marked_tokenizer, steps):
    """A server whose replies `script` dictates, with both SDKs and a view of its prompts."""
    async with serving(marked) as served:
        url, options = f"http://127.0.0.1:{served.port}", {"api_key": "unused", "max_retries": 0}
        served.last_prompt_ids = lambda: steps.plans[-1][0].request.prompt
        served.last_prompt = lambda: marked_tokenizer.decode(served.last_prompt_ids())
        async with (
            openai.AsyncOpenAI(base_url=f"{url}/v1", **options) as served.openai,
            anthropic.AsyncAnthropic(base_url=url, **options) as served.anthropic,
        ):
            yield served


# Two fixtures, as pytest would restart one with two parameters whenever the parameter changed.
@pytest.fixture(scope="session")
def shared_tercet_serve(tiny):
    with forking.launch(SERVE, {"TERCET_MODEL": str(tiny), **SETTINGS}) as server:
        yield server


@pytest.fixture(scope="session")
def shared_hypercorn(tiny):
    command = [*HYPERCORN, "--bind", "127.0.0.1:0"]
    with launch(command, {"TERCET_MODEL": str(tiny), **SETTINGS}) as server:
        yield server


@pytest.fixture(params=["tercet serve", "hypercorn"])
def process(request):
    """A real process, under each command. Whatever the test does, it lives on with no traceback."""
    server = request.getfixturevalue(f"shared_{request.param.replace(' ', '_')}")
    before = len(server.output)
    yield server
    assert server.process.poll() is None
    lines = server.output[before:].splitlines()
    assert not [line for line in lines if "Traceback" in line]
