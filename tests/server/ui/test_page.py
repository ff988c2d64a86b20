"""Writing, reading and the controls, in a real browser, against a real server."""

import base64
import re

import pytest
from playwright.sync_api import expect

from tests.server.ui.tab import PHONE
from tests.support.speech import SENTENCES, recorded, spoken
from tests.vision import picture, saved

TWO_FRAMES = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"


def test_twenty_turns_in_a_row_survive_a_reload(tab):
    for turn in range(20):
        tab.ask(f"say turn {turn}")
        expect(tab.answer).to_have_text(f"turn {turn}")
    expect(tab.articles.last).to_contain_text("tokens/s")
    replies = [message["content"] for message in tab.sent[-1]["messages"][1::2]]
    assert replies == [f"turn {n}" for n in range(19)]
    before = tab.articles.all_text_contents()
    tab.box.fill("half a thought")
    tab.page.reload()
    expect(tab.articles).to_have_text(before)
    expect(tab.box).to_have_value("half a thought")
    expect(tab.articles.last).to_be_in_viewport()


def test_stop_and_closing_the_tab_each_bring_the_blocks_back(tab):
    held = tab.page.locator("#held")
    tab.begin()
    expect(tab.button("Send")).to_have_count(0)
    expect(held).not_to_have_text("0")
    tab.button("Stop").click()
    expect(tab.button("Stop")).to_have_count(0)
    expect(held).to_have_text("0")
    expect(tab.articles.last).to_contain_text("Stopped")
    expect(tab.articles.last).to_contain_text("tokens/s")
    assert tab.held() == 0

    tab.button("Regenerate").click()
    tab.until(tab.held)
    expect(tab.articles).to_have_count(2)
    tab.page.close()
    tab.until(lambda: tab.held() == 0)


def test_a_reply_goes_on_exactly_after_a_reload(tab):
    tab.configure({"Max tokens": "150", "Temperature": "1"})
    tab.begin()
    tab.page.reload()
    tab.assert_resumed_exactly(150)


def test_html_stays_text(tab):
    hostile = (
        "<script>window.hit = 1</script> <img src=x onerror='window.hit = 2'> "
        "[a](javascript:window.hit=3)"
    )
    tab.ask(f"say {hostile}\n\n![b](https://x.test/b.png)\n\n```<b>\n</code><b>c</b>\n```")
    expect(tab.answer.locator("figure")).to_be_visible()
    expect(tab.answer.locator("p").first).to_have_text(hostile)
    expect(tab.articles.first).to_contain_text(hostile)
    expect(tab.articles.locator("script, img, b, [href^=javascript]")).to_have_count(0)
    assert tab.page.evaluate("window.hit") is None
    # And if the page's own code ever tried, the policy would stop it.
    with pytest.raises(Exception, match="TrustedHTML"):
        tab.page.evaluate("document.body.innerHTML = '<b>'")
    tab.until(lambda: tab.errors)
    tab.allow_errors("TrustedHTML")


def test_a_reply_has_formulas_bold_and_highlighted_code(tab):
    tab.ask(r"say $(a+b)*(c+d)*(e+f)$ $\hat{y}_{i} - \bar{y}_{j}$ __bold__" "\n```py\nif a\n```")
    expect(tab.answer.locator("math")).to_have_text(["(a+b)*(c+d)*(e+f)", "y^i\u2212y¯j"])
    assert tab.answer.locator("mover").first.evaluate("node => node instanceof MathMLElement")
    expect(tab.answer.locator("strong")).to_have_text("bold")
    words = tab.answer.locator("code span")
    colours = words.evaluate_all("all => all.map((word) => getComputedStyle(word).color)")
    assert colours[0] != colours[-1]


