// One sandboxed frame that runs Netron. It has no origin and may fetch nothing, so all it needs is posted to it.

// Runs in the frame: asks the parent for the Netron bundle, and loads it as modules.
function boot() {
  const { nonce } = document.currentScript;
  const url = (source) => URL.createObjectURL(new Blob([source], { type: "text/javascript" }));
  const start = async ({ source, data: { netron } }) => {
    if (source !== parent || !netron) return;
    removeEventListener("message", start);
    try {
      const imports = Object.entries(netron.modules).map(([name, text]) => [`netron/${name}`, url(text)]);
      const textContent = JSON.stringify({ imports: Object.fromEntries(imports) });
      document.head.append(Object.assign(document.createElement("script"), { type: "importmap", nonce, textContent }));
      await (await import(url(netron.frame))).start(netron);
    } catch (error) {
      parent.postMessage({ type: "failed", message: `Netron cannot start on this page: ${error.message}` }, "*");
    }
  };
  addEventListener("message", start);
  parent.postMessage({ type: "hello" }, "*");
}

function framePage() {
  const nonce = crypto.getRandomValues(new Uint32Array(4)).join("");
  const policy =
    `default-src 'none'; script-src 'nonce-${nonce}' blob:; worker-src blob:; ` +
    "style-src 'unsafe-inline'; img-src data: blob:";
  return `<!doctype html><meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="${policy}">
    <script nonce="${nonce}">(${boot})()<\/script>`;
}

export class Pane {
  #netron;
  #onEvent;
  #state = { drawing: null, dark: false, selected: null, shades: null };
  #listener = (event) => event.source === this.frame.contentWindow && this.#receive(event.data);

  constructor(netron, onEvent) {
    this.#netron = netron;
    this.#onEvent = onEvent;
    this.frame = document.createElement("iframe");
    this.frame.setAttribute("sandbox", "allow-scripts");
    this.frame.srcdoc = framePage();
    addEventListener("message", this.#listener);
  }

  set(changes) {
    Object.assign(this.#state, changes);
    this.post(changes);
  }

  post(message) {
    this.frame.contentWindow?.postMessage(message, "*");
  }

  focus(message = {}) {
    this.frame.focus({ preventScroll: true });
    this.post({ ...message, focus: true });
  }

  dispose() {
    removeEventListener("message", this.#listener);
  }

  // A frame reloads whenever its cell is moved, so each "hello" is answered with the whole bundle and state.
  #receive(message) {
    if (message?.type === "hello") this.post({ netron: this.#netron });
    else if (message?.type === "ready") this.post(this.#state);
    else this.#onEvent(message ?? {});
  }
}
