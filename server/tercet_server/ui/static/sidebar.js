// The list of conversations, with its search, rename, delete, Undo, import and export.

import { byId, element, iconButton, setText } from "./dom.js";
import { exportFile, importFile } from "./transfer.js";

const WIDE = matchMedia("(width > 60rem)"); // as in style.css

/** `on` has `change()` and `open(conversation)`. */
export class Sidebar {
  #library;
  #on;
  #rows = new Map(); // kept between draws, so that a row does not lose its focus or a click

  constructor(library, on) {
    this.#library = library;
    this.#on = on;
    WIDE.onchange = () => this.#setOpen(WIDE.matches);
    this.#setOpen(WIDE.matches);
    byId("toggle-sidebar").onclick = () => this.#setOpen(byId("sidebar").hidden);
    byId("backdrop").onclick = () => this.fold();
    addEventListener("keydown", (event) => this.#keepFocus(event));
    byId("search").oninput = on.change;
    byId("export").onclick = () => setText(byId("transfer-note"), exportFile(library.all));
    byId("import").onclick = () => byId("import-files").click();
    byId("import-files").onchange = async ({ target }) => {
      const [files, notes] = [[...target.files], []];
      target.value = "";
      await library.opened;
      for (const file of files) notes.push(await importFile(library, file));
      setText(byId("transfer-note"), notes.join(" "));
    };
    byId("undo").onclick = () => on.open(library.undo());
    byId("dismiss-undo").onclick = () => {
      library.forgetDeleted();
      on.change();
    };
  }

  /** On a narrow screen it covers the chat, so it closes once it has been used. */
  fold() {
    if (!WIDE.matches) this.#setOpen(false);
    setText(byId("transfer-note"), "");
  }

  draw(current, isBusy) {
    const { all } = this.#library;
    const words = byId("search").value.split(/\s+/).filter(Boolean);
    const listed = words.length ? all.filter((conversation) => conversation.matches(words)) : all;
    const rows = new Map(listed.map((each) => [each, this.#rows.get(each) ?? this.#row(each)]));
    for (const [conversation, row] of this.#rows) if (!rows.has(conversation)) row.remove();
    this.#rows = rows;
    let next = byId("conversations").firstChild;
    for (const [conversation, row] of rows) {
      if (row === next) next = row.nextSibling;
      else byId("conversations").insertBefore(row, next);
      const link = row.firstChild;
      setText(link, (link.title = conversation.title));
      link.ariaCurrent = conversation === current ? "page" : null;
      row.classList.toggle("busy", isBusy(conversation));
    }
    setText(byId("no-conversations"), listed.length ? "" : all.length ? "Nothing matches." : "Your conversations are kept here, in this browser.");
    byId("export").disabled = !all.length;
    const deleted = this.#library.lastDeleted;
    byId("deleted").hidden = !deleted;
    setText(byId("deleted-title"), deleted ? `Deleted “${deleted.title}”` : "");
  }

  #setOpen(isOpen) {
    byId("sidebar").hidden = byId("backdrop").hidden = !isOpen;
    byId("toggle-sidebar").ariaExpanded = isOpen;
    const covers = isOpen && !WIDE.matches;
    for (const behind of [document.querySelector("main"), byId("panel")]) behind.inert = covers;
    if (covers) byId("sidebar").focus();
  }

  /** While it covers the chat, Tab goes round in it, and Escape closes it. */
  #keepFocus(event) {
    if (WIDE.matches || byId("sidebar").hidden || event.defaultPrevented || event.target.closest("dialog")) return;
    const stops = [...byId("sidebar").querySelectorAll("a, input, button:enabled")].filter((each) => each.offsetParent);
    const [first, last] = event.shiftKey ? [stops.at(-1), stops[0]] : [stops[0], stops.at(-1)];
    if (event.key === "Tab" && (event.target === last || !stops.includes(event.target))) {
      event.preventDefault();
      first.focus();
    } else if (event.key === "Escape") {
      this.fold();
      byId("toggle-sidebar").focus();
    }
  }

  #row(conversation) {
    const link = element("a", { href: `#${encodeURIComponent(conversation.id)}` });
    link.onclick = (event) => {
      if (event.ctrlKey || event.metaKey || event.shiftKey) return; // it opens in another tab
      event.preventDefault();
      this.#on.open(conversation);
    };
    const remove = () => {
      this.#library.delete(conversation);
      this.#on.change();
      byId("undo").focus();
    };
    return element("li", {}, link, iconButton("pencil", "Rename", () => this.#rename(conversation, link)), iconButton("bin", "Delete", remove));
  }

  #rename(conversation, link) {
    const field = element("input", { defaultValue: conversation.title, ariaLabel: "Title", maxLength: 200 });
    const finish = (title) => {
      field.onblur = null;
      field.remove();
      if (title && title !== field.defaultValue) this.#library.save(...conversation.change({ title }));
    };
    field.onblur = () => finish(field.value.trim());
    field.onkeydown = (event) => {
      if (event.isComposing || !["Enter", "Escape"].includes(event.key)) return;
      event.preventDefault();
      finish(event.key === "Enter" && field.value.trim());
      link.focus();
    };
    link.after(field);
    field.focus();
    field.select();
  }
}
