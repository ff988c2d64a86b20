// All conversations. They are held in memory, saved as they change, and kept the same in every tab.

import { Conversation } from "./conversation.js";
import { isConversation, isMessage } from "./format.js";
import { Database } from "./storage.js";

/** `on` has `change()`, `deleted(conversation)` and `warn(text)`. */
export class Library {
  /** Why some changes are not saved, if so. */
  problem = "";
  #on;
  #byId = new Map();
  #database = null;
  #unsaved = new Set(); // conversations and messages; after a failure, the next write tries them again
  #tabs = new BroadcastChannel("tercet.chat");

  constructor(on) {
    this.#on = on;
    this.opened = this.#open();
    this.#tabs.onmessage = ({ data }) => this.opened.then(() => this.#apply(data));
    addEventListener("beforeunload", (event) => this.#unsaved.size && event.preventDefault());
  }

  /** The most recent first. */
  get all() {
    return [...this.#byId.values()].sort((a, b) => b.updatedAt - a.updatedAt);
  }

  get(id) {
    return this.#byId.get(id);
  }

  /** Adds conversations, or merges them into those with the same id. Resolves to `{ changed, saved }`. */
  async add(conversations) {
    const changes = conversations.map((conversation) => {
      if (this.get(conversation.id)) return this.get(conversation.id).merge(conversation);
      this.#byId.set(conversation.id, conversation);
      return [conversation, ...conversation.messages];
    });
    return { changed: changes.filter((items) => items.length).length, saved: await this.#write(changes.flat()) };
  }

  /** Saves conversations' own fields, and messages. Those of a conversation that is not here are ignored. */
  save(...items) {
    this.#write(items);
  }

  delete(conversation) {
    this.#byId.delete(conversation.id);
    this.#on.deleted(conversation);
    this.#write([], [conversation.id]);
  }

  async #open() {
    try {
      this.#database = await Database.open();
      const [conversations, messages] = await this.#database.read();
      const readable = new Map(conversations.filter(isConversation).map((record) => [record.id, { ...record, messages: [] }]));
      for (const message of messages.filter(isMessage)) readable.get(message.conversation)?.messages.push(message);
      for (const [id, saved] of readable) this.#byId.set(id, new Conversation(saved));
      if (readable.size < conversations.length || !messages.every(isMessage)) {
        this.#on.warn("Some of what this browser has saved is damaged. That part is not shown, and is left as it is.");
      }
    } catch (error) {
      this.problem = describe(error);
    }
  }

  /** Resolves to whether all is saved. */
  async #write(changed, deleted = []) {
    const isHere = (item) => this.#byId.has(item.conversation ?? item.id);
    const items = [...new Set([...this.#unsaved, ...changed])].filter(isHere);
    const conversations = items.filter((item) => item instanceof Conversation).map((each) => each.record);
    const messages = items.filter((item) => !(item instanceof Conversation));
    this.#unsaved.clear();
    queueMicrotask(this.#on.change);
    try {
      // In its own transaction, so that deleting makes room in a storage that is full.
      if (deleted.length) this.#commit({ conversations: [], messages: [], deleted }).catch(() => {});
      await this.#commit({ conversations, messages, deleted: [] });
      if (!this.#unsaved.size) this.problem = "";
    } catch (error) {
      for (const item of items) this.#unsaved.add(item);
      this.problem ||= describe(error);
    }
    this.#on.change();
    return !this.problem;
  }

  async #commit(change) {
    await this.#database.write(change);
    this.#tabs.postMessage(change);
  }

  /** Takes in what another tab has saved. */
  #apply({ conversations, messages, deleted }) {
    for (const conversation of deleted.map((id) => this.get(id)).filter(Boolean)) {
      this.#byId.delete(conversation.id);
      this.#on.deleted(conversation);
    }
    for (const record of conversations) {
      const known = this.get(record.id);
      if (known) Object.assign(known, record, { leaf: known.leaf }); // each tab stays on its own versions
      else this.#byId.set(record.id, new Conversation(record));
    }
    for (const message of messages) this.get(message.conversation)?.put(message);
    this.#on.change();
  }
}

function describe(error) {
  const causes = {
    QuotaExceededError: "The browser's storage is full, so the latest changes are not saved. Delete some conversations, or export them.",
    VersionError: "A newer Tercet has saved this browser's conversations. They are left as they are, and new ones are not saved: export them.",
  };
  return causes[error?.name] ?? `The browser cannot store conversations (${error?.name}). Export them before you close this tab.`;
}
