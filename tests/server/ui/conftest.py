import shutil
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.forking import launch
from tests.server.ui.tab import Tab

PARROT = (sys.executable, "-P", Path(__file__).with_name("parrot.py"), "serve")


@pytest.fixture(scope="module")
def start(marked):
    return lambda *flags: launch([*PARROT, marked, *flags, "--served-name", "parrot"])


@pytest.fixture(scope="module")
def site(start, seeing, tmp_path_factory):
    config = tmp_path_factory.mktemp("site") / "tercet.toml"
    config.write_text(f'[models.seeing]\nmodel = "{seeing}"\non_demand = true')
    with start("--port", "0", "--admin-key", "admin", "--config", config) as server:
        yield server


# For one module only: Playwright keeps an asyncio loop running, which other tests must not see.
@pytest.fixture(scope="module")
def browser():
    # The shell has the same engine, and does not draw a browser's own window for every test.
    names = "chromium-headless-shell", "chromium", "chromium-browser", "google-chrome"
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("Chromium is not installed")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])


@pytest.fixture
def open_tab(browser):
    """Every tab has to end with no error in its console, and no request to another host.

    Tabs share their storage, unless they have different profiles.
    """
    tabs, contexts = [], {}

    def open_tab(port, profile="usual", *, script=None, **device):
        if profile not in contexts:
            permissions = ["clipboard-read", "clipboard-write"]
            # With no GPU, an animation keeps a core busy.
            device = {"reduced_motion": "reduce", **device}
            contexts[profile] = browser.new_context(permissions=permissions, **device)
        page = contexts[profile].new_page()
        if script:
            page.add_init_script(script)
        tabs.append(Tab(page, port))
        return tabs[-1]

    yield open_tab
    errors = [error for tab in tabs for error in tab.errors]
    for context in contexts.values():
        context.close()
    assert errors == []


@pytest.fixture
def tab(open_tab, site):
    return open_tab(site.port)
