// The turns of a chat, and the one reply that is being written. It knows nothing of the DOM.
//
// A turn is { text, images, forgotten, reply }, and a reply is { text, reasoning, end, ... }.
// A reply is live until it has an `end`: a finish reason, or "error".

import * as storage from "./storage.js";

const SAVE_MS = 1000;

/** `on` has `change()`, `end(reply)` and `warn(text)`. */
export class Conversation {
  #server;
  #on;
  #live = null;
  #stopped = null; // its `done` may still bring the count of its tokens
  #ids = 0;
  #savedAt = 0;

  constructor(server, on) {
    this.#server = server;
    this.#on = on;
    this.#restore();
    storage.onSavedElsewhere(() => {
      if (this.#live) return;
      this.#restore();
      on.change();
    });
    addEventListener("pagehide", () => this.#live && this.save());
  }

  get busy() {
    return this.#live !== null;
  }

  /** Whether `forget` would shorten the prompt. */
  get canForget() {
    return this.#history().length > 1;
  }

  ask(text, images) {
    this.chat.turns.push({ text, images });
    this.regenerate();
  }

  regenerate() {
    const reply = (this.chat.turns.at(-1).reply = { text: "", reasoning: "" });
    this.#live = { id: ++this.#ids, reply, sentAt: null, firstAt: null };
    this.save();
  }

  /** Leaves the older half of the turns out of the prompt, and tries again. */
  forget() {
    const earlier = this.#history().slice(0, -1);
    for (const turn of earlier.slice(0, Math.ceil(earlier.length / 2))) turn.forgotten = true;
    this.regenerate();
  }

  takeBack() {
    const turn = this.chat.turns.pop();
    this.save();
    return turn;
  }

  /** Returns the turns that it had. */
  replace(turns) {
    this.stop();
    const before = this.chat.turns;
    this.chat.turns = turns;
    this.save();
    return before;
  }

  /** The page does not wait for the server, which may be in a long step. */
  stop() {
    if (!this.#live) return;
    this.#server.send({ type: "cancel", id: this.#live.id });
    this.#stopped = this.#live;
    this.#end({ end: "cancelled" });
  }

  /** Sends the reply's request, if it is still waiting for that. */
  dispatch(model, sees) {
    if (!this.#live || this.#live.sentAt || !this.#server.connected) return;
    const { system = "", ...sampling } = this.chat.settings;
    const turns = this.#history();
    const messages = turns.flatMap(({ text, images, reply }) => {
      const parts = sees ? images.map((url) => ({ type: "image_url", image_url: { url } })) : [];
      return [
        { role: "user", content: [...parts, { type: "text", text }] },
        { role: "assistant", content: reply.text },
      ];
    });
    messages.pop();
    if (system.trim()) messages.unshift({ role: "system", content: system });
    const numbers = Object.entries(sampling).filter(([, value]) => value !== "").map(([name, value]) => [name, +value]);
    this.#server.send({ ...Object.fromEntries(numbers), type: "chat", id: this.#live.id, model, messages });
    this.#live.sentAt = performance.now();
    Object.assign(this.#live.reply, { model, blind: !sees && turns.some((turn) => turn.images.length) });
  }

  receive(message) {
    if (message.type === "done" && message.id === this.#stopped?.id) {
      Object.assign(this.#stopped.reply, speedOf(this.#stopped, message.usage));
      this.save();
    }
    // An error with no id is about a message that the server could not even read.
    if (!this.#live || (message.id ?? this.#live.id) !== this.#live.id) return;
    if (message.type === "error") return this.#end({ end: "error", error: message.error });
    if (message.type === "done") {
      const ending = { end: message.finish_reason, reason: message.stop_reason };
      return this.#end({ ...ending, ...speedOf(this.#live, message.usage) });
    }
    this.#live.firstAt ??= performance.now();
    this.#live.reply.text += message.delta.content ?? "";
    this.#live.reply.reasoning += message.delta.reasoning ?? "";
    if (performance.now() > this.#savedAt + SAVE_MS) this.save();
    else this.#on.change();
  }

  lose(tooLarge) {
    if (!this.#live?.sentAt) return;
    const error = tooLarge
      ? { code: "request_too_large", message: "The conversation is larger than the server takes." }
      : { code: "connection_lost", message: "The connection was lost before the reply ended." };
    this.#end({ end: "error", error });
  }

  save() {
    this.#savedAt = performance.now();
    const warning = storage.save(this.chat);
    if (warning) this.#on.warn(warning);
    this.#on.change();
  }

  #end(ending) {
    const reply = Object.assign(this.#live.reply, ending);
    this.#live = null;
    this.save();
    this.#on.end(reply);
  }

  /** A turn that was refused is left out, or it would be refused in every later prompt too. */
  #history() {
    const last = this.chat.turns.at(-1);
    return this.chat.turns.filter((turn) => turn === last || !(turn.forgotten || (turn.reply.error && !turn.reply.text)));
  }

  #restore() {
    this.chat = storage.load();
    for (const { reply } of this.chat.turns) reply.end ??= "interrupted";
  }
}

function speedOf({ sentAt, firstAt }, { completion_tokens: tokens }) {
  if (!firstAt || !tokens) return {};
  // The first token's time is mostly the prompt's, unless it is the only one.
  const seconds = Math.max(performance.now() - (tokens > 1 ? firstAt : sentAt), 1) / 1000;
  return { tokens, rate: Math.max(tokens - 1, 1) / seconds, wait: (firstAt - sentAt) / 1000 };
}
