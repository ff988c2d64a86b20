// The settings dialog, and the model and settings that a new chat starts with.

import { byId } from "./dom.js";
import { attempt, lastingValue } from "./storage.js";

const saved = lastingValue("tercet.defaults");

/** The ones that were last chosen. */
export const defaults = {
  get: () => ({ settings: { temperature: "0.5" }, ...attempt(() => JSON.parse(saved.get())) }),
  set: ({ model, settings }) => saved.set(JSON.stringify({ model, settings })),
};

/** Calls `done` with the settings that were changed, unless the user cancels. */
export function editSettings(settings, done) {
  const dialog = byId("settings");
  const form = dialog.firstElementChild;
  for (const field of form.elements) if (field.name) field.value = settings[field.name] ?? "";
  const before = new FormData(form);
  form.onsubmit = () => done(Object.fromEntries([...new FormData(form)].filter(([name, value]) => value !== before.get(name))));
  byId("cancel-settings").onclick = () => dialog.close();
  dialog.showModal();
}
