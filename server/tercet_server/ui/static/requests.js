// The list of all clients' active requests, with Cancel buttons. It needs the admin key.

import { button, byId, element, setText } from "./dom.js";
import { causeOf, request } from "./server.js";

const MAX_SHOWN = 100;

export class Requests {
  #key;
  #rows = new Map(); // kept between polls, so that a button does not lose its focus or a click
  #problem = byId("cancel-problem");
  #fetching = false;
  #refused = false;

  constructor(key) {
    this.#key = key;
    byId("admin").onsubmit = (event) => {
      event.preventDefault();
      this.#key.set(byId("admin-key").value.trim());
      event.target.reset();
      this.refresh(true);
    };
  }

  async refresh(adminIsOn) {
    byId("admin").hidden = !adminIsOn || Boolean(this.#key.get());
    if (!adminIsOn) return this.#draw([], "Start the server with --admin-key to list and cancel them.");
    if (!this.#key.get()) return this.#draw([], this.#refused ? "That is not the admin key." : "");
    if (this.#fetching) return;
    this.#fetching = true;
    const { status, body } = await request("admin/requests", this.#key.get());
    const data = body?.data;
    this.#fetching = false;
    if ((this.#refused = status === 401)) this.#key.set("");
    if (!data) return this.#draw([], "");
    const more = data.length > MAX_SHOWN ? `The oldest ${MAX_SHOWN} of ${data.length}.` : "";
    this.#draw(data.slice(0, MAX_SHOWN), data.length ? more : "None right now.");
  }

  /** Drops the list, which would be out of date. */
  clear(why) {
    byId("admin").hidden = true;
    this.#draw([], why);
  }

  #draw(live, note) {
    setText(byId("admin-note"), note);
    if (note && !live.length) setText(this.#problem, "");
    for (const [id, row] of this.#rows) {
      if (live.some((each) => each.id === id)) continue;
      row.remove();
      this.#rows.delete(id);
    }
    for (const { id, model, state, prompt_tokens, completion_tokens, blocks, age_seconds } of live) {
      if (!this.#rows.has(id)) this.#rows.set(id, byId("requests").appendChild(this.#row(id, model)));
      const [title, detail] = this.#rows.get(id).children;
      setText(title, `${id.slice(0, 8)} · ${state} · ${Math.round(age_seconds)} s`);
      setText(detail, `${prompt_tokens} + ${completion_tokens} tokens · ${blocks} blocks`);
    }
  }

  #row(id, model) {
    const cancel = async () => {
      const { status, body } = await request(`admin/requests/${id}`, this.#key.get(), "DELETE");
      this.#problem.textContent = status === 200 ? "" : `Request ${id.slice(0, 8)} was not cancelled: ${causeOf(body)}`;
    };
    return element("li", { title: model ?? "" }, element("span"), element("span", { className: "quiet" }),
      button("Cancel", cancel, { ariaLabel: `Cancel request ${id.slice(0, 8)}` }));
  }
}
