// The connection to the server: the chat WebSocket, status polling, and reconnection.

const POLL_MS = 500;
const RETRY_MS = 1000;
const TIMEOUT_MS = 8000;
const MAX_MISSES = 3; // consecutive failed polls, with no socket message between, before the connection counts as lost
const TOO_LARGE = 1009;

export function request(path, key, method = "GET") {
  // A header holds bytes, and the server reads them as UTF-8.
  const bytes = String.fromCharCode(...new TextEncoder().encode(key));
  const headers = key ? { authorization: `Bearer ${bytes}` } : {};
  return fetch(path, { method, headers, cache: "no-store", signal: AbortSignal.timeout(TIMEOUT_MS) });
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

  /** Polls now, and keeps polling. The socket is opened only after a poll succeeds. */
  async poll() {
    if (this.#polling) return;
    clearTimeout(this.#timer);
    this.#polling = true;
    // Browsers do not expose WebSocket pings, so polling is also how a dead network is detected.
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
    if (!status) return this.connected && this.#misses < MAX_MISSES ? undefined : this.#drop(false);
    this.#socket ??= this.#open();
    this.#on.status(status);
  }

  #open() {
    const url = new URL("v1/chat/ws", location.href.replace(/^http/, "ws"));
    const key = this.#key.get();
    // encodeURIComponent does not escape parentheses, which are not allowed in a subprotocol name.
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
