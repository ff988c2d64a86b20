// Browser storage: conversations in IndexedDB, and small values in localStorage or sessionStorage.

import { VERSION } from "./format.js";

const STORES = ["conversations", "messages"];

/** Each message is a record of its own, so that two tabs never write over each other's. */
export class Database {
  #connection;

  static async open() {
    const opening = indexedDB.open("tercet", VERSION);
    opening.onupgradeneeded = () => {
      opening.result.createObjectStore("conversations", { keyPath: "id" });
      opening.result.createObjectStore("messages", { keyPath: ["conversation", "id"] });
    };
    return new Database(await result(opening));
  }

  constructor(connection) {
    this.#connection = connection;
    connection.onversionchange = () => connection.close(); // or a later release's tab could not open it
  }

  /** Resolves to `[conversations, messages]`. */
  read() {
    const transaction = this.#connection.transaction(STORES);
    return Promise.all(STORES.map((name) => result(transaction.objectStore(name).getAll())));
  }

  /** Writes all or nothing. `deleted` has the ids of conversations. */
  write({ conversations, messages, deleted }) {
    const transaction = this.#connection.transaction(STORES, "readwrite", { durability: "strict" });
    const [conversationStore, messageStore] = STORES.map((name) => transaction.objectStore(name));
    for (const id of deleted) {
      conversationStore.delete(id);
      messageStore.delete(IDBKeyRange.bound([id], [id, []])); // an array sorts after every string
    }
    for (const conversation of conversations) conversationStore.put(conversation);
    for (const message of messages) messageStore.put(message);
    transaction.commit(); // now, as the tab may be closing
    return new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
  }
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
