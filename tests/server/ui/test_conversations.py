"""What the page keeps: the list, versions, tabs, files, and what the first release stored."""

import json
import random
from pathlib import Path

import pytest
from playwright.sync_api import expect

# `tercet.chat`, exactly as the page of release 0.1.0 wrote it.
VERSION_1 = Path(__file__).with_name("chat-version-1.json").read_text()
# An export, and the two stores of IndexedDB, as the page at 4e133a1 wrote them.
VERSION_2 = Path(__file__).with_name("export-version-2.json").read_bytes()
STORED_2 = json.loads(Path(__file__).with_name("stored-version-2.json").read_text())


def test_a_new_chat_leaves_the_first_in_the_list_with_its_model_and_settings(tab):
    tab.configure({"System prompt": "First."})
    tab.ask("say one")
    tab.button("New chat").click()
    expect(tab.articles).to_have_count(0)
    tab.configure({"System prompt": "Second.", "Max tokens": "1"})
    tab.ask("say two")
    tab.model.select_option("seeing")
    tab.page.reload()
    expect(tab.titles).to_have_text(["say two", "say one"])
    expect(tab.model).to_have_value("seeing")

    tab.titles.last.click()
    tab.ask("say more")
    expect(tab.texts).to_have_text(["say one", "one", "say more", "more"])
    assert (tab.sent[-1]["model"], tab.sent[-1]["messages"][0]["content"]) == ("parrot", "First.")
    tab.page.go_back()
    expect(tab.texts.first).to_have_text("say two")


def test_a_reply_goes_on_while_another_conversation_is_shown(tab):
    tab.begin()
    tab.button("New chat").click()
    tab.ask("say meanwhile")
    tab.titles.last.click()
    drawn = tab.answer.text_content()
    tab.until(lambda: len(tab.answer.text_content()) > len(drawn))
    tab.on_row("go on", "Delete").click()
    tab.until(lambda: tab.held() == 0)


def test_conversations_are_searched_renamed_deleted_and_brought_back(tab):
    tab.ask("say apples")
    tab.ask("say Pears")
    tab.button("New chat").click()
    tab.ask("say plums")
    search = tab.sidebar.get_by_role("searchbox")
    for words, found in ("pears APP", ["say apples"]), ("pears plums", []):
        search.fill(words)
        expect(tab.titles).to_have_text(found)
    search.fill("")
    for title, key in ("Never", "Escape"), ("Fruit", "Enter"):
        tab.on_row("say apples", "Rename").click()
        tab.page.keyboard.type(title)
        tab.page.keyboard.press(key)
    expect(tab.titles).to_have_text(["say plums", "Fruit"])

    tab.on_row("say plums", "Delete").dblclick()
    expect(tab.titles).to_have_text(["Fruit"])
    expect(tab.articles).to_have_count(0)
    tab.on_row("Fruit", "Delete").click()
    tab.button("Undo").click()
    expect(tab.articles).to_have_count(4)
    tab.page.reload()
    expect(tab.titles).to_have_text(["Fruit"])
    expect(tab.texts).to_have_text(["say apples", "apples", "say Pears", "Pears"])


def test_a_double_click_on_edit_opens_an_editor_and_deletes_nothing(tab):
    tab.ask("say a")
    tab.ask("say b")
    tab.box.fill("a draft")
    tab.button("Edit").dblclick()
    expect(tab.box).to_have_value("say b")
    expect(tab.texts).to_have_text(["say a", "a", "say b", "b"])
    tab.button("Cancel").click()
    expect(tab.box).to_have_value("a draft")


def test_edits_and_regenerations_are_versions_that_survive_a_reload(tab):
    tab.ask("say abc")
    tab.ask("say later")
    tab.articles.first.get_by_role("button", name="Edit").click()
    tab.send("say xyz")
    expect(tab.texts).to_have_text(["say xyz", "xyz"])
    tab.configure({"Max tokens": "1"})
    tab.button("Regenerate").click()
    expect(tab.articles.last).to_contain_text("Cut at the limit")
    expect(tab.texts).to_have_text(["say xyz", "x"])

    tab.button("Previous version").click()
    tab.page.reload()
    expect(tab.texts).to_have_text(["say xyz", "xyz"])
    expect(tab.articles.last).to_contain_text("1 / 2")
    tab.articles.first.get_by_role("button", name="Previous version").click()
    expect(tab.texts).to_have_text(["say abc", "abc", "say later", "later"])
    tab.ask("say z")
    assert [each["content"] for each in tab.sent[-1]["messages"][1::2]] == ["abc", "later"]


def test_two_tabs_lose_none_of_each_others_turns(tab, open_tab, site):
    other = open_tab(site.port)
    tab.begin()
    other.ask("say apart")
    for each in tab, other:
        expect(each.titles).to_have_text(["say apart", "go on and on"])
    other.page.reload()
    expect(other.texts).to_have_text(["say apart", "apart"])

    other.titles.last.click()
    other.ask("say together")
    expect(tab.answer).to_have_text("together")
    tab.button("Stop").click()
    expect(other.articles.nth(1)).to_contain_text("Stopped")
    tab.page.reload()
    expect(tab.articles).to_have_count(4)
    expect(tab.articles.nth(1)).to_contain_text("Stopped")

    other.on_row("go on", "Delete").click()
    expect(tab.articles).to_have_count(0)
    tab.button("Undo").click()
    expect(other.titles).to_have_count(2)


