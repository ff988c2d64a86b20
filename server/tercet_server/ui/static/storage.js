// Browser storage: the conversation and settings in localStorage, and keys and the draft in sessionStorage.

const NAME = "tercet.chat";
const VERSION = 1;

export const blank = () => ({ version: VERSION, model: null, settings: { temperature: "0.5" }, turns: [] });

export function load() {
  let text = null;
  try {
    const saved = JSON.parse((text = localStorage.getItem(NAME)));
    const isValid = (turn) => typeof turn.text === "string" && turn.images.length >= 0 && typeof turn.reply.text === "string";
    if (saved.version === VERSION && saved.settings && saved.turns.every(isValid)) return saved;
  } catch {
    // Nothing is saved, the data is corrupt, or storage is disabled.
  }
  // Back up unreadable data, since the next save would overwrite it.
  if (text) attempt(() => localStorage.setItem(`${NAME}.unread`, text));
  return blank();
}

/** Returns a warning if the chat could not be saved in full, and otherwise null. */
export function save(chat) {
  const write = (turns) => attempt(() => localStorage.setItem(NAME, JSON.stringify({ ...chat, turns })));
  if (write(chat.turns)) return null;
  if (write(chat.turns.map((turn) => ({ ...turn, images: [] })))) {
    return "The browser's storage is full, so the images will not survive a reload.";
  }
  return "The browser cannot store this conversation, so it will not survive a reload.";
}

export function onSavedElsewhere(callback) {
  addEventListener("storage", (event) => event.key === NAME && callback());
}

/** A value kept in sessionStorage, or only in memory if storage is disabled. */
export function tabValue(name) {
  let value = "";
  attempt(() => (value = sessionStorage.getItem(name) ?? ""));
  const set = (next) => {
    value = next;
    attempt(() => sessionStorage.setItem(name, next));
  };
  return { get: () => value, set };
}

function attempt(action) {
  try {
    action();
    return true;
  } catch {
    return false;
  }
}
