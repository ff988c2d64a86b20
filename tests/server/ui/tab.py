"""The chat page in a browser, found by the names that a screen reader would give its parts."""

import json
import time

import httpx
from playwright.sync_api import expect

PHONE = {"viewport": {"width": 340, "height": 640}, "is_mobile": True, "has_touch": True}


class Tab:
    def __init__(self, page, port):
        self.page, self.url, self.errors = page, f"http://127.0.0.1:{port}/", []
        self.sent = []  # the chat requests
        page.on("console", lambda line: line.type == "error" and self.errors.append(line.text))
        page.on("pageerror", lambda error: self.errors.append(f"uncaught {error}"))
        page.on("request", lambda sent: self._is_ours(sent.url) or self.errors.append(sent.url))
        page.on("websocket", lambda socket: socket.on("framesent", self._note))
        self.box = page.get_by_role("textbox", name="Message")
        self.articles = page.get_by_role("article")
        self.texts = self.articles.locator("> .prose, > .bubble > p")
        self.answer = self.articles.last.locator("> .prose")
        self.sidebar = page.get_by_role("navigation", name="Conversations")
        self.titles = self.sidebar.get_by_role("link")
        self.model = page.get_by_label("Model", exact=True)
        self.panel = page.get_by_role("complementary")
        page.goto(self.url)
        page.wait_for_function("() => location.hash")  # set once the storage has been read

    def history_of(self, selector):
        """Returns a function that gives each text that the element has had, from now on."""
        texts = self.page.locator(selector).evaluate_handle("""(node) => {
          const texts = [node.textContent];
          const note = () => texts.push(node.textContent);
          new MutationObserver(note).observe(node, { childList: true });
          return texts;
        }""")
        return texts.json_value

    def _is_ours(self, url):
        return url.removeprefix("blob:").startswith((self.url, "data:"))

    def _note(self, frame):
        if (message := json.loads(frame))["type"] == "chat":
            self.sent.append(message)

    def allow_errors(self, *kinds):
        """The browser itself logs each request that fails."""
        self.errors[:] = [each for each in self.errors if not any(k in each for k in kinds)]

    def button(self, name):
        """The last one, as each turn has its own Edit and Regenerate."""
        return self.page.get_by_role("button", name=name).last

    def until(self, condition):
        give_up = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < give_up
            self.page.context.cookies()  # Playwright delivers its events only during a call
            time.sleep(0.02)

    def shows(self, text):
        expect(self.page.get_by_text(text).first).to_be_visible()

    def send(self, text):
        self.box.fill(text)
        self.button("Send").click()

    def begin(self, text="go on and on"):
        before = self.articles.count()
        self.box.fill(text)
        self.box.press("Enter")
        expect(self.articles).to_have_count(before + 2)
        expect(self.answer).not_to_be_empty()

    def ask(self, text):
        before = self.articles.count()
        self.box.fill(text)
        self.box.press("Control+Enter")
        expect(self.articles).to_have_count(before + 2)
        expect(self.button("Send")).to_be_visible()

    def configure(self, settings):
        self.button("Settings").click()
        for label, value in settings.items():
            self.page.get_by_label(label).fill(value)
        self.button("Done").click()

    def choose_files(self, button, files):
        with self.page.expect_file_chooser() as choosing:
            self.button(button).click()
        kinds = {name: "image/png" if name.endswith(".png") else "text/plain" for name in files}
        choosing.value.set_files(
            [{"name": name, "mimeType": kinds[name], "buffer": files[name]} for name in files]
        )

    def export(self):
        with self.page.expect_download() as downloading:
            self.button("Export").click()
        return downloading.value.path().read_bytes()

    def rename(self, title, new):
        self.on_row(title, "Rename").click()
        self.page.keyboard.type(new)
        self.page.keyboard.press("Enter")

    def on_row(self, title, button):
        row = self.sidebar.get_by_role("listitem").filter(has_text=title)
        return row.get_by_role("button", name=button)

    def assert_resumed_exactly(self, tokens):
        """Its one reply was resumed once, midway, and is what one request gives."""
        expect(self.articles.last).to_contain_text(f"{tokens} tokens")
        first, resumed = self.sent
        assert 0 < len(resumed["resume_token_ids"]) < tokens
        request = first | {"seed": resumed["seed"]}
        whole = httpx.post(f"{self.url}v1/chat/completions", json=request, trust_env=False).json()
        [conversation] = json.loads(self.export())["conversations"]
        assert conversation["messages"][1]["text"] == whole["choices"][0]["message"]["content"]

    def held(self):
        lines = httpx.get(f"{self.url}metrics", trust_env=False).text.splitlines()
        return sum(
            float(line.split()[-1]) for line in lines if line.startswith("tercet_kv_blocks_held")
        )