def test_an_export_opens_whole_in_another_browser_however_it_was_saved(tab, open_tab, site):
    tab.configure({"System prompt": "Be brief.", "Max tokens": "9"})
    tab.choose_files("Attach files", {"notes.txt": b"a note"})
    tab.ask("é")
    tab.ask("say ü")
    tab.button("Regenerate").click()
    expect(tab.button("Send")).to_be_visible()
    exported = tab.export()
    untidy = exported.decode().replace("\n", "\r\n")

    other = open_tab(site.port, "another")
    other.choose_files("Import", {"a.json": untidy.encode("utf-8-sig")})
    other.shows("Imported 1 conversation from a.json.")
    other.choose_files("Import", {"b.json": untidy.encode("utf-16")})
    other.shows("1 conversation had nothing new.")
    other.page.reload()
    other.titles.click()
    expect(other.articles.last).to_contain_text("2 / 2")
    assert json.loads(other.export()) == json.loads(exported)

    other.choose_files("Import", {"c.json": exported.replace("say ü".encode(), b"changed")})
    other.shows("Imported 1 conversation from c.json.")
    expect(other.articles.nth(2)).to_contain_text("/ 2")
    expect(other.texts.nth(2)).to_have_text("say ü")


def test_a_bad_file_is_refused_with_its_cause_and_changes_nothing(tab):
    tab.ask("say kept")
    good = tab.export()
    for content, cause in [
        (b"", "is empty"),
        (good[:-9], "is not valid JSON"),
        (b"[1]", "holds no conversations"),
        (good.replace(b'"version": 3', b'"version": 4'), "has version 4, which needs a newer"),
        (b'{"version": 1, "turns": [null, null]}', "is damaged: message 1 of conversation 1"),
        (
            good.replace(b'"kept"', b"7"),
            'is damaged: message 2 of conversation 1 has no valid "text"',
        ),
    ]:
        tab.choose_files("Import", {"a.json": content})
        tab.shows(f"a.json {cause}")
    assert tab.export() == good


def test_what_the_first_release_stored_opens_whole(tab):
    old = json.loads(VERSION_1)
    turns = old["turns"]
    tab.page.evaluate("text => localStorage.setItem('tercet.chat', text)", VERSION_1)
    for _ in range(2):
        tab.page.reload()
        expect(tab.articles).to_have_count(2 * len(turns))
        expect(tab.titles).to_have_text([turns[0]["text"]])
    assert tab.page.evaluate("localStorage.getItem('tercet.chat')") is None
    expect(tab.articles.nth(1).locator("strong")).to_have_text("first")
    expect(tab.articles.get_by_role("img")).to_have_js_property("naturalWidth", 8)
    expect(tab.articles.last).to_contain_text("Not finished")

    [new] = json.loads(tab.export())["conversations"]
    assert (new["model"], new["settings"]) == (old["model"], old["settings"])
    for turn, asked, reply in zip(turns, new["messages"][::2], new["messages"][1::2], strict=True):
        assert (asked["text"], asked["images"]) == (turn["text"], turn["images"])
        assert turn["reply"].items() <= reply.items()

    # The first turn had been forgotten, and the fourth refused.
    tab.ask("say next")
    sent = [each["content"][0]["text"] for each in tab.sent[0]["messages"][1::2]]
    assert sent == [*(turns[at]["text"] for at in (1, 2, 4, 5)), "say next"]


def test_a_stored_chat_that_cannot_be_read_is_reported_and_left_as_it_is(tab):
    tab.page.evaluate("text => localStorage.setItem('tercet.chat', text)", VERSION_1[:-9])
    tab.page.reload()
    tab.shows("The chat that was saved earlier is not valid JSON")
    tab.ask("say a")
    assert tab.page.evaluate("localStorage.getItem('tercet.chat')") == VERSION_1[:-9]


def test_with_full_storage_the_page_says_so_and_saves_when_there_is_room(open_tab, site):
    tab = open_tab(site.port)
    devtools = tab.page.context.new_cdp_session(tab.page)
    origin = {"origin": tab.url.rstrip("/")}
    devtools.send("Storage.overrideQuotaForOrigin", {**origin, "quotaSize": 1})
    tab.page.evaluate("text => localStorage.setItem('tercet.chat', text)", VERSION_1)
    tab.page.reload()
    tab.shows("The browser's storage is full")
    assert tab.page.evaluate("localStorage.getItem('tercet.chat')") == VERSION_1
    tab.choose_files("Import", {"a.json": VERSION_2})
    tab.shows("2 conversations from a.json could not be saved")
    tab.button("New chat").click()
    tab.ask("say a")

    devtools.send("Storage.overrideQuotaForOrigin", origin)
    tab.ask("say b")
    expect(tab.page.get_by_text("storage is full")).to_have_count(0)
    tab.page.reload()
    expect(tab.texts).to_have_text(["say a", "a", "say b", "b"])
    expect(tab.titles).to_have_count(4)


