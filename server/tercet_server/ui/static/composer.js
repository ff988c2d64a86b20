// The message box: its text and attachments, the Send/Stop button, and the editing of an earlier message.

import { byId, element, iconButton, setText } from "./dom.js";
import { isImage, readImage, readTextAttachment } from "./files.js";
import { attempt, tabValue } from "./storage.js";

const IME_KEY = 229; // Safari clears isComposing before it reports the Enter that confirmed the IME input
const EMPTY = { text: "", images: [], files: [] };

const isTouchScreen = () => matchMedia("(pointer: coarse)").matches;

/** `on` has `send(content, edited)`, `stop()`, `post(path, content)`, `change()` and `warn(text)`. A content is `{ text, images, files }`. */
export class Composer {
  /** The earlier message that the box holds, if any. */
  edited = null;
  #on;
  #text = byId("text");
  #images = [];
  #files = [];
  #setAside = EMPTY; // what the box held before the edit
  #savedText = tabValue("tercet.draft");
  #savedAttachments = tabValue("tercet.draft.attachments");
  #savedEdit = tabValue("tercet.draft.edit");
  #reading = null; // while attachments are being read
  #busy = false;
  #acceptsImages = false;

  constructor(on) {
    this.#on = on;
    this.#fill({ ...attempt(() => JSON.parse(this.#savedAttachments.get())), text: this.#text.value || this.#savedText.get() });
    byId("composer").onsubmit = (event) => {
      event.preventDefault();
      if (this.#busy) on.stop();
      else this.#send();
      this.takeFocus(); // off the button, or Space would press it again
    };
    byId("cancel-edit").onclick = () => this.#cancelEdit();
    this.#text.oninput = () => this.#textChanged();
    this.#text.onkeydown = (event) => {
      if (event.isComposing || event.keyCode === IME_KEY) return;
      if (event.key === "Escape") return this.#busy ? on.stop() : this.#cancelEdit();
      // A phone's keyboard has no Shift+Enter, so there Enter starts a new line.
      if (event.key !== "Enter" || event.shiftKey || (isTouchScreen() && !event.ctrlKey && !event.metaKey)) return;
      event.preventDefault();
      if (!this.#busy) this.#send();
      else if (this.#text.value.trim()) on.warn("Wait for the reply to end, or stop it with Escape.");
    };
    byId("attach").onclick = () => byId("files").click();
    byId("files").onchange = ({ target }) => {
      this.#attach([...target.files]);
      target.value = "";
    };
    // Prefer pasted text: word processors also put an image of the text on the clipboard.
    this.#text.onpaste = ({ clipboardData: data }) => void (data.getData("text") || this.#attach([...data.files]));
    const forFiles = (action) => (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      action([...event.dataTransfer.files]);
    };
    document.ondragover = forFiles(() => {});
    document.ondrop = forFiles((files) => this.#attach(files));
  }

  draw(busy, acceptsImages) {
    this.#busy = busy;
    this.#acceptsImages = acceptsImages;
    setText(byId("submit"), busy ? "Stop" : "Send");
    byId("submit").classList.toggle("stop", busy);
    byId("attach").title = acceptsImages ? "Attach text files or images" : "Attach text files";
    byId("editing").hidden = !this.edited;
  }

  edit(message) {
    if (message !== this.edited) {
      [this.#setAside, this.edited] = [this.#draft(), message];
      this.#fill(message);
    }
    this.#text.focus();
  }

  /** Goes on with an edit that a reload has interrupted. Without its message, the box keeps all that was typed. */
  resumeEdit(conversation) {
    const { id, content, setAside } = attempt(() => JSON.parse(this.#savedEdit.get())) ?? {};
    if (conversation.message(id)) {
      [this.edited, this.#setAside] = [conversation.message(id), setAside];
      this.#fill(content);
    }
    const keep = () => {
      const box = { text: this.#text.value, images: this.#images, files: this.#files };
      this.#savedEdit.set(this.edited ? JSON.stringify({ id: this.edited.id, content: box, setAside: this.#setAside }) : "");
    };
    addEventListener("pagehide", keep);
    document.addEventListener("visibilitychange", keep);
  }

  /** Puts words at the cursor, apart from those beside them. */
  insert(words) {
    const { value, selectionEnd: at } = this.#text;
    const space = (neighbour) => (neighbour?.trim() ? " " : "");
    this.#text.setRangeText(space(value[at - 1]) + words + space(value[at]), at, at, "end");
    this.#textChanged();
    this.takeFocus();
  }

  /** Ends an edit, but keeps in the box whatever was typed. */
  leaveEdit() {
    if (this.edited) this.#endEdit(this.#draft());
  }

  /** Not on a touch screen, where that would open the keyboard. */
  takeFocus() {
    if (!isTouchScreen()) this.#text.focus();
  }

  #cancelEdit() {
    if (!this.edited) return;
    this.#endEdit(this.#setAside);
    this.takeFocus();
    this.#on.change();
  }

  #endEdit(content) {
    [this.edited, this.#setAside] = [null, EMPTY];
    this.#fill(content);
  }

  /** All that the user has written and not sent. */
  #draft() {
    const [aside, { value }, edited] = [this.#setAside, this.#text, this.edited];
    const added = (now, before) => now.filter((each) => !before?.some((old) => old === each || (old.name && old.name === each.name && old.text === each.text)));
    return {
      text: [value !== edited?.text && value, aside.text].filter(Boolean).join("\n\n"),
      images: [...added(this.#images, edited?.images), ...aside.images],
      files: [...added(this.#files, edited?.files), ...aside.files],
    };
  }

  #send() {
    if (this.#reading) return void this.#reading.then(() => this.#busy || this.#send());
    const [content, edited] = [{ text: this.#text.value.trim(), images: this.#images, files: this.#files }, this.edited];
    if (!content.text && !content.images.length && !content.files.length) return;
    this.#endEdit(this.#setAside);
    this.#on.send(content, edited);
  }

  #fill({ text, images, files }) {
    this.#text.value = text;
    this.#setAttachments(images ?? [], files ?? []);
    this.#textChanged();
  }

  #textChanged() {
    this.#savedText.set(this.#draft().text);
    this.#text.style.height = "auto";
    this.#text.style.height = `${this.#text.scrollHeight}px`;
  }

  async #attach(picked) {
    const reading = (this.#reading = Promise.resolve(this.#reading).then(() => this.#read(picked)));
    await reading;
    if (this.#reading === reading) this.#reading = null;
  }

  async #read(picked) {
    const problems = [];
    for (const file of picked) {
      try {
        if (isImage(file) && !this.#acceptsImages) throw new Error("is an image, and this model takes none");
        const [images, files] = isImage(file) ? [[await readImage(file)], []] : [[], [await readTextAttachment(file, this.#on.post)]];
        this.#setAttachments([...this.#images, ...images], [...this.#files, ...files]);
      } catch (error) {
        problems.push(`${file.name} ${error.message}.`);
      }
    }
    this.#on.warn(problems.join(" "));
  }

  #setAttachments(images, files) {
    [this.#images, this.#files] = [images, files];
    this.#savedAttachments.set(JSON.stringify({ ...this.#draft(), text: undefined }));
    const item = (preview, name, ...remaining) => element("li", {}, preview, iconButton("close", `Remove ${name}`, () => {
      this.#setAttachments(...remaining);
      this.takeFocus();
    }));
    byId("attachments").replaceChildren(
      ...images.map((src, at) => item(element("img", { src, alt: `Image ${at + 1}` }), `image ${at + 1}`, images.toSpliced(at, 1), files)),
      ...files.map(({ name }, at) => item(element("span", {}, name), name, images, files.toSpliced(at, 1))),
    );
  }
}
