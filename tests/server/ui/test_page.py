"""The chat page, in a real browser, against a real server."""

import json
import time

import pytest
from playwright.sync_api import expect

from tests.vision import picture, saved


def until(condition):
    give_up = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.02)


def frames_sent(tab):
    """From a fresh load on."""
    frames = []
    tab.page.on("websocket", lambda ws: ws.on("framesent", lambda f: frames.append(json.loads(f))))
    tab.page.reload()
    return frames


def test_twenty_turns_in_a_row_survive_a_reload(tab):
    frames = frames_sent(tab)
    for turn in range(20):
        tab.ask(f"say turn {turn}")
        expect(tab.answer).to_have_text(f"turn {turn}")
    expect(tab.articles.last).to_contain_text("tokens/s")
    assert [m["content"] for m in frames[-1]["messages"][1::2]] == [f"turn {n}" for n in range(19)]
    before = tab.articles.all_text_contents()
    tab.box.fill("half a thought")
    tab.page.reload()
    expect(tab.articles).to_have_text(before)
    expect(tab.box).to_have_value("half a thought")
    expect(tab.articles.last).to_be_in_viewport()

    tab.button("New chat").click()
    expect(tab.articles).to_have_count(0)
    tab.button("Undo").click()
    expect(tab.articles).to_have_text(before)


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
    until(tab.held)
    expect(tab.articles).to_have_count(2)
    tab.page.close()
    until(lambda: tab.held() == 0)


def test_a_reload_in_mid_reply_keeps_what_had_come(tab):
    tab.begin()
    tab.page.reload()
    expect(tab.articles.last).to_contain_text("Not finished")
    expect(tab.answer).not_to_be_empty()
    tab.ask("say fine")
    expect(tab.answer).to_have_text("fine")


def test_html_stays_text(tab):
    hostile = (
        "<script>window.hit = 1</script> <img src=x onerror='window.hit = 2'> "
        "[a](javascript:window.hit=3) &lt;"
    )
    tab.ask(f"say {hostile}\n\n![b](http://127.0.0.1:9/b.png)\n\n```<b>\n</code><b>c</b>\n```")
    expect(tab.answer.locator("p").first).to_have_text(hostile)
    expect(tab.articles.first).to_contain_text(hostile)
    expect(tab.articles.locator("script, img, b, [href^=javascript]")).to_have_count(0)
    assert tab.page.evaluate("window.hit") is None
    # And if the page's own code ever tried, the policy would stop it.
    with pytest.raises(Exception, match="TrustedHTML"):
        tab.page.evaluate("document.body.innerHTML = '<b>'")
    until(lambda: tab.page.title() and tab.errors)
    assert all("TrustedHTML" in error for error in tab.errors)
    tab.errors.clear()


MARKDOWN = {
    "# A *b*": "<h3>A <em>b</em></h3>",
    "**a *b* c** `*d*` ~~e~~": "<strong>a <em>b</em> c</strong> <code>*d*</code> <del>e</del>",
    "***a***": "<p><strong><em>a</em></strong></p>",
    "2 * 3 * 4, a_b_c, __init__, \\*": "<p>2 * 3 * 4, a_b_c, __init__, *</p>",
    "a:\n- b\n  - c\n\n- d": "</p><ul><li><p>b</p><ul><li><p>c</p></li></ul></li><li><p>d</p>",
    "3. a\r\n\r\n   b\r\n4. c": '<ol start="3"><li><p>a</p><p>b</p></li><li><p>c</p></li></ol>',
    "> a\n> b\n\n---": "<blockquote><p>a\nb</p></blockquote><hr>",
    "a | b\n--|--\n1 | 2 \\| 3": "<td>1</td><td>2 | 3</td>",
    "1. a\n   ```py\n   if b:\n\n     c": "<code>if b:\n\n  c</code>",
    "````\n```\n````\nd": "<code>```</code></pre></figure><p>d</p>",
    "[a](https://x.test/b_(c)).": 'href="https://x.test/b_(c)"',
    "(https://x.test/a).": ">https://x.test/a</a>).",
    "https://x.test/a_(b).": ">https://x.test/a_(b)</a>.",
    '[a](https://x.test "b")': ">a</a></p>",
    "a**2 + b**2 = c**2, \\$5": "<p>a**2 + b**2 = c**2, $5</p>",
    "```\na\n    ```\nb\n```\nc": "<code>a\n    ```\nb</code></pre></figure><p>c</p>",
    "```md\n```sh\na\n```\n```\nb": "<code>```sh\na\n```</code></pre></figure><p>b</p>",
    "a: ```py\n# b\n```\nc": "<code># b</code></pre></figure><p>c</p>",
    "a\n\n    *b*\n\nc": "<code>*b*</code></pre></figure><p>c</p>",
    "\\[\na *b*\n- c\n\\]\n\\(_d_\\)": "<p>\\[\na *b*\n- c\n\\]</p><p>\\(_d_\\)</p>",
    "a\n===\n## b ##": "<h3>a</h3><h4>b</h4>",
}
TWO_FRAMES = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"
DRAW = """async (pieces) => {
  const { drawMarkdown } = await import("./ui/static/markdown.js");
  const parent = document.createElement("div");
  for (const text of pieces) drawMarkdown(parent, text);
  return parent.innerHTML.replaceAll(' class=""', "");
}"""