STREAM = """async (prefixes) => {
  const { MarkdownView } = await import("./ui/static/markdown.js");
  const { request } = await import("./ui/static/server.js");
  const sent = [];
  const post = (path, json) => sent.push(json.text) && request(path, "", "POST", json);
  const view = new MarkdownView({ connected: true, post });
  let first;
  for (const text of prefixes) {
    view.draw(text, false);
    while (view.node.querySelector(".unrendered")) await new Promise(requestAnimationFrame);
    first ??= view.node.firstChild;
  }
  return { html: view.node.innerHTML, sent, keptFirst: first === view.node.firstChild };
}"""


def test_a_stream_sends_and_redraws_only_its_end_and_looks_as_it_would_whole(tab):
    section = "# A\r\n\r\n1. $x$\n\n2. b\n\nc | d\n--|--\n1 | 2\n\n```py\nif e\n\nf\n```\ng\n===\n"
    text = section * 3
    expect(tab.page.locator("#state")).to_have_text("ready")
    streamed = tab.page.evaluate(STREAM, [text[:end] for end in range(17, len(text) + 17, 17)])
    assert streamed["html"] == tab.page.evaluate(STREAM, [text])["html"]
    assert streamed["html"].count("<table") == 3
    assert streamed["keptFirst"]
    assert max(map(len, streamed["sent"])) < len(section)


def test_a_reply_that_the_server_cannot_format_is_shown_as_it_is(tab):
    tab.page.route("**/ui/markdown", lambda route: route.fulfill(status=422))
    tab.ask("say **a**\n\n<b>")
    assert tab.answer.inner_text() == "**a**\n\n<b>"
    tab.page.close()
    tab.allow_errors("422")


def test_code_is_copied_and_reasoning_folds(tab):
    tab.ask("say <think>a thought</think>Run:\n```sh\nls  -l\n```")
    tab.answer.get_by_role("button", name="Copy").click()
    expect(tab.button("Copied")).to_be_visible()
    assert tab.page.evaluate("navigator.clipboard.readText()") == "ls  -l"
    thought = tab.articles.last.get_by_text("a thought")
    expect(thought).to_be_hidden()
    tab.articles.last.get_by_text("Reasoning").press("Enter")
    expect(thought).to_be_visible()


def test_the_keyboard_sends_and_stops_but_not_in_the_middle_of_a_composition(tab):
    expect(tab.box).to_be_focused()
    tab.page.keyboard.type("a")
    tab.page.keyboard.press("Shift+Enter")
    for composing in {"isComposing": True}, {"keyCode": 229}:
        tab.box.dispatch_event("keydown", {"key": "Enter", **composing})
    expect(tab.box).to_have_value("a\n")
    expect(tab.articles).to_have_count(0)
    tab.page.keyboard.press("Enter")
    expect(tab.button("Stop")).to_be_visible()
    tab.page.keyboard.press("Escape")
    expect(tab.button("Send")).to_be_visible()


def test_settings_reach_the_model_unless_they_are_cancelled(tab):
    tab.configure({"System prompt": "Be brief.", "Max tokens": "3"})
    for leave in tab.button("Cancel").click, lambda: tab.page.keyboard.press("Escape"):
        tab.button("Settings").click()
        expect(tab.page.get_by_label("System prompt")).to_have_value("Be brief.")
        tab.page.get_by_label("System prompt").fill("Be long.")
        leave()
    tab.ask("Hello")
    expect(tab.articles.last).to_contain_text("Cut at the limit on tokens · 3 tokens")
    assert tab.sent[0]["messages"][0] == {"role": "system", "content": "Be brief."}


def test_an_image_reaches_a_model_that_is_loaded_on_demand_and_survives_a_reload(tab):
    image = {"a.png": saved(picture(0, 4000, 100))}
    expect(tab.model).to_have_value("parrot")
    tab.choose_files("Attach files", image)
    tab.shows("a.png is an image, and this model takes none")
    tab.configure({"Max tokens": "3"})
    tab.model.select_option("seeing")
    tab.shows("This model is loaded when you send a message")
    tab.choose_files("Attach files", {**image, "b.png": b"not a picture"})
    tab.shows("b.png is not an image")
    tab.ask("What is it?")
    expect(tab.articles.last).to_contain_text("3 tokens")
    [sent] = tab.sent
    assert sent["model"] == "seeing"
    assert [part["type"] for part in sent["messages"][0]["content"]] == ["image_url", "text"]

    tab.page.reload()
    expect(tab.articles.first.get_by_role("img")).to_have_js_property("naturalWidth", 1536)
    tab.model.select_option("parrot")
    tab.ask("say a")
    expect(tab.articles.last).to_contain_text("this model does not see the images")


