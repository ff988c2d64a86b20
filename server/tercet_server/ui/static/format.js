// The format of saved conversations, in the browser and in an exported file, and the migrations to it.
//
// A file is { version, conversations }, and each of its conversations also has its `messages`.
// Version 2 lacks `changedAt` and `earlierLeaves`. Conversation gives them their defaults, so it is read as it is.

export const VERSION = 3;

const isText = (value) => typeof value === "string";
const isObject = (value) => typeof value === "object" && value !== null && !Array.isArray(value);
const optional = (check) => (value) => value == null || check(value);
const listOf = (check) => (value) => Array.isArray(value) && value.every(check);

const CONVERSATION = {
  id: isText,
  title: isText,
  model: optional(isText),
  settings: isObject,
  updatedAt: Number.isFinite,
  leaf: optional(isText), // a message of the versions that are shown
  earlierLeaves: optional(listOf(isText)), // those of the branches that were shown before, the latest first
  // When each of "title", "model", "place" and "settings.NAME" was last changed. "rest" is for those not listed.
  changedAt: optional((times) => isObject(times) && Object.values(times).every(Number.isFinite)),
};
const MESSAGE = {
  id: isText,
  parent: optional(isText), // the message before it; those with the same parent are versions of each other
  createdAt: Number.isFinite, // later than its parent's
  role: (role) => role === "user" || role === "assistant",
  text: isText,
  // Only in a user's message:
  images: optional(listOf((url) => isText(url) && url.startsWith("data:"))),
  files: optional(listOf((file) => isText(file?.name) && isText(file.text))),
  // Only in a reply:
  reasoning: optional(isText),
  model: optional(isText),
  end: optional(isText), // a finish reason, or "error"; an unfinished reply has none
  error: optional((error) => isText(error.message)),
  forgotten: optional(Number.isFinite), // how many of the first messages were left out of its prompt
  tokens: optional(Number.isFinite),
  rate: optional(Number.isFinite),
  wait: optional(Number.isFinite),
};

const badField = (fields, record) => Object.keys(fields).find((name) => !fields[name](record?.[name]));
export const isConversation = (record) => !badField(CONVERSATION, record);
export const isMessage = (record) => !badField(MESSAGE, record);

export function serialize(conversations) {
  const withMessages = (each) => ({ ...each.record, messages: each.messages.map(({ conversation, ...message }) => message) });
  const json = JSON.stringify({ version: VERSION, conversations: conversations.map(withMessages) }, null, 1);
  return json.replaceAll("\uFFFD", "\\ufffd"); // so that a bare one can only come from a wrong encoding
}

/** Reads any version into a list of conversations. The message of its error goes after the source's name. */
export function parse(text) {
  let saved;
  try {
    saved = JSON.parse(text);
  } catch (error) {
    throw new Error(text.trim() ? `is not valid JSON (${error.message})` : "is empty");
  }
  if (saved?.version > VERSION && (saved.conversations || saved.turns)) {
    throw new Error(`has version ${saved.version}, which needs a newer Tercet`);
  }
  const conversations = saved?.version === 1 && Array.isArray(saved.turns) ? [fromVersion1(saved)] : saved?.conversations;
  if (![1, 2, VERSION].includes(saved?.version) || !Array.isArray(conversations)) throw new Error("holds no conversations of Tercet's");
  for (const [index, conversation] of conversations.entries()) {
    const place = `conversation ${index + 1}`;
    check({ ...CONVERSATION, messages: Array.isArray }, conversation, place);
    conversation.messages.forEach((message, at) => check(MESSAGE, message, `message ${at + 1} of ${place}`));
  }
  return conversations;
}

function check(fields, record, place) {
  const name = badField(fields, record);
  if (name) throw new Error(`is damaged: ${place} has no valid "${name}"`);
}

/** Version 1 is one chat: { model, settings, turns }, where a turn is { id, text, images, forgotten, reply }. */
function fromVersion1({ model, settings, turns }) {
  const messages = turns.flatMap((turn, index) => {
    // A turn's `forgotten` is the id of the later turn that it made room for.
    const isLeftOut = (earlier) => earlier?.forgotten && turns.findIndex((later) => later?.id === earlier.forgotten) <= index;
    const forgotten = 2 * (turns.slice(0, index).findLastIndex(isLeftOut) + 1);
    return [{ role: "user", text: turn?.text, images: turn?.images }, { text: "", ...turn?.reply, role: "assistant", forgotten }];
  });
  messages.forEach((message, at) => Object.assign(message, { id: `${at}`, parent: at ? `${at - 1}` : null, createdAt: at }));
  // The id comes from the content, so that migrating twice, as two tabs may, gives one conversation.
  const id = `v1-${hash(JSON.stringify(turns))}`;
  return { id, title: titleOf(messages[0] ?? {}), model, settings: settings ?? {}, updatedAt: Date.now(), changedAt: { rest: 0 }, messages };
}

export function titleOf({ text, files }) {
  const words = String(text ?? "").trim().replace(/\s+/g, " ");
  return /^.{0,200}/u.exec(words)[0] || files?.[0]?.name || "Image";
}

/** `crypto.subtle` needs HTTPS or localhost. */
export function hash(text) {
  let sum = 0;
  for (let at = 0; at < text.length; at++) sum = (Math.imul(sum, 31) + text.charCodeAt(at)) >>> 0;
  return sum.toString(36);
}
