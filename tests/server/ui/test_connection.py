"""The page when the server fails, stops, comes back, or wants a key."""

from playwright.sync_api import expect

from tests.server.ui.tab import PHONE

SHUTDOWN = "The server is shutting down. The page will reconnect when it is back."
OUTAGE = (
    *("ERR_CONNECTION", "ERR_EMPTY_RESPONSE", "ERR_SOCKET_NOT_CONNECTED", "WebSocket connection"),
    "ERR_CONTENT_LENGTH_MISMATCH",  # the server died in the middle of a response
    "status of 503",  # its Markdown process died before it did
)


def test_a_reply_goes_on_exactly_where_it_stopped_after_a_kill(start, open_tab):
    with start("--port", "0") as server:
        tab = open_tab(server.port)
        tab.configure({"Max tokens": "150", "Temperature": "1"})
        tab.begin()
    tab.shows("Reconnecting")
    expect(tab.page.locator("#state")).to_have_text("offline")
    assert set(tab.panel.locator("dd, .value").all_text_contents()) == {"\N{EN DASH}"}
    expect(tab.button("Stop")).to_be_visible()

    with start("--port", server.port):
        tab.assert_resumed_exactly(150)
        expect(tab.page.locator("#connection")).to_be_empty()
        tab.page.close()
    tab.allow_errors(*OUTAGE)


# Closes the first socket after its first tokens, and the second in place of its last message.
DROP_TWICE = """{
  const drops = [({ token_ids: ids }, seen) => ids && seen > 2, ({ type }) => type === "done"];
  window.WebSocket = class extends WebSocket {
    constructor(...given) {
      super(...given);
      let [drop, seen] = [drops.shift(), 0];
      this.addEventListener("message", (event) => {
        if (!drop?.(JSON.parse(event.data), seen++)) return;
        event.stopImmediatePropagation();
        this.close();
      });
    }
  };
}"""


def test_a_connection_that_drops_in_a_thought_or_at_the_very_end_changes_nothing(open_tab, site):
    tab = open_tab(site.port, script=DROP_TWICE)
    thought, answer = "é🙂" * 40, "the answer"
    tab.ask(f"say <think>{thought}</think>{answer}")
    expect(tab.articles.last.locator(".prose")).to_have_text([thought, answer])
    expect(tab.articles.last.locator(".problem")).to_be_empty()
    first, second, third = (len(request["resume_token_ids"]) for request in tab.sent)
    assert 0 == first < second < third


def test_a_request_that_always_breaks_the_connection_is_given_up(open_tab, site):
    tab = open_tab(site.port, script="WebSocket.prototype.send = function () { this.close(); }")
    tab.ask("say a")
    expect(tab.articles.last).to_contain_text("The connection was lost again and again.")
    expect(tab.button("Try again")).to_be_visible()


def test_a_shutdown_is_one_steady_notice_and_what_it_cut_off_goes_on(start, open_tab):
    with start("--port", "0", "--drain-timeout", "2") as server:
        busy, idle = tabs = open_tab(server.port), open_tab(server.port, "another")
        busy.begin()
        for tab in tabs:
            expect(tab.page.locator("#state")).to_have_text("ready")
        notices = [tab.history_of("#connection") for tab in tabs]
        states = [tab.history_of("#state") for tab in tabs]
        server.process.terminate()
        idle.shows(SHUTDOWN)
        idle.send("say queued")
        assert server.process.wait(30) == 0
    for tab, notice, state in zip(tabs, notices, states, strict=True):
        expect(tab.page.locator("#state")).to_have_text("offline")
        assert notice() == ["", SHUTDOWN]
        assert state() == ["ready", "shutting down", "offline"]

    key = "s3cret (é)"
    with start("--port", server.port, "--api-key", key):
        for tab in tabs:
            tab.page.get_by_label("API key").fill(key)
            tab.button("Connect").click()
        expect(idle.answer).to_have_text("queued")
        busy.until(lambda: len(busy.sent) == 2)
        assert busy.sent[1]["resume_token_ids"]
        drawn = busy.answer.text_content()
        busy.until(lambda: len(busy.answer.text_content()) > len(drawn))
        busy.button("Stop").click()
        expect(busy.articles).to_have_count(2)
        for tab in tabs:
            tab.page.close()
            tab.allow_errors(*OUTAGE, "401")


def test_a_poll_that_fails_does_not_end_a_reply(tab):
    tab.begin()
    with tab.page.expect_response(lambda response: response.status == 502):
        tab.page.route("**/ui/status", lambda route: route.fulfill(status=502), times=1)
    tab.page.wait_for_event("response", lambda response: response.url.endswith("/status"))
    tab.button("Stop").click()
    expect(tab.box).to_be_focused()
    assert len(tab.sent) == 1
    tab.allow_errors("502")


def test_the_admin_key_alone_opens_the_status_panel(start, open_tab):
    with start("--port", "0", "--api-key", "key", "--admin-key", "admin") as server:
        tab = open_tab(server.port, **PHONE)
        expect(tab.page.get_by_label("API key")).to_be_focused()
        for typed, then in ("wrong", "did not accept"), ("admin", "None right now"):
            tab.page.get_by_label("API key").fill(typed)
            tab.button("Connect").click()
            tab.shows(then)
        expect(tab.page.locator("#held")).to_have_text("0")

        tab.send("say a")
        tab.shows("Chatting needs an API key.")
        tab.button("Enter a key").click()
        tab.page.get_by_label("API key").fill("key")
        tab.button("Connect").click()
        expect(tab.answer).to_have_text("a")
        tab.page.close()
    tab.allow_errors("401")
