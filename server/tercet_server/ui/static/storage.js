// Browser storage: conversations in IndexedDB, and small values in localStorage or sessionStorage.

import { VERSION } from "./format.js";

const STORES = { conversations: "id", messages: ["conversation", "id"], changes: ["conversation", "name", "at"] };

const allOf = (id) => IDBKeyRange.bound([id], [id, []]); // an array sorts after every string

/**
 * A conversation's record is written once. Each message, and each change to a field, is a record of its own. So a write
 * needs no read, which a closing tab could not wait for, and touches nothing that another tab may have changed.
 */
export class Database {
  #connection;

  static async open() {
    const opening = indexedDB.open("tercet", VERSION);
    opening.onupgradeneeded = () => {
      for (const [name, keyPath] of Object.entries(STORES)) {
        if (!opening.result.objectStoreNames.contains(name)) opening.result.createObjectStore(name, { keyPath });
      }
    };
    return new Database(await result(opening));
  }

  constructor(connection) {
    this.#connection = connection;
    connection.onversionchange = () => connection.close(); // or a later release's tab could not open it
  }

  /** Resolves to `[conversations, messages, changes]`: all of them, or those of one conversation. */
  read(id) {
    const stores = this.#stores("readonly");
    return Promise.all(stores.map((store, at) => result(store.getAll(id && (at ? allOf(id) : id)))));
  }

  /** Writes all or nothing. */
  write({ conversations, messages, changes }) {
    const [conversationStore, messageStore, changeStore] = this.#stores("readwrite");
    for (const conversation of conversations) conversationStore.put(conversation);
    for (const message of messages) messageStore.put(message);
    for (const change of changes) {
      const field = [change.conversation, change.name];
      changeStore.delete(IDBKeyRange.bound(field, [...field, change.at]));
      changeStore.put(change);
    }
    return committed(conversationStore.transaction);
  }

  /** Resolves to what was deleted, as `read` gives it. */
  async delete(id) {
    const stores = this.#stores("readwrite");
    const keys = [id, allOf(id), allOf(id)];
    const had = stores.map((store, at) => result(store.getAll(keys[at])));
    stores.forEach((store, at) => store.delete(keys[at]));
    return (await Promise.all([...had, committed(stores[0].transaction)])).slice(0, -1);
  }

  /** Deletes what was written to a conversation just after another tab had deleted it. */
  async sweep(id) {
    const [conversationStore, ...others] = this.#stores("readwrite");
    if (!(await result(conversationStore.count(id)))) for (const store of others) store.delete(allOf(id));
  }

  #stores(mode) {
    const transaction = this.#connection.transaction(Object.keys(STORES), mode, { durability: "strict" });
    return Object.keys(STORES).map((name) => transaction.objectStore(name));
  }
}

function committed(transaction) {
  transaction.commit(); // now, as the tab may be closing
  return new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
}

function result(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

/** A string kept until the tab closes. */
export const tabValue = (name) => stored(() => sessionStorage, name);

/** A string kept for good, and shared between tabs. */
export const lastingValue = (name) => stored(() => localStorage, name);

/** If the storage is full or disabled, the value is kept only in memory. */
function stored(storage, name) {
  let unsaved = null;
  const get = () => unsaved ?? attempt(() => storage().getItem(name)) ?? "";
  const set = (value) => {
    unsaved = value;
    attempt(() => {
      storage().removeItem(name);
      if (value) storage().setItem(name, value);
      unsaved = null;
    });
  };
  return { get, set };
}

/** Undefined if the action throws. */
export function attempt(action) {
  try {
    return action();
  } catch {
    return undefined;
  }
}