STORE_VERSION_2 = """async (stored) => {
  const done = (request) => new Promise((resolve) => (request.onsuccess = resolve));
  await done(indexedDB.deleteDatabase("tercet"));
  const opening = indexedDB.open("tercet", 2);
  opening.onupgradeneeded = () => {
    for (const [name, keyPath] of [["conversations", "id"], ["messages", ["conversation", "id"]]]) {
      const store = opening.result.createObjectStore(name, { keyPath });
      for (const record of stored[name]) store.put(record);
    }
  };
  await done(opening);
  opening.result.close();
}"""


@pytest.mark.parametrize("source", ["storage", "full storage", "export"])
def test_what_the_second_release_stored_or_exported_opens_whole(tab, source):
    if source == "export":
        tab.choose_files("Import", {"a.json": VERSION_2})
        tab.shows("Imported 2 conversations")
    else:
        tab.page.evaluate(STORE_VERSION_2, STORED_2)
    if source == "full storage":
        devtools = tab.page.context.new_cdp_session(tab.page)
        quota = {"origin": tab.url.rstrip("/"), "quotaSize": 1}
        devtools.send("Storage.overrideQuotaForOrigin", quota)
    tab.page.reload()
    expect(tab.titles).to_have_count(2)
    found, expected = (json.loads(each)["conversations"] for each in (tab.export(), VERSION_2))
    assert [{name: new[name] for name in expected[0]} for new in found] == expected


def test_an_import_that_does_not_fit_keeps_nothing_else_from_being_saved(tab):
    quota = {"origin": tab.url.rstrip("/"), "quotaSize": 1_500_000}
    tab.page.context.new_cdp_session(tab.page).send("Storage.overrideQuotaForOrigin", quota)
    saved = json.loads(VERSION_2.decode().replace("a note", random.randbytes(2_000_000).hex()))
    large = json.dumps(saved | {"conversations": saved["conversations"][:1]}).encode()
    for name in "a.json", "b.json":
        tab.choose_files("Import", {name: large})
        tab.shows(f"1 conversation from {name} could not be saved")
    tab.ask("say a")
    tab.page.on("dialog", lambda dialog: dialog.accept())
    tab.page.reload()
    expect(tab.titles).to_have_text(["say a"])


def test_an_edit_and_the_branch_that_was_shown_are_remembered(tab):
    for text in "say a", "say b":
        tab.ask(text)
    tab.box.fill("a draft")
    tab.button("Edit").click()
    tab.box.fill("say c")
    tab.page.reload()
    tab.shows("Editing.")
    tab.button("Send").click()
    expect(tab.texts).to_have_text(["say a", "a", "say c", "c"])
    expect(tab.box).to_have_value("a draft")

    tab.button("Previous version").click()
    tab.articles.first.get_by_role("button", name="Edit").click()
    tab.send("say d")
    expect(tab.texts).to_have_text(["say d", "d"])
    tab.page.reload()
    tab.button("Previous version").click()
    expect(tab.texts).to_have_text(["say a", "a", "say b", "b"])


def test_undo_outlasts_an_older_import_and_a_newer_import_wins(tab, open_tab, site):
    tab.ask("say a")
    older, other = tab.export(), open_tab(site.port, "another")
    other.choose_files("Import", {"a.json": older})
    other.rename("say a", "Newer")
    tab.ask("say b")
    tab.on_row("say a", "Delete").click()
    tab.choose_files("Import", {"a.json": older})
    tab.shows("Imported 1")
    tab.button("Undo").click()
    for name, file in ("b.json", other.export()), ("c.json", older):
        tab.choose_files("Import", {name: file})
        tab.shows(name)
    tab.page.reload()
    expect(tab.titles).to_have_text(["Newer"])
    expect(tab.texts).to_have_text(["say a", "a", "say b", "b"])


def test_in_two_tabs_a_change_touches_only_its_field_and_a_reply_shows_as_running(
    tab, open_tab, site
):
    tab.ask("say a")
    other = open_tab(site.port)
    other.button("Settings").click()
    tab.configure({"System prompt": "Be brief."})
    tab.button("Edit").click()
    tab.send("go on")
    other.page.get_by_label("Top k").fill("5")
    other.button("Done").click()
    other.rename("say a", "Renamed")
    expect(other.texts.first).to_have_text("say a")
    third = open_tab(site.port)
    expect(third.texts.first).to_have_text("go on")
    expect(third.articles.last).to_have_attribute("aria-busy", "true")
    [saved] = json.loads(third.export())["conversations"]
    assert (saved["settings"]["system"], saved["settings"]["top_k"]) == ("Be brief.", "5")
    tab.page.close()
    expect(third.articles.last).to_contain_text("Not finished")


@pytest.mark.parametrize("seed", range(3))
def test_no_order_of_changes_in_two_tabs_loses_anything(tab, seed):
    script = Path(__file__).with_name("two_tabs.js").read_text()
    for number in range(4):
        assert tab.page.evaluate(script, 100 * seed + number) == []