def test_text_files_reach_the_model_however_they_were_saved(tab):
    text = "José;Zürich;5 €\n```\nb\n"
    untidy = text.replace("\n", "\r\n")
    files = {"a": text.encode(), "b": untidy.encode("utf-8-sig"), "c": untidy.encode("utf-16")}
    files["e"] = untidy.encode("cp1252")
    refused = {
        "d is neither a text file nor an image": b"\x7fELF\0",
        "f is over the limit of 2 MB": b"a" * (2**21 + 1),
    }
    tab.choose_files("Attach files", files | {why[0]: data for why, data in refused.items()})
    for why in refused:
        tab.shows(why)
    tab.allow_errors("400")
    tab.choose_files("Attach files", {"g": "a \ufffd é".encode()})
    expect(tab.page.locator("#attachments li")).to_have_count(5)
    tab.configure({"Max tokens": "1"})
    tab.page.reload()
    tab.ask("Compare them.")
    quoted = "".join(f"{name}:\n````\n{text}````\n\n" for name in files)
    quoted += "g:\n```\na \ufffd é\n```\n\n"
    assert tab.sent[0]["messages"][0]["content"][0]["text"] == f"{quoted}Compare them."
    expect(tab.articles.first.locator("summary")).to_have_text([*files, "g"])


def test_the_page_says_what_is_too_long_and_forgets_turns_only_if_that_helps(start, open_tab):
    with start("--port", "0", "--max-context", "200", "--max-body-bytes", "20000") as server:
        tab = open_tab(server.port)
        forget = tab.button("Forget the oldest turns")
        tab.ask(f"say {'x' * 60}")
        for system, message, said in [
            (0, 300, "This message is too long for the model's context"),
            (0, 30_000, "This message is too long for the server"),
            (300, 1, "The system prompt is too long"),
            (120, 120, "The system prompt and this message together are too long"),
        ]:
            tab.configure({"System prompt": "s" * system})
            tab.ask("m" * message)
            expect(tab.articles.last).to_contain_text(said)
            expect(forget).to_have_count(0)

        tab.configure({"System prompt": ""})
        tab.ask(f"say {'y' * 60}")
        forget.click()
        expect(tab.answer).to_have_text("y" * 60)
        expect(tab.articles.nth(1)).to_contain_text("no longer sent")
        assert len(tab.sent[-1]["messages"]) == 1
        tab.page.close()
    tab.allow_errors("413")


def test_the_admin_key_shows_live_requests_and_a_cancel_names_the_operator(tab):
    tab.begin()
    for key, shown in ("wrong", "That is not the admin key"), ("admin", "running ·"):
        tab.page.get_by_label("Admin key").fill(key)
        tab.button("Show").click()
        tab.shows(shown)
    tab.allow_errors("401")
    refusal = {"status": 503, "json": {"error": {"message": "it is busy"}}}
    tab.page.route("**/admin/requests/*", lambda route: route.fulfill(**refusal), times=1)
    tab.button("Cancel request").click()
    tab.shows("was not cancelled: it is busy")
    tab.allow_errors("503")
    tab.button("Cancel request").click()
    expect(tab.articles.last).to_contain_text("Cancelled by the server's operator")
    expect(tab.articles.last).not_to_contain_text("Stopped")
    tab.shows("None right now")


SMALL_TARGETS = """(all) => all.filter((node) => {
  const { width, height } = node.getBoundingClientRect();
  return width && Math.min(width, height) < 44;
}).map((node) => node.outerHTML)"""


