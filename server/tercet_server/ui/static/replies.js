// The replies that this tab is generating, at most one for each conversation. This module does not touch the DOM.

import { Elsewhere } from "./elsewhere.js";
import { explainTooLong, historyOf, isTooLong, requestFor } from "./prompt.js";
import { attempt, tabValue } from "./storage.js";

const SAVE_MS = 500;
const MAX_TRIES = 5; // with no new token; the request itself may be what breaks the connection

/** `on` has `change()`, `delta()` and `end(reply)`. */
export class Replies {
  #server;
  #library;
  #on;
  #live = new Map(); // by the id of the request
  #stopped = null; // the last one that was stopped, whose `done` message may still arrive with its token count
  #ids = 0;
  #elsewhere;
  #kept = tabValue("tercet.replies"); // what resuming them after a reload takes
  #toResume = attempt(() => JSON.parse(this.#kept.get())) ?? [];

  constructor(server, library, on) {
    this.#server = server;
    this.#library = library;
    this.#on = on;
    this.#elsewhere = new Elsewhere(() => [...this.#live.values()].map(({ reply }) => reply.id), on.change);
    const saveAll = () => this.#live.forEach((live) => this.#save(live));
    addEventListener("pagehide", saveAll);
    document.addEventListener("visibilitychange", saveAll); // a phone may end a hidden tab with no other event
  }

  /** The reply that is being generated there, if any. */
  liveIn(conversation) {
    return this.#find(conversation)?.reply;
  }

