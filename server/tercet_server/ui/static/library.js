// All conversations. They are held in memory, saved as they change, and kept the same in every tab.

import { Conversation, isFurther } from "./conversation.js";
import { isConversation, isMessage } from "./format.js";
import { Database } from "./storage.js";

const ownerOf = (item) => item.conversation ?? item.id;
const isChange = (item) => "at" in item && "name" in item;

/** `on` has `change()`, `deleted(conversation)`, `warn(text)` and `isShown(conversation)`. */
export class Library {
  /** Why some changes are not saved, if so. */
  problem = "";
  #on;
  #byId = new Map();
  #deleted = []; // the latest last
  #database = null;
  #unsaved = new Set(); // conversations, messages and changes; after a failure, the next write tries them again
  #tabs = new BroadcastChannel("tercet.chat.3");
  #news; // what other tabs have said is taken in one at a time
  #listings = 0; // how often this tab has added or deleted a conversation

  constructor(on) {
    this.#on = on;
    this.#news = this.opened = this.#open();
    this.#tabs.onmessage = ({ data }) => this.#takeIn(data);
    addEventListener("beforeunload", (event) => this.#unsaved.size && event.preventDefault());
  }

  /** The most recent first. */
  get all() {
    return [...this.#byId.values()].sort((a, b) => b.updatedAt - a.updatedAt);
  }

  /** What Undo would bring back. Another tab's Undo, or an import, may have brought back only a part. */
  get lastDeleted() {
    const isBack = (gone) => this.get(gone.id) && !gone.hasMoreThan(this.get(gone.id));
    while (this.#deleted.length && isBack(this.#deleted.at(-1))) this.#deleted.pop();
    return this.#deleted.at(-1);
  }

  get(id) {
    return this.#byId.get(id);
  }

  /** Adds conversations, or merges them into those with the same id. Resolves to how many are `{ changed, unsaved }`. */
  async add(conversations) {
    const taken = conversations.map((conversation) => {
      if (this.get(conversation.id)) return this.get(conversation.id).merge(conversation);
      this.#byId.set(conversation.id, conversation);
      this.#listings++;
      return [conversation, ...conversation.changes, ...conversation.messages];
    });
    await this.#write(taken.flat());
    const failed = new Set([...this.#unsaved].map(ownerOf));
    return { changed: taken.filter((items) => items.length).length, unsaved: conversations.filter(({ id }) => failed.has(id)).length };
  }

  /** Saves messages and changes. Those of a conversation that is not here are ignored. */
  save(...items) {
    this.#write(items);
  }

  async delete(conversation) {
    this.#listings++;
    this.#remove(conversation);
    try {
      // Another tab may have just added to it, and Undo must bring that back too.
      for (const stored of assemble(await this.#database.delete(conversation.id))) conversation.merge(stored);
      this.#announce({ listed: [conversation.id] });
    } catch (error) {
      this.#on.warn(`It was not deleted from the browser's storage (${error?.name}).`);
    }
    await this.#write([]); // a storage that was full may have room now
  }

  /** Returns the conversation that it brings back. */
  undo() {
    const gone = this.lastDeleted;
    this.#deleted.pop();
    this.add([gone]);
    return this.get(gone.id);
  }

  forgetDeleted() {
    this.#deleted = [];
  }

  async #open() {
    try {
      this.#database = await Database.open();
      const records = await this.#database.read();
      for (const conversation of assemble(records)) this.#byId.set(conversation.id, conversation);
      if (!records[0].every(isConversation) || !records[1].every(isMessage)) {
        this.#on.warn("Some of what this browser has saved is damaged. That part is not shown, and is left as it is.");
      }
    } catch (error) {
      this.problem = describe(error);
    }
  }

  #remove(conversation) {
    this.#byId.delete(conversation.id);
    this.#deleted.push(conversation);
    this.#on.deleted(conversation);
  }

  /** Each conversation has its own transaction, so that one that does not fit keeps no other from being saved. */
  async #write(changed) {
    const items = [...new Set([...changed, ...this.#unsaved])].filter((item) => this.#byId.has(ownerOf(item)));
    this.#unsaved.clear();
    queueMicrotask(this.#on.change);
    await Promise.all([...new Set(items.map(ownerOf))].map((id) => this.#commit(id, items.filter((item) => ownerOf(item) === id))));
    if (this.#database && !this.#unsaved.size) this.problem = "";
    this.#on.change();
  }

  async #commit(id, items) {
    const conversations = items.filter((item) => item instanceof Conversation).map((each) => each.record);
    const [changes, messages] = [items.filter(isChange), items.filter(isMessage)];
    try {
      await this.#database.write({ conversations, messages, changes });
      this.#announce(conversations.length ? { listed: [id] } : { listed: [], messages, changes });
    } catch (error) {
      for (const item of items) this.#unsaved.add(item);
      this.problem ||= describe(error);
    }
  }

  /** `listed` has the conversations that were added or deleted. Two tabs may do both at once, so each then looks. */
  #announce(news) {
    this.#tabs.postMessage(news);
    if (news.listed.length) this.#takeIn({ listed: news.listed });
  }

  #takeIn({ listed, messages = [], changes = [] }) {
    const take = async () => {
      const lacksParent = ({ conversation, parent }) => parent && !this.get(conversation)?.message(parent);
      for (const id of listed) await this.#reread(id);
      for (const message of messages) {
        if (lacksParent(message)) await this.#reread(message.conversation);
        else if (this.get(message.conversation)?.put(message) === null) this.#mend(message);
      }
      for (const change of changes) this.#apply(change);
    };
    this.#news = this.#news.then(take).catch((error) => (this.problem ||= describe(error))).then(this.#on.change);
  }

  /** A tab stays on the versions that it shows. */
  #apply(change) {
    const conversation = this.get(change.conversation);
    if (change.name !== "place" || !this.#on.isShown(conversation)) conversation?.apply(change);
  }

  /** Another tab may have written an older state of a reply over this one's. */
  #mend(written) {
    const own = this.get(written.conversation).message(written.id);
    if (isFurther(own, written) || own.parent !== written.parent) this.save(own);
  }

  async #reread(id) {
    const listings = this.#listings;
    const [stored] = assemble(await this.#database.read(id));
    if (listings !== this.#listings) return this.#reread(id);
    const known = this.get(id);
    if (!stored) {
      if (known && !this.#unsaved.has(known)) this.#remove(known);
      return this.#database.sweep(id);
    }
    if (!known) return void this.#byId.set(id, stored);
    for (const message of stored.messages) known.put(message);
    for (const change of stored.changes) this.#apply(change);
    const lacking = stored.merge(known);
    if (lacking.length) this.save(...lacking);
  }
}

function assemble([records, messages, changes]) {
  const readable = new Map(records.filter(isConversation).map((record) => [record.id, { ...record, messages: [] }]));
  for (const message of messages.filter(isMessage)) readable.get(message.conversation)?.messages.push(message);
  const byId = new Map([...readable].map(([id, saved]) => [id, new Conversation(saved)]));
  for (const change of changes) byId.get(change.conversation)?.apply(change);
  return [...byId.values()];
}

function describe(error) {
  const causes = {
    QuotaExceededError: "The browser's storage is full, so the latest changes are not saved. Delete some conversations, or export them.",
    VersionError: "A newer Tercet has saved this browser's conversations. They are left as they are, and new ones are not saved: export them.",
  };
  return causes[error?.name] ?? `The browser cannot store conversations (${error?.name}). Export them before you close this tab.`;
}