def test_markdown_is_the_same_streamed_or_whole_and_nothing_makes_it_hang(tab):
    for text, html in MARKDOWN.items():
        whole = tab.page.evaluate(DRAW, [text])
        assert html in whole
        assert tab.page.evaluate(DRAW, [text[: end + 1] for end in range(len(text))]) == whole
    marks = [*"*`[| ~:", "*a ", "**a ", "[a](http://", "> ", "- ", "1. ", "_a ", "\\("]
    for unit in marks:
        assert tab.page.evaluate(DRAW, [unit * 30_000 + "x"])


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


def test_settings_and_images_reach_the_model_that_is_picked(tab, seeing):
    frames = frames_sent(tab)
    tab.button("Settings").click()
    tab.page.get_by_label("System prompt").fill("Be brief.")
    tab.page.get_by_label("Max tokens").fill("3")
    tab.button("Done").click()
    expect(tab.button("Add image")).to_be_hidden()
    tab.page.get_by_label("Model", exact=True).select_option(str(seeing))
    with tab.page.expect_file_chooser() as choosing:
        tab.button("Add image").click()
    files = {"a.png": saved(picture(0, 4000, 100)), "b.png": b"not a picture"}
    choosing.value.set_files(
        [{"name": name, "mimeType": "image/png", "buffer": data} for name, data in files.items()]
    )
    expect(tab.page.get_by_text("b.png is not an image")).to_be_visible()
    tab.ask("What is it?")
    expect(tab.articles.last).to_contain_text("Cut at the limit on tokens · 3 tokens")
    assert tab.articles.first.get_by_role("img").evaluate("image => image.naturalWidth") == 1536
    [sent] = frames
    assert (sent["model"], sent["messages"][0]["content"]) == (str(seeing), "Be brief.")
    assert [part["type"] for part in sent["messages"][1]["content"]] == ["image_url", "text"]

    tab.page.get_by_label("Model", exact=True).select_option("parrot")
    tab.ask("say a")
    expect(tab.articles.last).to_contain_text("this model does not see the images")


def test_the_admin_key_shows_live_requests_and_cancels_them(tab):
    tab.begin()
    for key, shown in ("wrong", "That is not the admin key"), ("admin", "running ·"):
        tab.page.get_by_label("Admin key").fill(key)
        tab.button("Show").click()
        expect(tab.page.get_by_text(shown)).to_be_visible()
    assert all("401" in error for error in tab.errors)
    tab.errors.clear()
    tab.button("Cancel request").click()
    expect(tab.articles.last).to_contain_text("Stopped")
    expect(tab.page.get_by_text("None right now")).to_be_visible()


def test_on_a_phone_nothing_overflows_and_the_panel_folds(tab):
    tab.page.set_viewport_size({"width": 340, "height": 640})
    tab.ask(f"say {'a' * 200}\n```\n{'b' * 200}\n```")
    for selector in "html", "#scroller":
        assert tab.page.locator(selector).evaluate("e => e.scrollWidth <= e.clientWidth")
    expect(tab.page.locator("#held")).to_be_hidden()
    tab.button("Status").click()
    expect(tab.page.locator("#held")).to_be_in_viewport()
    expect(tab.button("Send")).to_be_in_viewport()
    expect(tab.button("Regenerate")).to_be_in_viewport()  # the end stays in view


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
    until(lambda: tab.answer.text_content() != drawn)
    tab.page.evaluate(TWO_FRAMES)
    expect(tab.articles.first).to_be_in_viewport()