  /** Whether this tab or another is generating it, or is about to resume it. */
  isRunning(reply) {
    if (reply.role !== "assistant" || reply.end) return false;
    const isOurs = [...this.#live.values()].some((live) => live.reply === reply) || this.#toResume.some(({ id }) => id === reply.id);
    return isOurs || this.#elsewhere.has(reply);
  }

  /** Goes on with what this tab was generating before a reload. A duplicate of the tab leaves that to the first. */
  async resume() {
    if (this.#toResume.length) await this.#elsewhere.known;
    for (const { id, conversationId, ...progress } of this.#toResume.splice(0)) {
      const conversation = this.#library.get(conversationId);
      const reply = conversation?.message(id);
      if (!reply || reply.end || this.#elsewhere.has(reply) || this.#find(conversation)) continue;
      this.#begin(conversation, reply, progress);
      if (!conversation.path.includes(reply)) this.#library.save(...conversation.show(reply)); // another tab had moved on
    }
    this.#keep();
    this.#on.change();
  }

  /** Answers a user's message. `forgotten` is how many of the first messages to leave out. */
  start(conversation, asked, forgotten) {
    this.stop(conversation);
    const [reply, ...changes] = conversation.add(asked.id, { role: "assistant", text: "", reasoning: "", forgotten });
    this.#library.save(reply, ...changes);
    this.#begin(conversation, reply, { text: "", reasoning: "", tokenIds: [] });
  }

  /** Ends the reply at once, without waiting for the server, which may be in a long step. */
  stop(conversation) {
    const live = this.#find(conversation);
    if (!live) return;
    this.#server.send({ type: "cancel", id: live.id });
    this.#stopped = live;
    this.#end(live, { end: "cancelled" });
  }

  /** Sends the requests that are waiting. `choose(conversation)` gives `{ name, model, acceptsImages }`. */
  dispatch(choose) {
    for (const live of this.#server.ready ? this.#live.values() : []) {
      if (live.sentAt) continue;
      const { conversation, reply, tokenIds } = live;
      const { name, model, acceptsImages } = choose(conversation);
      if (model?.state === "loading") continue;
      const history = historyOf(conversation, reply);
      if (!live.choices) {
        live.choices = { settings: { ...conversation.settings }, name, acceptsImages };
        Object.assign(reply, { model: name, blind: !acceptsImages && history.some(({ images }) => images?.length) });
        if (name && (!conversation.model || conversation.messages.length === 2)) this.#library.save(...conversation.change({ model: name }));
      }
      live.request = { seed: live.seed, ...requestFor(history, live.choices) };
      // The same request, with the seed and the tokens so far, gives exactly the rest of the reply.
      this.#server.send({ ...live.request, type: "chat", id: live.id, return_token_ids: true, resume_token_ids: tokenIds });
      Object.assign(live, { sentAt: performance.now(), firstAt: null, resumed: tokenIds.length, tries: live.tries + 1 });
    }
  }

  receive(message) {
    if (message.type === "done" && message.id === this.#stopped?.id) {
      this.#library.save(Object.assign(this.#stopped.reply, speedOf(this.#stopped, message.usage)));
    }
    // An error with no id means that the server could not parse our last message.
    const live = message.id == null ? this.#lastSent() : this.#live.get(message.id);
    if (!live) return;
    if (message.type === "delta") return this.#extend(live, message);
    if (message.type === "error") return message.error.code === "shutting_down" ? this.#retry(live) : this.#fail(live, message.error);
    // A deadline or an operator ended it, and we will not resume it.
    if (message.held_back) this.#extend(live, { delta: message.held_back });
    // A reply that this tab stopped is no longer live, so any cancel here is an operator's.
    const reason = message.finish_reason === "cancelled" ? "operator" : message.stop_reason;
    this.#end(live, { end: message.finish_reason, reason, ...speedOf(live, message.usage) });
  }

  /** The socket has closed. `tooLarge` says that the server closed it over the size of our last message. */
  lose(tooLarge) {
    const refused = tooLarge && this.#lastSent();
    if (refused) this.#fail(refused, { code: "request_too_large", message: "The conversation is larger than the server takes." });
    for (const live of this.#live.values()) if (live.sentAt && !live.failed) this.#retry(live);
  }

  #begin(conversation, reply, progress) {
    const id = ++this.#ids;
    this.#live.set(id, { ...progress, id, conversation, reply, sentAt: null, tries: 0, savedAt: -Infinity });
    this.#keep();
  }

  #save(live) {
    live.savedAt = performance.now();
    this.#library.save(live.reply);
    this.#keep();
  }

  #keep() {
    const progressOf = ({ conversation, reply, text, reasoning, tokenIds, seed, choices, wait }) =>
      ({ id: reply.id, conversationId: conversation.id, text, reasoning, tokenIds, seed, choices, wait });
    this.#kept.set(JSON.stringify([...this.#toResume, ...[...this.#live.values()].map(progressOf)]));
    this.#elsewhere.announce();
  }

  #find(conversation) {
    return [...this.#live.values()].find((live) => live.conversation === conversation);
  }

  #lastSent() {
    return [...this.#live.values()].findLast((live) => live.sentAt && !live.firstAt);
  }

  #extend(live, { delta, token_ids: tokenIds, seed }) {
    // The saved reply may be ahead of the tokens that were kept, and then waits until they have caught up.
    for (const [name, more] of [["text", delta.content], ["reasoning", delta.reasoning]]) {
      live[name] += more ?? "";
      if (live[name].length > live.reply[name].length) live.reply[name] = live[name];
    }
    this.#on.delta();
    if (!tokenIds?.length) return; // a keep-alive
    live.tokenIds.push(...tokenIds);
    live.seed ??= seed;
    live.tries = 0;
    live.firstAt ??= performance.now();
    live.wait ??= (live.firstAt - live.sentAt) / 1000;
    if (performance.now() >= live.savedAt + SAVE_MS) this.#save(live);
  }

  #retry(live) {
    if (live.tries >= MAX_TRIES) return this.#fail(live, { code: "connection_lost", message: "The connection was lost again and again." });
    live.sentAt = null;
    this.#save(live);
  }

  async #fail(live, error) {
    live.failed = true;
    const explained = isTooLong(error) ? await explainTooLong(this.#server, live.request, error) : error;
    if (this.#live.has(live.id)) this.#end(live, { end: "error", error: explained });
  }

  #end(live, ending) {
    this.#live.delete(live.id);
    Object.assign(live.reply, ending);
    this.#save(live);
    this.#on.end(live.reply);
  }
}

/** `usage` counts only the tokens since the request was last sent. */
function speedOf({ sentAt, firstAt, resumed, wait }, { completion_tokens: tokens }) {
  if (!firstAt || !tokens) return {};
  // Time to first token is mostly prefill, so the rate excludes it, unless there is only one token.
  const seconds = Math.max(performance.now() - (tokens > 1 ? firstAt : sentAt), 1) / 1000;
  return { tokens: resumed + tokens, rate: Math.max(tokens - 1, 1) / seconds, wait };
}
