// The entry point: connects the conversation and the server to the views.

import { Composer } from "./composer.js";
import { Conversation } from "./conversation.js";
import { byId, setText } from "./dom.js";
import { Panel } from "./panel.js";
import { Requests } from "./requests.js";
import { Server } from "./server.js";
import { tabValue } from "./storage.js";
import { Transcript } from "./transcript.js";

const FRAME_MS = 16;
const PHONE_PIXELS = 600;
const BANNERS = {
  loading: "The model is loading. What you write will go as soon as it is ready.",
  recovering: "The model's workers are being replaced. Replies will go on in a moment.",
  stuck: "The model's step is taking long.",
};

const apiKey = tabValue("tercet.api-key");
let status = null; // the latest /ui/status, or null while the server is unreachable
let dropped = false;
let redraw = null; // the timer for the next transcript redraw
let drawingMs = 0;
let cleared = []; // the turns that Undo brings back

const server = new Server(apiKey, {
  status(latest) {
    status = latest;
    requests.refresh(latest.admin);
    update();
  },
  refused: askForKey,
  open() {
    if (dropped) notify("Reconnected.");
    dropped = false;
    update();
  },
  message: (message) => conversation.receive(message),
  lost(tooLarge) {
    [status, dropped] = [null, true];
    notify("");
    conversation.lose(tooLarge);
    update();
  },
});

const conversation = new Conversation(server, {
  change: update,
  warn: notify,
  end(reply) {
    setText(byId("announcer"), reply.error?.message ?? reply.text);
    if (status) server.poll();
  },
});

const composer = new Composer({
  send(text, images) {
    notify("");
    setText(byId("announcer"), "");
    byId("cleared").hidden = true;
    conversation.ask(text, images);
  },
  stop: () => conversation.stop(),
  warn: notify,
});

// These actions remove the button that was pressed, so move the focus to the message box.
const thenFocusComposer = (action) => () => {
  action();
  composer.focus();
};

const transcript = new Transcript({
  regenerate: thenFocusComposer(() => conversation.regenerate()),
  forget: thenFocusComposer(() => conversation.forget()),
  clear: thenFocusComposer(startOver),
  edit: thenFocusComposer(() => {
    const { text, images } = conversation.takeBack();
    composer.fill(text, images);
  }),
});
const panel = new Panel();
const requests = new Requests();

/** The model picker's entries: one per name (base or LoRA adapter) of each chat model or model not yet loaded. */
function choices() {
  const models = (status?.models ?? []).filter((model) => model.capabilities?.includes("chat") ?? true);
  const working = models.filter((model) => model.state !== "failed");
  return (working.length ? working : models).flatMap((model) => model.names.map((name) => ({ name, model })));
}

function update() {
  const offered = choices();
  const { name, model } = offered.find((each) => each.name === conversation.chat.model) ?? offered[0] ?? {};
  const acceptsImages = Boolean(model?.capabilities?.includes("images"));
  if (status && model?.state !== "loading") conversation.dispatch(name, acceptsImages);
  composer.draw(conversation.busy, acceptsImages);
  panel.draw(model ?? status?.models[0], status ? "no model" : dropped ? "offline" : "connecting");
  if (status) drawPicker(offered.map((each) => each.name), name);
  setText(byId("connection"), banner(model));
  // Throttle redraws while streaming, so that the page stays responsive to a click on Stop.
  if (conversation.streaming) redraw ??= setTimeout(drawTranscript, FRAME_MS + 3 * drawingMs);
  else drawTranscript();
}

function drawTranscript() {
  clearTimeout(redraw);
  redraw = null;
  const began = performance.now();
  transcript.draw(conversation.chat.turns, conversation.canForget);
  drawingMs = performance.now() - began;
}

function banner(model) {
  if (dropped) return "The connection to the server was lost. Reconnecting…";
  if (status && !model) return "This server has no model that can chat.";
  return model?.error ? `The model has failed: ${model.error}` : (BANNERS[model?.state] ?? "");
}

function drawPicker(names, chosen) {
  const picker = byId("model");
  if (picker.value && chosen && !names.includes(picker.value)) notify(`${picker.value} has gone. Replies now come from ${chosen}.`);
  if ([...picker.options].map((option) => option.value).join("\n") !== names.join("\n")) {
    // On a phone, show only the last part of each id, if those are unique.
    const short = names.map((name) => name.split("/").findLast(Boolean));
    const labels = innerWidth < PHONE_PIXELS && new Set(short).size === names.length ? short : names;
    picker.replaceChildren(...names.map((name, index) => new Option(labels[index], name)));
  }
  if (chosen && picker.value !== chosen) picker.value = chosen;
}

function notify(text) {
  setText(byId("notice"), text);
}

function startOver() {
  if (!conversation.chat.turns.length) return;
  cleared = conversation.clear();
  byId("cleared").hidden = false;
}

function askForKey() {
  setText(byId("key-note"), apiKey.get() ? "The server did not accept that key." : "It is kept until you close this tab.");
  byId("sign-in").showModal();
}

byId("sign-in").onclose = ({ target }) => {
  const form = target.firstElementChild;
  const key = form.elements.key.value.trim();
  form.reset();
  if (!key) return askForKey();
  apiKey.set(key);
  server.poll();
};

const settings = byId("settings").firstElementChild;
byId("open-settings").onclick = () => {
  for (const field of settings.elements) if (field.name) field.value = conversation.chat.settings[field.name] ?? "";
  byId("settings").showModal();
};
byId("settings").onclose = () => {
  for (const field of settings.elements) {
    if (field.name && field.checkValidity()) conversation.chat.settings[field.name] = field.value;
  }
  conversation.save();
};

byId("model").onchange = ({ target }) => {
  conversation.chat.model = target.value;
  conversation.save();
};
byId("undo").onclick = thenFocusComposer(() => {
  conversation.putBack(cleared.splice(0));
  byId("cleared").hidden = true;
});
byId("new-chat").onclick = thenFocusComposer(startOver);
byId("toggle-panel").onclick = ({ target }) => (target.ariaExpanded = document.body.classList.toggle("panel-open"));

update();
if ("keyed" in document.body.dataset && !apiKey.get()) askForKey();
else server.poll();
