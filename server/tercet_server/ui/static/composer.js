// The message box: its text, its attached images, and the Send/Stop button.

import { button, byId, element, setText } from "./dom.js";
import { tabValue } from "./storage.js";

const LONGEST_SIDE = 1536; // pixels; a full-size photo would fill localStorage and the request size limit
const IME_KEY = 229; // Safari clears isComposing before it reports the Enter that confirmed the IME input

/** `on` has `send(text, images)`, `stop()` and `warn(text)`. */
export class Composer {
  #on;
  #text = byId("text");
  #draft = tabValue("tercet.draft");
  #images = [];
  #busy = false;
  #acceptsImages = false;

  constructor(on) {
    this.#on = on;
    this.fill(this.#draft.get(), []);
    byId("composer").onsubmit = (event) => {
      event.preventDefault();
      if (this.#busy) on.stop();
      else this.#send();
      // Move focus off the button, or Space would press it again. Skip touch screens, where that opens the keyboard.
      if (!matchMedia("(pointer: coarse)").matches) this.focus();
    };
    // Ignore a double click's second click: by then Send has turned into Stop, or the reverse.
    byId("submit").onclick = (event) => void (event.detail === 2 && event.preventDefault());
    this.#text.oninput = () => this.#edited();
    this.#text.onkeydown = (event) => {
      if (event.isComposing || event.keyCode === IME_KEY) return;
      if (event.key === "Escape") on.stop();
      if (event.key !== "Enter" || event.shiftKey) return;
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
    byId("attach").hidden = !acceptsImages;
  }

  /** Prepends the text and images to the current draft. */
  fill(text, images) {
    this.#text.value = [text, this.#text.value].filter(Boolean).join("\n\n");
    this.#setImages([...images, ...this.#images]);
    this.#edited();
  }

  focus() {
    this.#text.focus();
  }

  #send() {
    const [text, images] = [this.#text.value.trim(), this.#images];
    if (!text && !images.length) return;
    this.#text.value = "";
    this.#setImages([]);
    this.#edited();
    this.#on.send(text, images);
  }

  #edited() {
    this.#draft.set(this.#text.value);
    this.#text.style.height = "auto";
    this.#text.style.height = `${this.#text.scrollHeight}px`;
  }

  async #attach(files) {
    if (files.length && !this.#acceptsImages) return this.#on.warn("This model takes no images.");
    for (const file of files) {
      try {
        const image = await shrink(file);
        this.#setImages([...this.#images, image]);
      } catch {
        this.#on.warn(`${file.name} is not an image that this browser can read.`);
      }
    }
  }

  #setImages(images) {
    this.#images = images;
    byId("attachments").replaceChildren(...images.map((src, index) => {
      const remove = () => {
        this.#setImages(images.filter((_, other) => other !== index));
        this.focus();
      };
      const label = { ariaLabel: `Remove image ${index + 1}` };
      return element("li", {}, element("img", { src, alt: `Image ${index + 1}` }), button("×", remove, label));
    }));
  }
}

/** Returns a JPEG data URL: EXIF-rotated, on a white background, and scaled down to LONGEST_SIDE. */
async function shrink(file) {
  const bitmap = await createImageBitmap(file);
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = element("canvas", { width, height });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.88);
}
