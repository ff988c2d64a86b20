// What the browser keeps: the conversation and its settings for good, and keys for one tab.

const NAME = "tercet.chat";
const VERSION = 1;

export const blank = () => ({ version: VERSION, model: null, settings: { temperature: "0.5" }, turns: [] });

export function load() {
  let text = null;
  try {
    const saved = JSON.parse((text = localStorage.getItem(NAME)));
    const whole = (turn) => typeof turn.text === "string" && turn.images.length >= 0 && typeof turn.reply.text === "string";
    if (saved.version === VERSION && saved.settings && saved.turns.every(whole)) return saved;
  } catch {
    // There is none, it is damaged, or the browser allows no storage.
  }
  // What this page cannot read is set aside, since the next save would overwrite it.
  if (text) attempt(() => localStorage.setItem(`${NAME}.unread`, text));
  return blank();
}

/** Gives a warning if not all of it could be kept. */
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

/** A value that lasts as long as the tab, or as the page if the browser allows no storage. */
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
