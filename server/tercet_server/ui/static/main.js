// The entry point: connects the conversations and the server to the views.

import { Composer } from "./composer.js";
import { Conversation, settingFields } from "./conversation.js";
import { Dictation } from "./dictation.js";
import { byId, ignoreSecondClicks, setText } from "./dom.js";
import { titleOf } from "./format.js";
import { Keys } from "./keys.js";
import { Library } from "./library.js";
import { choose, drawPicker } from "./models.js";
import { Panel } from "./panel.js";
import { historyOf } from "./prompt.js";
import { Replies } from "./replies.js";
import { Requests } from "./requests.js";
import { Server } from "./server.js";
import { defaults, editSettings } from "./settings.js";
import { Sidebar } from "./sidebar.js";
import { Transcript } from "./transcript.js";
import { migrate } from "./transfer.js";

const BANNERS = {
  lost: "The connection to the server was lost. Reconnecting…",
  shutdown: "The server is shutting down. The page will reconnect when it is back.",
  loading: "The model is loading. What you write will go as soon as it is ready.",
  unloaded: "This model is loaded when you send a message, so the first reply takes longer.",
  recovering: "The model's workers are being replaced. Replies will go on in a moment.",
  stuck: "The model's step is taking long.",
};

const blank = () => new Conversation(defaults.get());
let current = blank(); // it joins the library with its first message
let frame = null; // the request for the next redraw of a stream

const keys = new Keys(() => server.poll());
const server = new Server(keys, {
  change: update,
  status(status) {
    if (keys.accepted(status)) showPanel(true);
    requests.refresh(status.admin);
  },
  refused() {
    keys.refused();
    if (keys.admin.get()) server.poll();
    update();
  },
  message: (message) => replies.receive(message),
  lost: (tooLarge) => replies.lose(tooLarge),
});

const library = new Library({
  change: update,
  warn: notify,
  isShown: (conversation) => conversation === current,
  deleted(conversation) {
    replies.stop(conversation);
    if (conversation === current) show(blank());
  },
});

const replies = new Replies(server, library, {
  change: update,
  delta: () => (frame ??= requestAnimationFrame(drawTranscript)),
  end(reply) {
    if (reply.conversation === current.id) setText(byId("announcer"), reply.error?.message ?? reply.text);
    if (server.status) server.poll();
  },
});

const composer = new Composer({
  async send(content, edited) {
    await started;
    const before = edited ? current.pathTo(edited.parent) : current.path;
    const [asked, ...changes] = current.add(before.at(-1)?.id ?? null, { role: "user", ...content });
    changes.push(...current.change({ title: current.title || titleOf(content) }));
    if (library.get(current.id)) library.save(asked, ...changes);
    else library.add([current]);
    setAddress();
    answer(asked, before.at(-1)?.forgotten);
  },
  stop: () => replies.stop(current),
  post: (path, content) => server.post(path, content),
  change: update,
  warn: notify,
});

const dictation = new Dictation({
  upload: (form) => server.post("v1/audio/transcriptions", form),
  text: (text) => composer.insert(text),
  warn: notify,
});

const isRunning = (reply) => replies.isRunning(reply);
const askedBefore = (reply) => current.pathTo(reply.parent).at(-1) ?? reply;
const transcript = new Transcript(server, {
  regenerate: (reply) => answer(askedBefore(reply), reply.forgotten),
  forget(reply) {
    // The older half of the turns that were sent is left out from now on.
    const asked = historyOf(current, reply).filter(({ role }) => role === "user");
    answer(askedBefore(reply), current.path.indexOf(asked[Math.floor(asked.length / 2)]));
  },
  edit(message) {
    composer.edit(message);
    update();
  },
  show: (version) => library.save(...current.show(version)),
  settings: openSettings,
  newChat: () => open(blank()),
});
const sidebar = new Sidebar(library, { change: update, open });
const panel = new Panel();
const requests = new Requests(keys.admin);

function answer(asked, forgotten) {
  notify("");
  setText(byId("announcer"), "");
  replies.start(current, asked, forgotten);
  transcript.follow();
  composer.takeFocus();
}

/** Goes to a conversation, as a step in the browser's history. */
function open(conversation) {
  history.pushState(null, "");
  notify("");
  show(conversation);
  sidebar.fold();
  composer.takeFocus();
}

function show(conversation) {
  if (conversation !== current) composer.leaveEdit();
  current = conversation;
  setText(byId("announcer"), "");
  setAddress();
  update();
  transcript.follow();
}

/** The address names the conversation, so each tab finds its own again after a reload. */
function setAddress() {
  history.replaceState(null, "", `#${library.get(current.id) ? encodeURIComponent(current.id) : "new"}`);
}

function fromAddress() {
  const found = location.hash ? library.all.find(({ id }) => `#${encodeURIComponent(id)}` === location.hash) : library.all[0];
  return found ?? blank();
}

function openSettings() {
  editSettings(current.settings, (settings) => configure(settingFields(settings)));
}

function configure(fields) {
  library.save(...current.change(fields));
  defaults.set(current);
}

function update() {
  const { status, isAnswering, trouble } = server;
  const { name, model, acceptsImages } = choose(status, current);
  replies.dispatch((conversation) => choose(status, conversation));
  composer.draw(Boolean(replies.liveIn(current)), acceptsImages);
  dictation.draw(status);
  sidebar.draw(current, (conversation) => conversation.messages.some(isRunning));
  if (status) drawPicker(status, name);
  if (isAnswering) {
    const shown = model ?? status.models[0];
    panel.draw(shown, trouble === "shutdown" ? "shutting down" : (shown?.state ?? "no model"));
  } else {
    const [state, why] = keys.isMissing ? ["needs a key", ""] : status || trouble ? ["offline", "The server is not answering."] : ["connecting", ""];
    panel.draw(undefined, state);
    requests.clear(why);
  }
  byId("no-key").hidden = !keys.isMissing;
  setText(byId("connection"), keys.isMissing && !status ? "" : banner(name, model));
  setText(byId("unsaved"), library.problem);
  document.title = current.title ? `${current.title} · Tercet` : "Tercet";
  drawTranscript();
}

function drawTranscript() {
  cancelAnimationFrame(frame);
  frame = null;
  transcript.draw(current, isRunning, composer.edited);
}

function banner(name, model) {
  if (server.trouble) return BANNERS[server.trouble];
  if (!server.status) return "";
  if (!model) return "This server has no model that can chat.";
  if (model.error) return `The model has failed: ${model.error}`;
  const isReplaced = library.get(current.id) && current.model && current.model !== name;
  return isReplaced ? `${current.model} is not available. Replies come from ${name}.` : (BANNERS[model.state] ?? "");
}

function notify(text) {
  setText(byId("notice"), text);
}

function showPanel(isOpen) {
  byId("toggle-panel").ariaExpanded = document.body.classList.toggle("panel-open", isOpen);
}

byId("model").onchange = ({ target }) => configure({ model: target.value });
byId("open-settings").onclick = openSettings;
byId("new-chat").onclick = () => open(blank());
byId("toggle-panel").onclick = () => showPanel(!document.body.classList.contains("panel-open"));
addEventListener("hashchange", () => started.then(() => show(fromAddress())));
ignoreSecondClicks();

const started = library.opened.then(async () => {
  const { migrated, warning } = await migrate(library, defaults);
  if (warning) notify(warning);
  show(migrated ?? fromAddress());
  composer.resumeEdit(current);
  update();
  replies.resume();
});
if (keys.isMissing && !keys.admin.get()) keys.ask();
else server.poll();
