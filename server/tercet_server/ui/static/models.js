// The model picker, and which model answers in a conversation.

import { byId } from "./dom.js";

const PHONE_PIXELS = 600;

/** One entry per name (base or LoRA adapter) of each chat model, and of each model that has not been loaded yet. */
function choices(status) {
  const models = (status?.models ?? []).filter((model) => model.capabilities?.includes("chat") ?? true);
  const working = models.filter((model) => model.state !== "failed");
  return (working.length ? working : models).flatMap((model) => model.names.map((name) => ({ name, model })));
}

/** The conversation's own model if it is served, and otherwise the first, preferring one that is known to chat. */
export function choose(status, conversation) {
  const offered = choices(status);
  const usual = offered.find(({ model }) => model.capabilities || model.state === "loading") ?? offered[0];
  const { name, model } = offered.find((each) => each.name === conversation.model) ?? usual ?? {};
  // What a model takes is unknown until its first load. The server then refuses an image if it must.
  return { name, model, acceptsImages: model?.capabilities?.includes("images") ?? true };
}

export function drawPicker(status, chosen) {
  const [picker, names] = [byId("model"), choices(status).map(({ name }) => name)];
  if ([...picker.options].map((option) => option.value).join("\n") !== names.join("\n")) {
    // On a phone, show only the last part of each id, if those are unique.
    const short = names.map((name) => name.split("/").findLast(Boolean));
    const labels = innerWidth < PHONE_PIXELS && new Set(short).size === names.length ? short : names;
    picker.replaceChildren(...names.map((name, index) => new Option(labels[index], name)));
  }
  if (chosen && picker.value !== chosen) picker.value = chosen;
}
