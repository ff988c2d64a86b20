// The connection to the server: the chat WebSocket, status polling, and reconnection.

const POLL_MS = 500;
const RETRY_MS = 1000;
const LATE_MS = 3000; // after which the last status no longer counts as live
const TIMEOUT_MS = 8000;
const POST_TIMEOUT_MS = 30000;
const MAX_MISSES = 3; // consecutive failed polls, with no socket message between, before the connection counts as lost
const GOING_AWAY = 1001;
const TOO_LARGE = 1009;

/** Resolves to `{ status, body }`. Both are undefined if there is no answer. */
export async function request(path, key, method = "GET", content = undefined) {
  // A header holds bytes, and the server reads them as UTF-8.
  const bytes = String.fromCharCode(...new TextEncoder().encode(key));
  const headers = key ? { authorization: `Bearer ${bytes}` } : {};
  const isForm = content instanceof FormData; // a recording, whose model may first have to load
  const signal = isForm ? null : AbortSignal.timeout(content ? POST_TIMEOUT_MS : TIMEOUT_MS);
  const body = isForm || content instanceof Blob ? content : JSON.stringify(content);
  const answer = await fetch(path, { method, headers, body, cache: "no-store", signal }).catch(() => null);
  return { status: answer?.status, body: await answer?.json().catch(() => undefined) };
}

export const causeOf = (body) => body?.error?.message ?? "the server did not answer";

/** `keys` has `api` and `admin`. `on` has `change()`, `status(status)`, `refused()`, `message(message)` and `lost(tooLarge)`. */
export class Server {
  /** The latest /ui/status, or null while the server is unreachable. */
  status = null;
  /** Whether the last poll was answered in time. */
  isAnswering = false;
  /** Null, "lost" or "shutdown". The first cause stays until the server is back, so that the notice does not flap. */
  trouble = null;
  #keys;
  #on;
  #socket = null;
  #timer = null;
  #polling = false;
  #misses = 0;
  #troubles = 0;

  constructor(keys, on) {
    this.#keys = keys;
    this.#on = on;
    document.addEventListener("visibilitychange", () => this.#timer && this.poll());
  }

  get connected() {
    return this.#socket?.readyState === WebSocket.OPEN;
  }

  /** Whether it takes new requests. */
  get ready() {
    return this.connected && !this.trouble;
  }

  send(message) {
    if (this.connected) this.#socket.send(JSON.stringify(message));
  }

  post(path, content) {
    return request(path, this.#keys.api.get(), "POST", content);
  }

  /** Polls now, and keeps polling until a key is refused. The socket is opened only after a poll succeeds. */
  async poll() {
    if (this.#polling) return;
    clearTimeout(this.#timer);
    this.#polling = true;
    const [key, troubles] = [this.#key, this.#troubles];
    const late = setTimeout(() => this.#setAnswering(false), LATE_MS);
    // Browsers do not expose WebSocket pings, so polling is also how a dead network is detected.
    const answer = await request("ui/status", key);
    clearTimeout(late);
    this.#polling = false;
    if (key !== this.#key) return this.poll();
    if (answer.status === 401) {
      this.#timer = null;
      this.#goOffline(this.trouble);
      return this.#on.refused();
    }
    const status = answer.status === 200 && answer.body;
    this.#timer = setTimeout(() => this.poll(), document.hidden ? 10 * POLL_MS : status ? POLL_MS : RETRY_MS);
    this.#misses = status ? 0 : this.#misses + 1;
    if (!status) return this.connected && this.#misses < MAX_MISSES ? this.#setAnswering(false) : this.#goOffline(this.trouble ?? "lost");
    if (troubles === this.#troubles) this.#accept(status); // else it is from before the trouble
  }

  get #key() {
    return this.#keys.api.get() || this.#keys.admin.get();
  }

  #accept(status) {
    this.status = status;
    if (status.draining) this.trouble = "shutdown";
    else if (status.admin_only || this.connected) this.trouble = null;
    else this.#socket ??= this.#open();
    this.#on.status(status);
    this.#setAnswering(true);
  }

  #setAnswering(isAnswering) {
    this.isAnswering = isAnswering;
    this.#on.change();
  }

  #open() {
    const url = new URL("v1/chat/ws", location.href.replace(/^http/, "ws"));
    const key = this.#keys.api.get();
    // encodeURIComponent does not escape parentheses, which are not allowed in a subprotocol name.
    const encoded = encodeURIComponent(key).replaceAll("(", "%28").replaceAll(")", "%29");
    const socket = new WebSocket(url, key ? ["tercet", `key.${encoded}`] : []);
    socket.onopen = () => {
      this.trouble = null;
      this.post("ui/markdown", { text: "" }); // the renderer takes a second to start, so start it before the first reply
      this.#on.change();
    };
    socket.onmessage = (event) => {
      const message = JSON.parse(event.data);
      this.#misses = 0;
      if (message.error?.code === "shutting_down") this.#report("shutdown");
      this.#on.message(message);
    };
    socket.onclose = ({ code }) => this.#drop(this.trouble ?? (code === GOING_AWAY ? "shutdown" : "lost"), code === TOO_LARGE);
    return socket;
  }

  #report(trouble) {
    this.trouble = trouble;
    this.#troubles++;
  }

  #goOffline(trouble) {
    [this.status, this.isAnswering] = [null, false];
    this.#drop(trouble);
  }

  /** The status stays, as a server that is finishing other clients' replies closes the socket but still answers. */
  #drop(trouble, tooLarge = false) {
    if (this.#socket) Object.assign(this.#socket, { onopen: null, onmessage: null, onclose: null }).close();
    this.#socket = null;
    this.#report(trouble);
    this.#on.lost(tooLarge);
    this.#on.change();
  }
}
