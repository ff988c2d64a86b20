// Renders the conversation. Each turn is two <article> elements: the user's message and the reply.

import { button, byId, copyButton, element, setText } from "./dom.js";
import { drawMarkdown } from "./markdown.js";

const NEAR_END_PIXELS = 4;
const TOO_LONG_CODES = ["context_length_exceeded", "request_too_large"];
const ENDINGS = {
  cancelled: "Stopped",
  interrupted: "Not finished",
  length: "Cut at the limit on tokens",
  deadline: "Cut at the server's deadline",
  repetition: "Cut, as it only repeated itself",
};

/** `actions` has `regenerate`, `forget`, `edit` and `clear`. */
export class Transcript {
  #actions;
  #views = [];
  #autoScroll = true; // until the user scrolls up

  constructor(actions) {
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

  draw(turns, canForget) {
    if (turns.length > this.#views.length) this.#autoScroll = true;
    const changed = this.#views.findIndex((view, index) => view.turn !== turns[index]);
    for (const view of changed < 0 ? [] : this.#views.splice(changed)) view.node.remove();
    for (const turn of turns.slice(this.#views.length)) this.#views.push(new TurnView(turn, this.#actions));
    for (const view of this.#views) view.draw(view.turn === turns.at(-1), canForget);
    byId("welcome").hidden = turns.length > 0;
  }
}

class TurnView {
  #actions;
  #drawn = {};
  #reasoningText = element("div", { className: "prose" });
  #reasoning = element("details", { className: "reasoning" }, element("summary", {}, "Reasoning"), this.#reasoningText);
  #answer = element("div", { className: "prose" });
  #problem = element("p", { className: "problem" });
  #footer = element("footer");
  #reply = element("article", { className: "reply", ariaLabel: "Assistant" }, this.#reasoning, this.#answer, this.#problem, this.#footer);

  constructor(turn, actions) {
    this.turn = turn;
    this.#actions = actions;
    const images = turn.images.map((src, index) => element("img", { src, alt: `Attached image ${index + 1}` }));
    const asked = element("article", { className: "asked", ariaLabel: "You" }, images, turn.text && element("p", {}, turn.text));
    this.node = byId("log").appendChild(element("div", { className: "turn" }, asked, this.#reply));
  }

  draw(isLast, canForget) {
    const { reply, forgotten } = this.turn;
    const thinking = !reply.end && !reply.text;
    if (this.#changed("text", reply.text)) drawMarkdown(this.#answer, reply.text);
    if (this.#changed("reasoning", reply.reasoning)) drawMarkdown(this.#reasoningText, reply.reasoning);
    // Toggle only when thinking starts or ends, so that the user's own toggling is not undone.
    if (this.#changed("thinking", thinking)) this.#reasoning.open = thinking;
    if (!this.#changed("ending", [reply.end, reply.tokens, reply.error?.message, !reply.reasoning, isLast, forgotten].join())) return;
    this.#reasoning.hidden = !reply.reasoning;
    this.#reply.ariaBusy = !reply.end;
    this.node.classList.toggle("forgotten", Boolean(forgotten));
    setText(this.#problem, reply.error?.message ?? (reply.reason === "context" ? "The context is full." : ""));
    const buttons = reply.end ? this.#buttons(reply, isLast, canForget) : [];
    this.#footer.replaceChildren(...buttons, element("span", { title: reply.model ?? "" }, notesOn(this.turn)));
  }

  #changed(name, value) {
    const changed = this.#drawn[name] !== value;
    this.#drawn[name] = value;
    return changed;
  }

  #buttons(reply, isLast, canForget) {
    const full = reply.reason === "context" || TOO_LONG_CODES.includes(reply.error?.code);
    const { regenerate, forget, edit, clear } = this.#actions;
    const offers = [
      full && canForget && ["Forget the oldest turns and retry", forget],
      !(full && reply.error) && [reply.error ? "Try again" : "Regenerate", regenerate],
      ["Edit", edit],
      full && ["Start over", clear],
    ];
    const className = reply.error || full ? "" : "small";
    const offered = isLast ? offers.filter(Boolean).map((offer) => button(...offer, { className })) : [];
    return reply.text ? [...offered, copyButton(() => reply.text)] : offered;
  }
}

function notesOn({ reply, forgotten }) {
  const notes = [
    reply.reason !== "context" && (ENDINGS[reply.reason] ?? ENDINGS[reply.end]),
    reply.tokens && `${reply.tokens} ${reply.tokens > 1 ? "tokens" : "token"}`,
    reply.rate && `${reply.rate.toFixed(1)} tokens/s`,
    reply.wait && `first in ${reply.wait.toFixed(2)} s`,
    reply.blind && "this model does not see the images",
    forgotten && "no longer sent to the model",
  ];
  return notes.filter(Boolean).join(" · ");
}
