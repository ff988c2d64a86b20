// Turns a conversation into a chat request, and finds out what makes a request too long.

const SAMPLING = ["temperature", "max_tokens", "top_p", "top_k", "repetition_penalty", "seed"];
const TOO_LONG_CODES = ["context_length_exceeded", "request_too_large"];

export const isTooLong = (error) => TOO_LONG_CODES.includes(error?.code);

/** The messages that `reply` answers. A rejected turn is left out, or every later prompt would be rejected too. */
export function historyOf(conversation, reply) {
  const path = conversation.pathTo(reply.parent).slice(reply.forgotten ?? 0);
  const isRejected = (message) => message?.error && !message.text;
  return path.filter((message, at) => !isRejected(message) && !isRejected(path[at + 1]));
}

export function requestFor(history, { settings, name: model, acceptsImages }) {
  const messages = [];
  for (const { role, text, images, files } of history) {
    if (role === "assistant") {
      if (text) messages.push({ role, content: text });
      continue;
    }
    // If a reply was stopped while empty, merge the user messages around it, so that roles alternate.
    if (messages.at(-1)?.role !== "user") messages.push({ role, content: [] });
    const parts = (acceptsImages && images?.map((url) => ({ type: "image_url", image_url: { url } }))) || [];
    messages.at(-1).content.push(...parts, { type: "text", text: [...(files ?? []).map(quoted), text].join("\n\n").trim() });
  }
  const system = String(settings.system ?? "");
  if (system.trim()) messages.unshift({ role: "system", content: system });
  const given = SAMPLING.filter((name) => (settings[name] ?? "") !== "");
  return { ...Object.fromEntries(given.map((name) => [name, +settings[name]])), model, messages };
}

function quoted({ name, text }) {
  const longest = (text.match(/`+/g) ?? []).reduce((most, run) => Math.max(most, run.length), 2);
  const fence = "`".repeat(longest + 1);
  return `${name}:\n${fence}\n${text.replace(/\n$/, "")}\n${fence}`;
}

/** The error of a request that is too long. It gains a `culprit` if forgetting turns cannot help. */
export async function explainTooLong(server, { model, messages }, error) {
  const system = messages.filter(({ role }) => role === "system");
  const suspects = [
    system.length && ["system", [...system, { role: "user", content: "" }], "The system prompt is", "Shorten it in Settings."],
    ["message", messages.slice(-1), "This message is", "Shorten it, or send it in parts."],
    system.length && ["both", [...system, messages.at(-1)], "The system prompt and this message together are", "Shorten one of them."],
  ];
  for (const [culprit, alone, subject, advice] of suspects.filter(Boolean)) {
    const { status, body } = await server.post("tokenize", { model, messages: alone });
    const size = body?.count >= body?.max_model_len
      ? `too long for the model's context: ${body.count.toLocaleString()} tokens, of at most ${body.max_model_len.toLocaleString()} with the reply`
      : (status === 413 || isTooLong(body?.error)) && "too long for the server";
    if (size) return { code: error.code, culprit, message: `${subject} ${size}. ${advice}` };
  }
  return error;
}