def test_what_was_stored_opens_and_what_cannot_be_read_is_set_aside(tab):
    reply = {"text": "**b**", "reasoning": "", "end": "stop"}
    turns = [{"text": "a", "images": [], "reply": reply}]
    first_version = {"version": 1, "model": None, "settings": {}, "turns": turns}
    for stored, articles in (json.dumps(first_version), 2), ('{"version": 1, "turns": [', 0):
        tab.page.evaluate("text => localStorage.setItem('tercet.chat', text)", stored)
        tab.page.reload()
        expect(tab.articles).to_have_count(articles)
    assert tab.page.evaluate("localStorage.getItem('tercet.chat.unread')") == stored


def test_two_tabs_lose_none_of_each_others_turns(tab, open_tab, site):
    other = open_tab(site.port)
    tab.begin()
    expect(other.answer).not_to_be_empty()
    other.ask("say from the other")
    expect(tab.answer).to_have_text("from the other")
    tab.button("Stop").click()
    expect(other.articles.nth(1)).to_contain_text("Stopped")
    tab.button("New chat").click()
    expect(other.articles).to_have_count(0)
    other.ask("say later")
    expect(tab.answer).to_have_text("later")
    tab.button("Undo").click()
    expect(other.articles).to_have_count(6)


def test_a_poll_that_fails_does_not_end_a_reply_and_a_try_that_fails_keeps_the_last(tab):
    tab.begin()
    with tab.page.expect_response(lambda response: response.status == 502):
        tab.page.route("**/ui/status", lambda route: route.fulfill(status=502), times=1)
    tab.page.wait_for_event("response")
    tab.button("Stop").click()
    expect(tab.box).to_be_focused()
    assert all("502" in error for error in tab.errors)
    tab.errors.clear()

    tab.ask("say kept")
    tab.button("Settings").click()
    tab.page.get_by_label("System prompt").fill("x" * 40_000)
    tab.button("Done").click()
    tab.button("Regenerate").click()
    expect(tab.articles.last).to_contain_text("The prompt is too long")
    expect(tab.answer).to_have_text("kept")
    tab.button("Forget the oldest turns").click()
    expect(tab.articles.nth(1)).to_contain_text("no longer sent")
    tab.button("Edit").click()
    expect(tab.box).to_have_value("say kept")
    expect(tab.articles.nth(1)).not_to_contain_text("no longer sent")


def test_a_restart_in_mid_conversation_with_a_key_and_a_small_context(start, open_tab):
    key = "s3cret (é)"
    with start("--port", "0") as server:
        tab = open_tab(server.port)
        tab.ask(f"say {'x' * 40}")
        tab.begin()
        assert tab.errors == []
    expect(tab.page.get_by_text("Reconnecting")).to_be_visible()
    expect(tab.articles.last).to_contain_text("The connection was lost")
    tab.box.fill(f"say {'y' * 40}")
    tab.button("Send").click()  # it waits for the server

    with start("--port", server.port, "--api-key", key, "--max-context", "120"):
        for typed, then in ("wrong", "did not accept"), (key, "Reconnected"):
            tab.page.get_by_label("API key").fill(typed)
            tab.button("Connect").click()
            expect(tab.page.get_by_text(then)).to_be_visible()
        expect(tab.articles.last).to_contain_text("The prompt is too long")
        while tab.button("Start over").count():  # or a reply fills the context
            tab.button("Forget the oldest turns").click()
            expect(tab.button("Send")).to_be_visible()
        expect(tab.answer).to_have_text("y" * 40)
        expect(tab.articles).to_have_count(6)

        # The browser itself logs each request that found no server, or had no key.
        assert all("ERR_CONNECTION" in error or "401" in error for error in tab.errors)
        tab.errors.clear()
        fresh = open_tab(server.port)
        expect(fresh.page.get_by_label("API key")).to_be_focused()
        for each in tab, fresh:
            each.page.close()
