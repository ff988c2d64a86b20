// One conversation: a tree of messages, of which one path is shown. format.js lists the fields.

import { hash } from "./format.js";

const newId = () => [...crypto.getRandomValues(new Uint32Array(2))].map((part) => part.toString(36)).join("");
const byAge = (a, b) => a.createdAt - b.createdAt || a.id.localeCompare(b.id);

export class Conversation {
  #byId = new Map();
  #versions = new Map(); // by parent, oldest first

  constructor({ id = newId(), title = "", model = null, settings, updatedAt = 0, leaf = null, messages = [] }) {
    Object.assign(this, { id, title, model, settings, updatedAt, leaf });
    for (const message of messages.toSorted(byAge)) this.put(message);
  }

  /** What is saved, apart from the messages. */
  get record() {
    return { ...this };
  }

  /** Every version of every message, each after its parent. */
  get messages() {
    return [...this.#byId.values()];
  }

  /** The messages that are shown: those up to the leaf, and from there on the newest versions. */
  get path() {
    const path = this.pathTo(this.leaf);
    for (let next; (next = this.#versions.get(path.at(-1)?.id ?? null)); ) path.push(next.at(-1));
    return path;
  }

  pathTo(id) {
    const path = [];
    for (let message = this.#byId.get(id); message; message = this.#byId.get(message.parent)) path.push(message);
    return path.reverse();
  }

  versionsOf(message) {
    return this.#versions.get(message.parent);
  }

  /** Adds a message after the one with the id `parent`, and shows it. */
  add(parent, fields) {
    this.updatedAt = Math.max(Date.now(), ...this.pathTo(parent).slice(-1).map((last) => last.createdAt + 1));
    this.leaf = newId();
    return this.put({ ...fields, id: this.leaf, parent, createdAt: this.updatedAt });
  }

  /** Adds or updates a saved message. If its parent is missing, it becomes a version of the first message. */
  put(saved) {
    const known = this.#byId.get(saved.id);
    if (known) return Object.assign(known, saved, { parent: known.parent });
    const message = { ...saved, conversation: this.id, parent: this.#byId.has(saved.parent) ? saved.parent : null };
    this.#byId.set(message.id, message);
    this.#versions.set(message.parent, [...(this.versionsOf(message) ?? []), message].sort(byAge));
    return message;
  }

  /** Adds what another copy has and this one lacks, and returns that. A message that differs becomes a version. */
  merge(other) {
    const [ids, added] = [new Map(), []];
    for (const message of other.messages) {
      const parent = ids.get(message.parent) ?? null;
      const known = this.#byId.get(message.id);
      const differs = known && (known.text !== message.text || known.parent !== parent);
      const id = differs ? `${message.id}-${hash(parent + message.text)}` : message.id;
      ids.set(message.id, id);
      if (!this.#byId.has(id)) added.push(this.put({ ...message, id, parent }));
    }
    return added;
  }

  /** Whether each word is in the title, or in some version of some message. */
  matches(words) {
    const textsOf = ({ text, files }) => [text, ...(files ?? []).flatMap((file) => [file.name, file.text])];
    const texts = [this.title, ...this.messages.flatMap(textsOf)];
    return words.every((word) => texts.some((text) => text.toLowerCase().includes(word.toLowerCase())));
  }
}
