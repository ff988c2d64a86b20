"""A short visit in Firefox. Playwright drives only its own build, so this speaks WebDriver BiDi."""

import json
import os
import re
import shutil
import subprocess
from itertools import count
from pathlib import Path

import pytest
from websockets.sync.client import connect

from tests.support.launch import kill_tree

ENTER = "\ue007"
WAIT = """new Promise((resolve) => {
  const all = (selector) => [...document.querySelectorAll(selector)];
  const check = () => (%s) ? resolve() : setTimeout(check, 20);
  check();
})"""


class Firefox:
    def __init__(self, socket):
        self._socket, self._ids, self.errors = socket, count(), []
        self._call("session.new", capabilities={})
        self._call("session.subscribe", events=["log.entryAdded"])
        self._tab = {"context": self._call("browsingContext.create", type="tab")["context"]}

    def open(self, url):
        self._call("browsingContext.navigate", url=url, wait="complete", **self._tab)

    def reload(self):
        self._call("browsingContext.reload", wait="complete", **self._tab)

    def type(self, text):
        keys = [{"type": kind, "value": key} for key in text for kind in ("keyDown", "keyUp")]
        actions = [{"type": "key", "id": "keyboard", "actions": keys}]
        self._call("input.performActions", actions=actions, **self._tab)

    def evaluate(self, script):
        done = self._call("script.evaluate", expression=script, target=self._tab, awaitPromise=True)
        assert done["type"] == "success", done
        return done["result"].get("value")

    def until(self, condition):
        self.evaluate(WAIT % condition)

    def _call(self, method, **params):
        self._socket.send(json.dumps({"id": next(self._ids), "method": method, "params": params}))
        while (message := json.loads(self._socket.recv(timeout=60)))["type"] == "event":
            if message["params"]["level"] == "error":
                self.errors.append(message["params"]["text"])
        assert message["type"] == "success", message
        return message["result"]


@pytest.fixture
def firefox(tmp_path):
    if not (program := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("Firefox is not installed")
    command = [program, "--headless", "--profile", tmp_path, "--remote-debugging-port", "0"]
    variables = os.environ | {"HOME": str(tmp_path)}  # it writes there too
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=variables) as process:
        try:
            urls = (re.search(r"listening on (ws://\S+)", line) for line in process.stderr)
            with connect(f"{next(filter(None, urls))[1]}/session", proxy=None) as socket:
                yield Firefox(socket)
        finally:
            kill_tree(process)


def test_in_firefox_an_old_chat_opens_and_a_new_reply_is_formatted_and_kept(firefox, site):
    stored = Path(__file__).with_name("chat-version-1.json").read_text()
    articles = 2 * len(json.loads(stored)["turns"])
    firefox.open(f"http://127.0.0.1:{site.port}/")
    firefox.until("location.hash")
    firefox.evaluate(f"localStorage.setItem('tercet.chat', {json.dumps(stored)})")
    firefox.reload()
    firefox.until(f"all('article').length === {articles} && all('article img')[0].naturalWidth")
    firefox.evaluate("document.getElementById('new-chat').click()")
    firefox.type(f"say __a__ $b^2${ENTER}")
    firefox.until("all('.reply footer')[0]?.textContent.includes('tokens/s')")
    firefox.reload()
    firefox.until("all('math msup').length && all('nav a').length === 2")
    assert firefox.evaluate("document.querySelector('.reply p').textContent") == "a b2"
    assert firefox.errors == []
