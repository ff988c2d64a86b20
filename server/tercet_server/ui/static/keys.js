// The API key and the admin key, and the dialog that asks for one.

import { byId, setText } from "./dom.js";
import { tabValue } from "./storage.js";

const NOTE = "It is kept until you close this tab. The admin key opens only the status panel.";

export class Keys {
  api = tabValue("tercet.api-key");
  admin = tabValue("tercet.admin-key");
  /** Whether the server needs an API key, and the page has none. */
  isMissing = "keyed" in document.body.dataset && !this.api.get();

  constructor(onEntered) {
    const form = byId("sign-in").firstElementChild;
    form.onsubmit = () => {
      this.api.set(form.elements.key.value.trim());
      this.isMissing = false;
      form.reset();
      onEntered();
    };
    byId("cancel-sign-in").onclick = () => byId("sign-in").close();
    byId("enter-key").onclick = () => this.ask();
  }

  ask(note = NOTE) {
    setText(byId("key-note"), note);
    byId("sign-in").showModal();
  }

  /** The server has refused the API key, or if there is none, the admin key. */
  refused() {
    const tried = this.api.get() ? this.api : this.admin;
    this.ask(tried.get() ? "The server did not accept that key." : NOTE);
    tried.set("");
    this.isMissing = true;
  }

  /** The server has accepted the key. Returns whether what was entered as an API key is the admin key. */
  accepted({ admin_only: adminOnly }) {
    this.isMissing = adminOnly;
    if (!adminOnly || !this.api.get()) return false;
    this.admin.set(this.api.get());
    this.api.set("");
    return true;
  }
}
