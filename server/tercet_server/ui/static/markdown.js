// Shows a text as Markdown, which the server renders. What is not rendered yet is shown as it is, so a
// stream never waits for the server, and a text that the server cannot render is still all there.

import { copyButton, element, setText } from "./dom.js";

const PAUSE_MS = 150; // at least, between two renderings of a stream
const OPEN_BLOCKS = 2; // more text can change the last block, or join it to the one before
const TEXT_HOLDERS = "p, ul, ol, li, blockquote, figure, pre, pre > code, h3, h4, h5, h6";

// The only place where a string is parsed as HTML. The server has sanitized it.
const rules = { createHTML: (html) => html };
const policy = globalThis.trustedTypes?.createPolicy("markdown", rules) ?? rules;

export class MarkdownView {
  node = element("div", { className: "prose" });
  #server;
  #text = "";
  #ended = false;
  #rendered = { source: "", ended: false };
  #closed = { blocks: 0, characters: 0 }; // what a stream need not send again
  #rest = element("span", { className: "unrendered" });
  #fetching = false;
  #pause = null;
  #refused = false;

  constructor(server) {
    this.#server = server;
  }

  /** Each `text` continues the one before. */
  draw(text, ended) {
    this.#ended = ended;
    if (text !== this.#text) {
      this.#text = text;
      this.#drawRest();
    }
    this.#render();
  }

  #drawRest() {
    const rest = this.#text.slice(this.#rendered.source.length).trimEnd();
    if (!rest) return this.#rest.remove();
    setText(this.#rest, rest);
    if (this.#rest.parentNode) return;
    let holder = this.node;
    const endsInFence = this.#rendered.source.endsWith("```");
    for (let last; !endsInFence && (last = lastNode(holder))?.matches?.(TEXT_HOLDERS); ) holder = last;
    holder.append(this.#rest);
  }

  async #render() {
    const [source, ended] = [this.#text.trimEnd(), this.#ended];
    const isCurrent = source.length === this.#rendered.source.length && ended === this.#rendered.ended;
    if (!source || isCurrent || this.#fetching || this.#refused || (this.#pause && !ended) || !this.#server.connected) return;
    // At the end the whole text is rendered once more, as a link may be defined far from its use.
    const from = ended ? { blocks: 0, characters: 0 } : this.#closed;
    const [text, began] = [source.slice(from.characters), performance.now()];
    this.#fetching = true;
    const { status, body } = await this.#server.post("ui/markdown", { text });
    this.#fetching = false;
    this.#refused = [400, 413, 422].includes(status); // it is over a limit, and will stay so
    if (body?.blocks) {
      this.#drawBlocks(from, text, body.blocks);
      this.#rendered = { source, ended };
      this.#drawRest();
    }
    // The longer it took, the longer the pause, so that one long block does not keep either side busy.
    clearTimeout(this.#pause);
    this.#pause = setTimeout(() => {
      this.#pause = null;
      this.#render();
    }, Math.min(Math.max(PAUSE_MS, 4 * (performance.now() - began)), 20 * PAUSE_MS));
    if (body?.blocks && this.#ended) this.#render();
  }

  #drawBlocks(from, text, blocks) {
    this.#rest.remove();
    const template = element("template", { innerHTML: policy.createHTML(blocks.map(({ html }) => html).join("")) });
    for (const caption of template.content.querySelectorAll("figcaption")) {
      caption.append(copyButton((pressed) => pressed.closest("figure").querySelector("code").textContent));
    }
    patchChildren(this.node, [...template.content.childNodes], from.blocks);
    const closed = Math.max(blocks.length - OPEN_BLOCKS, 0);
    const lines = text.split(/(?<=\n|\r(?!\n))/).slice(0, closed && blocks[closed].line);
    this.#closed = { blocks: from.blocks + closed, characters: from.characters + lines.join("").length };
  }
}

const lastNode = (parent) => [...parent.childNodes].findLast((node) => node.data !== "\n");

/** Updates in place where possible, so that clicks and selections survive streaming. */
function patchChildren(parent, wanted, from = 0) {
  const drawn = [...parent.childNodes].slice(from);
  for (const extra of drawn.slice(wanted.length)) extra.remove();
  wanted.forEach((fresh, index) => (drawn[index] ? patch(drawn[index], fresh) : parent.append(fresh)));
}

function patch(node, fresh) {
  if (node.isEqualNode(fresh) || (node.nodeName === "BUTTON" && fresh.nodeName === "BUTTON")) return;
  if (node instanceof Text && fresh instanceof Text && fresh.data.startsWith(node.data)) node.appendData(fresh.data.slice(node.length));
  else if (node.cloneNode().isEqualNode(fresh.cloneNode())) patchChildren(node, [...fresh.childNodes]);
  else node.replaceWith(fresh);
}
