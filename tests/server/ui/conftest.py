import shutil
import sys
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.forking import launch

PARROT = (sys.executable, "-P", Path(__file__).with_name("parrot.py"), "serve")


class Tab:
    """The page, found by the names that a screen reader would give its parts."""

    def __init__(self, page, port):
        self.page, self.url, self.errors = page, f"http://127.0.0.1:{port}/", []
        page.on("console", lambda line: line.type == "error" and self.errors.append(line.text))
        page.on("pageerror", lambda error: self.errors.append(f"uncaught {error}"))
        page.on("request", lambda sent: self._is_ours(sent.url) or self.errors.append(sent.url))
        self.box = page.get_by_role("textbox", name="Message")
        self.articles = page.get_by_role("article")
        self.answer = self.articles.last.locator("> .prose")
        page.goto(self.url)

    def _is_ours(self, url):
        return url.startswith((self.url, "data:"))

    def button(self, name):
        return self.page.get_by_role("button", name=name)

    def begin(self, text="go on and on"):
        self.box.fill(text)
        self.box.press("Enter")
        expect(self.answer).not_to_be_empty()

    def ask(self, text):
        before = self.articles.count()
        self.box.fill(text)
        self.box.press("Enter")
        expect(self.articles).to_have_count(before + 2)
        expect(self.button("Send")).to_be_visible()

    def held(self):
        lines = httpx.get(f"{self.url}metrics", trust_env=False).text.splitlines()
        return sum(
            float(line.split()[-1]) for line in lines if line.startswith("tercet_kv_blocks_held")
        )


@pytest.fixture(scope="module")
def start(marked):
    return lambda *flags: launch([*PARROT, marked, *flags, "--served-name", "parrot"])


@pytest.fixture(scope="module")
def site(start, seeing):
    with start(seeing, "--port", "0", "--admin-key", "admin") as server:
        server.wait_for("ready", count=2)
        yield server


# For one module only: Playwright keeps an asyncio loop running, which other tests must not see.
@pytest.fixture(scope="module")
def browser():
    names = "chromium", "chromium-browser", "google-chrome"
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("Chromium is not installed")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])


@pytest.fixture
def open_tab(browser):
    """Every tab has to end with no error in its console, and no request to another host."""
    tabs, context = [], browser.new_context(permissions=["clipboard-read", "clipboard-write"])

    def open_tab(port):
        tabs.append(Tab(context.new_page(), port))
        return tabs[-1]

    yield open_tab
    errors = [error for tab in tabs for error in tab.errors]
    context.close()
    assert errors == []


@pytest.fixture
def tab(open_tab, site):
    return open_tab(site.port)
