// Where a message is written: its text, its images, and the button that sends or stops.

import { button, byId, element, setText } from "./dom.js";
import { tabValue } from "./storage.js";

const LONGEST_SIDE = 1536; // a photograph would fill the browser's storage, and the request
const IME_KEY = 229; // Safari ends a composition before it reports the Enter that did so

/** `on` has `send(text, images)`, `stop()` and `warn(text)`. */
export class Composer {
  #on;
  #text = byId("text");
  #draft = tabValue("tercet.draft");
  #images = [];
  #busy = false;
  #sees = false;

  constructor(on) {
    this.#on = on;
    this.fill(this.#draft.get(), []);
    byId("composer").onsubmit = (event) => {
      event.preventDefault();
      if (this.#busy) on.stop();
      else this.#send();
      // Left on the button, the next space would press it. On a phone this would raise the keyboard.
      if (!matchMedia("(pointer: coarse)").matches) this.focus();
    };
    // The second half of a double click would land on the button that has taken its place.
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
    // A word processor copies a picture of its text beside the text.
    this.#text.onpaste = ({ clipboardData: data }) => void (data.getData("text") || this.#attach([...data.files]));
    const forFiles = (action) => (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      action([...event.dataTransfer.files]);
    };
    document.ondragover = forFiles(() => {});
    document.ondrop = forFiles((files) => this.#attach(files));
  }

  draw(busy, sees) {
    this.#busy = busy;
    this.#sees = sees;
    setText(byId("submit"), busy ? "Stop" : "Send");
    byId("submit").classList.toggle("stop", busy);
    byId("attach").hidden = !sees;
  }

  /** Puts these before whatever is there. */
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
    if (files.length && !this.#sees) return this.#on.warn("This model takes no images.");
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

/** As a data URL: upright, on white, and no larger than a model can use. */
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
