// Renders the conversation. Each message is an <article>.

import { button, byId, copyButton, element, iconButton, setText } from "./dom.js";
import { MarkdownView } from "./markdown.js";
import { historyOf, isTooLong } from "./prompt.js";

const NEAR_END_PIXELS = 4;
const ENDINGS = {
  cancelled: "Stopped",
  operator: "Cancelled by the server's operator",
  interrupted: "Not finished",
  length: "Cut at the limit on tokens",
  deadline: "Cut at the server's deadline",
  repetition: "Cut, as it only repeated itself",
};

/** `actions` has `regenerate`, `forget`, `edit` and `show`, which take a message, and `settings` and `newChat`. */
export class Transcript {
  #server;
  #actions;
  #views = [];
  #autoScroll = true; // until the user scrolls up

  constructor(server, actions) {
    this.#server = server;
    this.#actions = actions;
    const scroller = byId("scroller");
    let last = { top: 0, bottom: 0 };
    scroller.onscroll = () => {
      const now = { top: scroller.scrollTop, bottom: scroller.scrollTop + scroller.clientHeight };
      // Scrolling moves both edges of the viewport. A resize, as when a long message is sent, moves only one.
      const wentUp = now.top < last.top && now.bottom < last.bottom - 1;
      this.#autoScroll = scroller.scrollHeight - now.bottom < NEAR_END_PIXELS || (this.#autoScroll && !wentUp);
      last = now;
    };
    // Stay at the bottom on any resize: more text, an image that loads, or a phone's keyboard.
    const observer = new ResizeObserver(() => this.#autoScroll && (scroller.scrollTop = scroller.scrollHeight));
    for (const box of [scroller, byId("log")]) observer.observe(box);
  }

  /** Goes to the end, and stays there. */
  follow() {
    this.#autoScroll = true;
    byId("scroller").scrollTop = byId("scroller").scrollHeight;
  }

  /** `isRunning(reply)` says whether it is being generated. `edited` is the message in the message box, if any. */
  draw(conversation, isRunning, edited) {
    const { path } = conversation;
    const changed = this.#views.findIndex((view, index) => view.message !== path[index]);
    const removed = changed < 0 ? [] : this.#views.splice(changed);
    const pressed = removed[0]?.node.querySelector(".versions :focus")?.ariaLabel;
    for (const view of removed) view.node.remove();
    for (const message of path.slice(this.#views.length)) {
      const view = message.role === "user" ? new AskedView(message, this.#actions) : new ReplyView(message, this.#actions, this.#server);
      this.#views.push(view);
      byId("log").append(view.node);
    }
    // The newest first, as those are in view, and the server renders them in this order.
    for (const [index, view] of [...this.#views.entries()].reverse()) {
      const isForgotten = index < path.at(-1).forgotten;
      view.node.classList.toggle("forgotten", isForgotten);
      view.node.classList.toggle("edited", view.message === edited);
      view.draw(conversation, { isLive: isRunning(view.message), isLast: index === path.length - 1, isForgotten });
    }
    // Another version has replaced the button that was pressed, so give the focus to its twin.
    const arrows = [...((pressed && this.#views[changed]?.node.querySelectorAll(".versions :enabled")) || [])];
    (arrows.find((arrow) => arrow.ariaLabel === pressed) ?? arrows[0])?.focus();
    byId("welcome").hidden = path.length > 0;
  }
}

class MessageView {
  footer = element("footer");
  #drawn = {};

  constructor(message, actions) {
    this.message = message;
    this.actions = actions;
  }

  changed(name, value) {
    const changed = this.#drawn[name] !== value;
    this.#drawn[name] = value;
    return changed;
  }

  versionPicker(versions) {
    const at = versions.indexOf(this.message);
    const arrow = (icon, label, other) => iconButton(icon, label, () => this.actions.show(other), { disabled: !other });
    return versions.length < 2 ? [] : [element("span", { className: "versions" },
      arrow("left", "Previous version", versions[at - 1]), `${at + 1} / ${versions.length}`, arrow("right", "Next version", versions[at + 1]))];
  }
}

class AskedView extends MessageView {
  constructor(message, actions) {
    super(message, actions);
    const images = (message.images ?? []).map((src, index) => element("img", { src, alt: `Attached image ${index + 1}` }));
    const files = (message.files ?? []).map(({ name, text }) => element("details", {}, element("summary", {}, name), element("pre", { tabIndex: 0 }, text)));
    const bubble = element("div", { className: "bubble" }, images, files, message.text && element("p", {}, message.text));
    this.node = element("article", { className: "asked", ariaLabel: "You" }, bubble, this.footer);
  }

  draw(conversation) {
    const versions = conversation.versionsOf(this.message);
    if (!this.changed("versions", versions.length)) return;
    this.footer.replaceChildren(...this.versionPicker(versions), iconButton("pencil", "Edit", () => this.actions.edit(this.message)));
  }
}

class ReplyView extends MessageView {
  #thoughts;
  #answer;
  #reasoning;
  #problem = element("p", { className: "problem" });

  constructor(message, actions, server) {
    super(message, actions);
    [this.#thoughts, this.#answer] = [new MarkdownView(server), new MarkdownView(server)];
    this.#reasoning = element("details", { className: "reasoning" }, element("summary", {}, "Reasoning"), this.#thoughts.node);
    this.node = element("article", { className: "reply", ariaLabel: "Assistant" }, this.#reasoning, this.#answer.node, this.#problem, this.footer);
  }

  draw(conversation, { isLive, isLast, isForgotten }) {
    const reply = this.message;
    const thinking = isLive && !reply.text;
    this.#answer.draw(reply.text, Boolean(reply.end));
    this.#thoughts.draw(reply.reasoning ?? "", Boolean(reply.end || reply.text));
    // Toggle only when thinking starts or ends, so that the user's own toggling is not undone.
    if (this.changed("thinking", thinking)) this.#reasoning.open = thinking;
    const versions = conversation.versionsOf(reply);
    const state = [reply.end, reply.tokens, reply.model, !reply.reasoning, !reply.text, versions.length, isLive, isLast, isForgotten];
    if (!this.changed("state", state.join())) return;
    this.#reasoning.hidden = !reply.reasoning;
    this.node.ariaBusy = isLive;
    setText(this.#problem, reply.error?.message ?? (reply.reason === "context" ? "The context is full." : ""));
    const notes = element("span", { title: reply.model ?? "" }, isLive ? "" : notesOn(reply, isForgotten));
    this.footer.replaceChildren(...this.versionPicker(versions), ...(isLive ? [] : this.#buttons(conversation, isLast)), notes);
  }

  #buttons(conversation, isLast) {
    const reply = this.message;
    const { regenerate, forget, settings, newChat } = this.actions;
    const culprit = reply.error?.culprit;
    const full = isLast && !culprit && (reply.reason === "context" || isTooLong(reply.error));
    const offers = [
      full && historyOf(conversation, reply).length > 1 && ["Forget the oldest turns and retry", forget],
      isLast && ["system", "both"].includes(culprit) && ["Change the system prompt", settings],
      [reply.error ? "Try again" : "Regenerate", regenerate],
      full && ["Start over", newChat],
    ];
    const className = isLast && (reply.error || full) ? "" : "small";
    const offered = offers.filter(Boolean).map(([label, action]) => button(label, () => action(reply), { className }));
    return reply.text ? [...offered, copyButton(() => reply.text)] : offered;
  }
}

function notesOn(reply, isForgotten) {
  const notes = [
    reply.reason !== "context" && (ENDINGS[reply.reason] ?? ENDINGS[reply.end ?? "interrupted"]),
    reply.tokens && `${reply.tokens} ${reply.tokens > 1 ? "tokens" : "token"}`,
    reply.rate && `${reply.rate.toFixed(1)} tokens/s`,
    reply.wait && `first in ${reply.wait.toFixed(2)} s`,
    reply.blind && "this model does not see the images",
    isForgotten && "no longer sent to the model",
  ];
  return notes.filter(Boolean).join(" · ");
}
