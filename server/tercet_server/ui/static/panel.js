// The status panel: one model's KV blocks, queue, throughput and latency.

import { byId, element, setText, svg } from "./dom.js";

const WINDOW_MS = 60000;
const MIN_INTERVAL_MS = 400; // a rate over less time would be mostly noise
const [WIDTH, HEIGHT] = [240, 36];
const count = (value) => (value == null ? "–" : Math.round(value).toLocaleString());

function meanMilliseconds(now, before) {
  const seen = now.count - before.count;
  return seen > 0 ? (1000 * (now.sum - before.sum)) / seen : null;
}

// Each takes two consecutive statuses and the seconds between them, and returns null if there is no data.
const SERIES = {
  "Blocks held": (now) => now.statistics.blocks_held,
  "Tokens a second": (now, before, seconds) => (now.statistics.generated_tokens - before.statistics.generated_tokens) / seconds,
  "First token, ms": (now, before) => meanMilliseconds(now.first_token, before.first_token),
  "Between tokens, ms": (now, before) => meanMilliseconds(now.token_gap, before.token_gap),
};

export class Panel {
  #charts = Object.entries(SERIES).map(([name, measure]) => new Chart(name, measure));
  #last = null;

  /** `model` is undefined if there is none, or if its figures would be out of date. */
  draw(model, state) {
    setText(byId("state"), state);
    byId("state").dataset.state = state;
    const { blocks_total: total, blocks_held: held, blocks_cached: cached, running, waiting } = model?.statistics ?? {};
    const free = total == null ? null : total - held - cached;
    for (const [id, value] of Object.entries({ held, cached, free, running, waiting })) setText(byId(id), count(value));
    for (const [id, blocks] of [["held-bar", held], ["cached-bar", cached]]) {
      byId(id).style.width = blocks ? `max(4px, ${(100 * blocks) / total}%)` : "0";
    }
    const time = performance.now();
    const due = !this.#last || (model !== this.#last.model && time > this.#last.time + MIN_INTERVAL_MS);
    if (model?.statistics && due) this.#plot(model, time);
    if (!model?.statistics) for (const chart of this.#charts) chart.blank();
  }

  #plot(model, time) {
    const last = this.#last;
    this.#last = { model, time };
    // Counters reset when the server restarts or another model is selected.
    const sameSeries = last?.model.names[0] === model.names[0] && last.model.statistics.steps <= model.statistics.steps;
    for (const chart of this.#charts) {
      if (sameSeries) chart.add(time, model, last.model, (time - last.time) / 1000);
      else chart.clear();
    }
  }
}

class Chart {
  #measure;
  #points = [];
  #value = element("span", { className: "value" });
  #peak = element("span", { className: "peak" });
  #path = svg("path", {});

  constructor(name, measure) {
    this.#measure = measure;
    const plot = svg("svg", { viewBox: `0 -3 ${WIDTH + 2} ${HEIGHT + 6}`, preserveAspectRatio: "none", "aria-hidden": true });
    plot.append(this.#path);
    const caption = element("figcaption", {}, element("span", {}, name), this.#peak, this.#value);
    byId("charts").append(element("figure", { className: "chart" }, caption, plot));
    this.clear();
  }

  clear() {
    this.#points = [];
    this.#draw(0);
  }

  /** The line comes back with the next point, as one late answer should not cost a minute's history. */
  blank() {
    this.#path.removeAttribute("d");
    setText(this.#value, count(null));
    setText(this.#peak, "");
  }

  add(time, ...statuses) {
    this.#points = [...this.#points.filter(([then]) => then > time - WINDOW_MS), [time, this.#measure(...statuses)]];
    this.#draw(time);
  }

  #draw(now) {
    const values = this.#points.map(([, value]) => value).filter((value) => value !== null);
    const peak = Math.max(0, ...values);
    // The line has a gap where there is no data. An isolated point is drawn as a short dash.
    const moves = this.#points.map(([time, value], index) => {
      if (value === null) return "";
      const at = `${WIDTH * (1 - (now - time) / WINDOW_MS)} ${HEIGHT * (1 - value / (peak || 1))}`;
      return this.#points[index - 1]?.[1] == null ? `M${at}m-2 0h2` : `L${at}`;
    });
    this.#path.setAttribute("d", moves.join(""));
    setText(this.#value, count(values.at(-1)));
    setText(this.#peak, peak ? `peak ${count(peak)}` : "");
  }
}
