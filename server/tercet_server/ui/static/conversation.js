// One conversation: a tree of messages, of which one path is shown. format.js lists the fields.
//
// Two copies merge to the same result in either order. Of a field, the later change wins; of a reply, the one that got
// further. A change is `{ conversation, name, value, at }`.

import { hash } from "./format.js";

const MAX_EARLIER_LEAVES = 100;

const newId = () => [...crypto.getRandomValues(new Uint32Array(2))].map((part) => part.toString(36)).join("");
const byAge = (a, b) => a.createdAt - b.createdAt || a.id.localeCompare(b.id);
const isSame = (a, b) => JSON.stringify(a) === JSON.stringify(b);
const lengthOf = ({ text, reasoning }) => text.length + (reasoning?.length ?? 0);
const detailOf = (reply) => [reply.model, reply.end, reply.tokens].filter(Boolean).length;
export const isFurther = (a, b) => (Boolean(a.end) - Boolean(b.end) || lengthOf(a) - lengthOf(b) || detailOf(a) - detailOf(b)) > 0;
const isStartOf = (a, b) => a.role === "assistant" && !a.end && b.text.startsWith(a.text);

export const settingFields = (settings) => Object.fromEntries(Object.entries(settings).map(([name, value]) => [`settings.${name}`, value]));

export class Conversation {
  #byId = new Map();
  #versions = new Map(); // by parent, oldest first

  constructor({ id = newId(), title = "", model, settings, updatedAt = 0, leaf, earlierLeaves, changedAt, messages = [] }) {
    Object.assign(this, { id, title, model: model ?? null, settings: { ...settings }, updatedAt, leaf: leaf ?? null });
    Object.assign(this, { earlierLeaves: earlierLeaves ?? [], changedAt: { rest: updatedAt, ...changedAt } });
    for (const message of messages.toSorted(byAge)) this.put(message);
  }

  /** What is saved, apart from the messages. */
  get record() {
    return structuredClone({ ...this });
  }

  /** The latest change of each field. */
  get changes() {
    return Object.entries(this.#fields).map(([name, value]) => ({ conversation: this.id, name, value, at: this.#timeOf(name) }));
  }

  /** Every version of every message, each after its parent. */
  get messages() {
    return [...this.#byId.values()].sort(byAge);
  }

  /** The messages that are shown: those up to the leaf, and from there on the newest versions. */
  get path() {
    const path = this.pathTo(this.leaf);
    for (let next; (next = this.#versions.get(path.at(-1)?.id ?? null)); ) path.push(next.at(-1));
    return path;
  }

  message(id) {
    return this.#byId.get(id);
  }

  pathTo(id) {
    const path = [];
    for (let message = this.#byId.get(id); message; message = this.#byId.get(message.parent)) path.push(message);
    return path.reverse();
  }

  versionsOf(message) {
    return this.#versions.get(message.parent);
  }

  /** Sets fields by their names, and returns the changes, which are only of those that differ. */
  change(values) {
    const differing = Object.entries(values).filter(([name, value]) => !isSame(value || "", this.#fields[name] || ""));
    // The fraction keeps two tabs from having the same time.
    const timeFor = (name) => Math.max(Date.now(), this.#timeOf(name)) + 0.001 + Math.random() / 2;
    return differing.map(([name, value]) => ({ conversation: this.id, name, value, at: timeFor(name) })).filter((each) => this.apply(each));
  }

  /** Whether the change was later than its field's last. */
  apply({ name, value, at }) {
    if (at <= this.#timeOf(name)) return false;
    this.changedAt[name] = at;
    if (name === "place") [this.leaf, ...this.earlierLeaves] = value;
    else if (name.startsWith("settings.")) this.settings[name.slice("settings.".length)] = value;
    else this[name] = value;
    return true;
  }

  /** Goes to a message, and below it to the branch that was last shown. Returns the changes. */
  show(message, shown = this.path.at(-1)?.id) {
    const leaves = [shown, ...this.earlierLeaves].filter(Boolean);
    const leaf = leaves.find((id) => this.pathTo(id).includes(message)) ?? message.id;
    const onPath = new Set(this.pathTo(leaf).map(({ id }) => id));
    return this.change({ place: [leaf, ...new Set(leaves.filter((id) => !onPath.has(id)))].slice(0, MAX_EARLIER_LEAVES) });
  }

  /** Adds a message after the one with the id `parent`, and shows it. Returns the message, and then the changes. */
  add(parent, fields) {
    const [shown, createdAt] = [this.path.at(-1)?.id, Math.max(Date.now(), (this.message(parent)?.createdAt ?? 0) + 1)];
    const message = this.put({ ...fields, id: newId(), parent, createdAt });
    return [message, ...this.show(message, shown)];
  }

  /** Returns the message, unless this has it already. Until its parent is here, it is a version of the first message. */
  put(saved) {
    const known = this.#byId.get(saved.id);
    const parent = known?.parent ?? (this.#byId.has(saved.parent) && !(known && this.pathTo(saved.parent).includes(known)) ? saved.parent : null);
    const isNewer = !known || isFurther(saved, known);
    if (!isNewer && parent === known.parent) return null;
    if (known) this.#versions.set(known.parent, this.versionsOf(known).filter((each) => each !== known));
    const message = Object.assign(known ?? {}, isNewer && saved, { conversation: this.id, parent });
    this.#byId.set(message.id, message);
    this.#versions.set(parent, [...(this.versionsOf(message) ?? []), message].sort(byAge));
    this.updatedAt = Math.max(this.updatedAt, message.createdAt);
    return message;
  }

  /** Takes in another copy, and returns the changes and messages that were new. A message that differs becomes a version. */
  merge(other) {
    // Version 2 has no time for a rename, so at a tie, the copy with the later message has its way.
    const isTie = ({ name, at }) => name !== "place" && at === this.#timeOf(name) && other.updatedAt > this.updatedAt;
    const taken = other.changes.flatMap((change) => (isTie(change) ? this.change({ [change.name]: change.value }) : this.#take(change)));
    const ids = new Map();
    for (const message of other.messages) {
      const [parent, known] = [ids.get(message.parent) ?? null, this.#byId.get(message.id)];
      const hasItsText = known && (known.text === message.text || isStartOf(known, message) || isStartOf(message, known));
      const isIt = hasItsText && (known.parent === parent || !known.parent || !parent);
      const id = !known || isIt ? message.id : `${message.id}-${hash(parent + message.text)}`;
      ids.set(message.id, id);
      taken.push(this.put({ ...message, id, parent }));
    }
    return taken.filter(Boolean);
  }

  /** Whether merging it into the other would add anything, apart from the place. */
  hasMoreThan(other) {
    const copy = new Conversation({ ...other.record, messages: other.messages });
    return copy.merge(this).some(({ name }) => name !== "place");
  }

  /** Whether each word is in the title, or in some version of some message. */
  matches(words) {
    const textsOf = ({ text, files }) => [text, ...(files ?? []).flatMap((file) => [file.name, file.text])];
    const texts = [this.title, ...this.messages.flatMap(textsOf)];
    return words.every((word) => texts.some((text) => text.toLowerCase().includes(word.toLowerCase())));
  }

  get #fields() {
    return { title: this.title, model: this.model, place: [this.leaf, ...this.earlierLeaves], ...settingFields(this.settings) };
  }

  #timeOf(name) {
    return this.changedAt[name] ?? this.changedAt.rest;
  }

  /** A change to the same value still counts, so that an older one cannot undo it. */
  #take(change) {
    return this.apply(change) ? [change] : [];
  }
}
