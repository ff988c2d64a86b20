// Which replies other tabs are generating. A hidden tab's timers are slowed, so the tab that wants to know asks.

const ASK_MS = 1000;
const ANSWER_MS = 200;
const SILENT_ASKS = 3; // after which a tab counts as gone

/** `running()` gives the ids of this tab's own. */
export class Elsewhere {
  #channel = new BroadcastChannel("tercet.running");
  #name = Math.random();
  #tabs = new Map();
  #running;
  #isGone = false;

  constructor(running, onChange) {
    this.#running = running;
    this.#channel.onmessage = ({ data: { name, ids, asks } }) => {
      if (asks) return this.announce();
      const before = this.#tabs.get(name)?.ids ?? [];
      this.#tabs.set(name, { ids, silences: 0 });
      if (before.join() !== ids.join()) onChange();
    };
    const ask = () => {
      for (const [name, tab] of this.#tabs) if (++tab.silences > SILENT_ASKS && this.#tabs.delete(name)) onChange();
      this.#channel.postMessage({ asks: true });
    };
    ask();
    setInterval(ask, ASK_MS);
    /** Resolves once the other tabs have had time to answer. */
    this.known = new Promise((resolve) => setTimeout(resolve, ANSWER_MS));
    for (const type of ["pagehide", "pageshow"]) addEventListener(type, () => {
      this.#isGone = type === "pagehide";
      this.announce();
    });
  }

  has(reply) {
    return [...this.#tabs.values()].some(({ ids }) => ids.includes(reply.id));
  }

  announce() {
    this.#channel.postMessage({ name: this.#name, ids: this.#isGone ? [] : this.#running() });
  }
}
