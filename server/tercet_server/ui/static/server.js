// The page's link to the server: the chat socket, a poll of the status, and the way back after a drop.

const POLL_MS = 500;
const RETRY_MS = 1000;
const PATIENCE_MS = 8000;
const MOST_MISSES = 3; // polls in a row, with no word on the socket either
const TOO_LARGE = 1009;

export function request(path, key, method = "GET") {
  // A header holds bytes, and the server reads them as UTF-8.
  const bytes = String.fromCharCode(...new TextEncoder().encode(key));
  const headers = key ? { authorization: `Bearer ${bytes}` } : {};
  return fetch(path, { method, headers, cache: "no-store", signal: AbortSignal.timeout(PATIENCE_MS) });
}

/** `on` has `status(status)`, `refused()`, `open()`, `message(message)` and `lost(tooLarge)`. */
export class Server {
  #key;
  #on;
  #socket = null;
  #timer = null;
  #polling = false;
  #misses = 0;

  constructor(key, on) {
    this.#key = key;
    this.#on = on;
    document.addEventListener("visibilitychange", () => this.#timer && this.poll());
  }

  get connected() {
    return this.#socket?.readyState === WebSocket.OPEN;
  }

  send(message) {
    if (this.connected) this.#socket.send(JSON.stringify(message));
  }

  /** Polls now, and from then on. The socket opens only once a poll has passed. */
  async poll() {
    if (this.#polling) return;
    clearTimeout(this.#timer);
    this.#polling = true;
    // A browser hides the socket's pings, so a poll is also what notices a dead network.
    const answer = await request("ui/status", this.#key.get()).catch(() => null);
    const status = answer?.ok ? await answer.json().catch(() => null) : null;
    this.#polling = false;
    if (answer?.status === 401) {
      this.#timer = null;
      return this.#on.refused();
    }
    const pause = document.hidden ? 10 * POLL_MS : status ? POLL_MS : RETRY_MS;
    this.#timer = setTimeout(() => this.poll(), pause);
    this.#misses = status ? 0 : this.#misses + 1;
    if (!status) return this.connected && this.#misses < MOST_MISSES ? undefined : this.#drop(false);
    this.#socket ??= this.#open();
    this.#on.status(status);
  }

  #open() {
    const url = new URL("v1/chat/ws", location.href.replace(/^http/, "ws"));
    const key = this.#key.get();
    // A subprotocol may hold neither of the brackets that this leaves alone.
    const encoded = encodeURIComponent(key).replaceAll("(", "%28").replaceAll(")", "%29");
    const socket = new WebSocket(url, key ? ["tercet", `key.${encoded}`] : []);
    socket.onopen = () => this.#on.open();
    socket.onmessage = (event) => {
      this.#misses = 0;
      this.#on.message(JSON.parse(event.data));
    };
    socket.onclose = (event) => this.#drop(event.code === TOO_LARGE);
    return socket;
  }

  #drop(tooLarge) {
    if (this.#socket) Object.assign(this.#socket, { onopen: null, onmessage: null, onclose: null }).close();
    this.#socket = null;
    this.#on.lost(tooLarge);
  }
}
