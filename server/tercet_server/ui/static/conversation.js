// The chat's state: its turns, and the one reply being generated. This module does not touch the DOM.
//
// A turn is { id, text, images, forgotten, reply }, and a reply is { text, reasoning, end, ... }.
// A reply is live until it has an `end`: a finish reason, or "error".

import * as storage from "./storage.js";

const SAVE_MS = 1000;

/** `on` has `change()`, `end(reply)` and `warn(text)`. */
export class Conversation {
  #server;
  #on;
  #live = null;
  #stopped = null; // the last cancelled reply, whose `done` message may still arrive with its token count
  #ids = 0;
  #savedAt = 0;

  constructor(server, on) {
    this.#server = server;
    this.#on = on;
    this.chat = storage.blank();
    this.#restore();
    storage.onSavedElsewhere(() => {
      this.#restore();
      on.change();
    });
    addEventListener("pagehide", () => this.#live && this.save());
  }

  get busy() {
    return this.#live !== null;
  }

  get streaming() {
    return Boolean(this.#live?.firstAt);
  }

  /** Whether `forget` would shorten the prompt. */
  get canForget() {
    return this.#history().length > 1;
  }

  ask(text, images) {
    this.chat.turns.push({ id: crypto.getRandomValues(new Uint32Array(2)).join("-"), text, images });
    this.regenerate();
  }

  regenerate() {
    this.stop();
    const turn = this.chat.turns.at(-1);
    const before = turn.reply;
    turn.reply = { text: "", reasoning: "" };
    this.#live = { id: ++this.#ids, turn, before, reply: turn.reply, sentAt: null, firstAt: null };
    this.save();
  }

  /** Drops the older half of the turns from the prompt, so that the last one fits the context, and retries. */
  forget() {
    const earlier = this.#history().slice(0, -1);
    for (const turn of earlier.slice(0, Math.ceil(earlier.length / 2))) turn.forgotten = this.chat.turns.at(-1).id ?? true;
    this.regenerate();
  }

  takeBack() {
    const last = this.chat.turns.pop();
    for (const turn of this.chat.turns) if (turn.forgotten === last.id) delete turn.forgotten;
    this.save();
    return last;
  }

  /** Returns the removed turns, for Undo. */
  clear() {
    this.stop();
    const turns = this.chat.turns.splice(0);
    this.save();
    return turns;
  }

  putBack(turns) {
    this.chat.turns.unshift(...turns);
    this.save();
  }

  /** Ends the reply at once, without waiting for the server, which may be in a long step. */
  stop() {
    if (!this.#live) return;
    this.#server.send({ type: "cancel", id: this.#live.id });
    this.#stopped = this.#live;
    this.#end({ end: "cancelled" });
  }

  /** Sends the live reply's request, unless it has been sent or the socket is not open. */
  dispatch(model, acceptsImages) {
    if (!this.#live || this.#live.sentAt || !this.#server.connected) return;
    const { system = "", ...sampling } = this.chat.settings;
    const turns = this.#history(this.#live.turn);
    const messages = [];
    for (const { text, images, reply } of turns) {
      const parts = acceptsImages ? images.map((url) => ({ type: "image_url", image_url: { url } })) : [];
      // If a reply was stopped while empty, merge the user messages around it, so that roles alternate.
      if (messages.at(-1)?.role !== "user") messages.push({ role: "user", content: [] });
      messages.at(-1).content.push(...parts, { type: "text", text });
      if (reply.text) messages.push({ role: "assistant", content: reply.text });
    }
    if (system.trim()) messages.unshift({ role: "system", content: system });
    const numbers = Object.entries(sampling).filter(([, value]) => value !== "").map(([name, value]) => [name, +value]);
    this.#server.send({ ...Object.fromEntries(numbers), type: "chat", id: this.#live.id, model, messages });
    this.#live.sentAt = performance.now();
    Object.assign(this.#live.reply, { model, blind: !acceptsImages && turns.some((turn) => turn.images.length) });
  }

  receive(message) {
    if (message.type === "done" && message.id === this.#stopped?.id) {
      Object.assign(this.#stopped.reply, speedOf(this.#stopped, message.usage));
      this.save();
    }
    // An error with no id means that the server could not parse our message, so it applies to the live reply.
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
    const { turn, before } = this.#live;
    const reply = Object.assign(this.#live.reply, ending);
    // If regenerating produced no text, keep the previous reply.
    if (!reply.text && before?.text) turn.reply = { ...before, error: reply.error };
    this.#live = null;
    this.save();
    this.#on.end(reply);
  }

  /** The turns to send. A rejected turn is left out, or every later prompt would be rejected too. */
  #history(last = this.chat.turns.at(-1)) {
    const turns = this.chat.turns.slice(0, this.chat.turns.indexOf(last) + 1);
    return turns.filter((turn) => turn === last || !(turn.forgotten || (turn.reply.error && !turn.reply.text)));
  }

  /** Loads the saved chat, which another tab may have changed, but keeps this tab's live turn. */
  #restore() {
    const [chat, live] = [storage.load(), this.#live?.turn];
    for (const { reply } of chat.turns) reply.end ??= "interrupted";
    // Unchanged turns keep their object identity, so that they are not redrawn.
    const known = new Map(this.chat.turns.map((turn) => [JSON.stringify(turn), turn]));
    chat.turns = chat.turns.map((turn) => (live && turn.id === live.id ? live : (known.get(JSON.stringify(turn)) ?? turn)));
    if (live && !chat.turns.includes(live)) chat.turns.push(live);
    this.chat = chat;
  }
}

function speedOf({ sentAt, firstAt }, { completion_tokens: tokens }) {
  if (!firstAt || !tokens) return {};
  // Time to first token is mostly prefill, so the rate excludes it, unless there is only one token.
  const seconds = Math.max(performance.now() - (tokens > 1 ? firstAt : sentAt), 1) / 1000;
  return { tokens, rate: Math.max(tokens - 1, 1) / seconds, wait: (firstAt - sentAt) / 1000 };
}
