// Moves conversations in and out of the library: files, and the chat that the first release stored.
// Each function gives a sentence to show to the user.

import { Conversation } from "./conversation.js";
import { element } from "./dom.js";
import { readText } from "./files.js";
import { hash, parse, serialize } from "./format.js";
import { lastingValue } from "./storage.js";

const counted = (count) => `${count} ${count === 1 ? "conversation" : "conversations"}`;

export function exportFile(conversations) {
  const href = URL.createObjectURL(new Blob([serialize(conversations)], { type: "application/json" }));
  element("a", { href, download: `tercet-${new Date().toISOString().slice(0, 10)}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
  return `Exported ${counted(conversations.length)}.`;
}

export async function importFile(library, file) {
  let text, found;
  try {
    found = parse((text = await readText(file))).filter((saved) => saved.messages.length);
  } catch (error) {
    return `${file.name} ${error.message}. Nothing was imported.`;
  }
  const { changed, unsaved } = await library.add(found.map((each) => new Conversation(each)));
  if (unsaved) return `${counted(unsaved)} from ${file.name} could not be saved, and will be gone when this tab closes. Keep the file.`;
  return [
    `Imported ${counted(changed)} from ${file.name}.`,
    changed < found.length && `${counted(found.length - changed)} had nothing new.`,
    text.includes("\uFFFD") && "Some characters show as \uFFFD: check that the file is UTF-8.",
  ].filter(Boolean).join(" ");
}

/** Moves version 1's chat into the library, and its model and settings into `defaults`. */
export async function migrate(library, defaults) {
  const [old, reported] = [lastingValue("tercet.chat"), lastingValue("tercet.chat.reported")];
  const text = old.get();
  if (!text) return {};
  let found;
  try {
    found = parse(text).map((saved) => new Conversation(saved));
  } catch (error) {
    if (reported.get() === hash(text)) return {};
    reported.set(hash(text));
    return { warning: `The chat that was saved earlier ${error.message}. It is left in localStorage, as tercet.chat.` };
  }
  const conversations = found.filter((each) => each.messages.length);
  const { changed, unsaved } = await library.add(conversations);
  if (!unsaved) old.set(""); // only now is there another copy
  if (found.length) defaults.set(found[0]);
  return { migrated: changed ? conversations[0] : null };
}