def test_on_a_phone_targets_fit_a_finger_and_enter_starts_a_new_line(open_tab, site):
    tab = open_tab(site.port, **PHONE)
    targets = tab.page.locator("button, a, input, select, textarea, summary")
    tab.box.tap()
    tab.page.keyboard.type(f"say <think>a</think>{'a' * 60} ${'x+' * 30}y$\n```\n{'b' * 60}\n```")
    expect(tab.articles).to_have_count(0)
    tab.button("Send").tap()
    tab.button("Regenerate").tap()
    tab.shows("2 / 2")
    expect(tab.answer.locator("code")).to_have_text("b" * 60)
    expect(tab.answer.locator("math")).to_be_visible()
    for selector in "html", "#scroller":
        assert tab.page.locator(selector).evaluate("e => e.scrollWidth <= e.clientWidth")

    expect(tab.panel).to_be_hidden()
    tab.button("Status").tap()
    for part in tab.page.locator("#held"), tab.button("Send"), tab.button("Regenerate"):
        expect(part).to_be_in_viewport()
    expect(tab.sidebar).to_be_hidden()
    tab.button("Chats").tap()
    expect(tab.titles).to_have_count(1)
    for key in ["Tab"] * 9 + ["Shift+Tab"] * 9:
        tab.page.keyboard.press(key)
        expect(tab.sidebar.locator(":focus")).to_have_count(1)
    tab.button("Settings").tap()
    assert targets.evaluate_all(SMALL_TARGETS) == []


def test_the_view_follows_a_reply_until_the_reader_scrolls_up(tab):
    tab.page.set_viewport_size({"width": 340, "height": 400})
    tab.ask("say " + "a\n\n" * 20 + "b")
    tab.box.fill("say " + "a\n\n" * 20 + "c")
    tab.page.evaluate(TWO_FRAMES)
    # The box shrinks, which scrolls. A browser may report that before or after the next layout.
    tab.box.evaluate("""(box) => {
      box.dispatchEvent(new KeyboardEvent("keydown", { key: "Enter" }));
      document.getElementById("scroller").dispatchEvent(new Event("scroll"));
    }""")
    expect(tab.answer).to_contain_text("c")
    expect(tab.button("Regenerate")).to_be_in_viewport()
    tab.begin()
    tab.page.mouse.move(170, 150)
    tab.page.mouse.wheel(0, -100_000)
    expect(tab.articles.first).to_be_in_viewport()
    drawn = tab.answer.text_content()
    tab.until(lambda: tab.answer.text_content() != drawn)
    tab.page.evaluate(TWO_FRAMES)
    expect(tab.articles.first).to_be_in_viewport()


def test_the_microphone_dictates_if_the_server_has_a_speech_model(
    open_tab, start, tab, whisper, tmp_path
):
    expect(tab.model).to_have_value("parrot")
    expect(tab.page.get_by_role("button", name="Dictate")).to_have_count(0)
    (config := tmp_path / "tercet.toml").write_text(f'[models.ears]\nmodel = "{whisper}"')
    # The browser's own fake microphone only beeps.
    speech = base64.b64encode(recorded(spoken(SENTENCES[1]))).decode()
    microphone = f"""navigator.mediaDevices.getUserMedia = async () => {{
      const audio = new AudioContext(), out = audio.createMediaStreamDestination();
      const data = Uint8Array.from(atob("{speech}"), (c) => c.charCodeAt(0));
      const buffer = await audio.decodeAudioData(data.buffer);
      const source = new AudioBufferSourceNode(audio, {{ buffer }});
      source.connect(out);
      source.onended = () => (window.hasSpoken = true);
      source.start(audio.currentTime + 0.3);
      return out.stream;
    }}"""
    with start("--port", "0", "--config", config) as server:
        tab = open_tab(server.port, script=microphone)
        tab.box.fill("Note:")
        tab.button("Dictate").click()
        tab.page.wait_for_function("() => window.hasSpoken")
        tab.button("Dictate").click()
        expect(tab.box).to_have_value(re.compile(r"^Note: Please put .* table"))
        tab.page.close()
