// The microphone button: it records, and has the server's speech model write the words down.

import { byId } from "./dom.js";

/** `on` has `upload(form)`, which resolves to `{ body }`, and `text(text)` and `warn(text)`. */
export class Dictation {
  #on;
  #button = byId("dictate");
  #model = undefined;
  #recorder = null;

  constructor(on) {
    this.#on = on;
    this.#button.onclick = () => (this.#recorder ? this.#recorder.stop() : this.#dictate());
  }

  draw(status) {
    const hears = (model) => model.capabilities?.includes("transcription") && model.state !== "failed";
    this.#model = status?.models.find(hears)?.names[0] ?? (this.#recorder ? this.#model : undefined);
    this.#button.hidden = !this.#model;
  }

  async #dictate() {
    try {
      const form = new FormData();
      form.set("model", this.#model);
      form.set("file", await this.#record(), "dictation");
      const { body } = await this.#on.upload(form);
      if (body?.text) this.#on.text(body.text);
      else this.#on.warn(body?.error?.message ?? (body ? "No speech was heard." : "The recording did not reach the server."));
    } catch (error) {
      this.#on.warn(navigator.mediaDevices ? `The microphone cannot be used: ${error.message}` : "Browsers allow a microphone only over HTTPS, or on localhost.");
    } finally {
      this.#show(null, false);
    }
  }

  /** Resolves to the recording, once the button is pressed again. */
  async #record() {
    this.#show(null, true);
    const stream = await navigator.mediaDevices.getUserMedia({ audio: true });
    try {
      const recorder = new MediaRecorder(stream);
      const recorded = new Promise((resolve) => (recorder.ondataavailable = ({ data }) => resolve(data)));
      recorder.start();
      this.#show(recorder, false);
      return await recorded;
    } finally {
      for (const track of stream.getTracks()) track.stop();
      this.#show(null, true);
    }
  }

  #show(recorder, isWaiting) {
    this.#recorder = recorder;
    this.#button.disabled = isWaiting;
    this.#button.ariaPressed = String(Boolean(recorder));
  }
}
