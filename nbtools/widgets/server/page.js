// Hosts anywidgets without Jupyter: the model and the host that their `render` takes, over one WebSocket.

const ENDED =
  "This page has lost nbtools. If the command is still running, reload the page. " +
  "Otherwise run it again, and open the new address that it prints.";

const socket = new WebSocket(new URL(`channel${location.search}`, location.href).href.replace(/^http/, "ws"));
const models = new Map();

const decode = (text) => new DataView(Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0)).buffer);
const parse = (text) => JSON.parse(text, (_, value) => (value?.$bytes === undefined ? value : decode(value.$bytes)));

function encode(buffer) {
  const bytes = new Uint8Array(buffer.buffer ?? buffer, buffer.byteOffset, buffer.byteLength);
  let text = "";
  for (let at = 0; at < bytes.length; at += 8192) text += String.fromCharCode(...bytes.subarray(at, at + 8192));
  return btoa(text);
}

class Model {
  widget_manager = { get_model: async (id) => models.get(id) };
  #id;
  #state = {};
  #unsaved = {};
  #listeners = [];

  constructor(id) {
    this.#id = id;
  }

  get(name) {
    return this.#state[name];
  }

  set(name, value) {
    this.#unsaved[name] = value;
    this.update({ [name]: value });
  }

  save_changes() {
    this.#post({ method: "update", state: this.#unsaved });
    this.#unsaved = {};
  }

  send(content, _callbacks, buffers) {
    this.#post({ method: "custom", content }, buffers);
  }

  on(event, callback) {
    this.#listeners.push([event, callback]);
  }

  off(event, callback) {
    this.#listeners = this.#listeners.filter(([name, known]) => name !== event || (callback && known !== callback));
  }

  // Every trait has its new value before the first listener runs.
  update(state) {
    Object.assign(this.#state, state);
    for (const name in state) this.emit(`change:${name}`);
  }

  emit(event, ...values) {
    for (const [name, callback] of this.#listeners) if (name === event) callback(...values);
  }

  #post(data, buffers = []) {
    if (socket.readyState !== socket.OPEN) return;
    socket.send(JSON.stringify({ id: this.#id, data, buffers: buffers.map(encode) }));
  }
}

const findModel = (reference) => models.get(reference.replace("anywidget:", ""));
const host = {
  getModel: async (reference) => findModel(reference),
  getWidget: async (reference) => ({ render: (options) => render(findModel(reference), options) }),
};

async function render(model, { el, signal = new AbortController().signal }) {
  document.head.append(Object.assign(document.createElement("style"), { textContent: model.get("_css") ?? "" }));
  const module = await import(URL.createObjectURL(new Blob([model.get("_esm")], { type: "text/javascript" })));
  await module.default.render({ model, el, host, signal });
}

function showNotice(text) {
  document.getElementById("notice").textContent = text;
}

socket.onmessage = ({ data }) => {
  const { id, state, content, buffers } = JSON.parse(data);
  if (!id) {
    const el = document.querySelector("main");
    render(models.get(el.dataset.widget), { el }).catch((error) => showNotice(`The widget cannot be drawn: ${error}`));
  } else if (state) {
    if (!models.has(id)) models.set(id, new Model(id));
    models.get(id).update(Object.fromEntries(Object.entries(state).map(([name, text]) => [name, parse(text)])));
  } else {
    models.get(id).emit("msg:custom", content, buffers.map(decode));
  }
};
socket.onclose = () => {
  showNotice(ENDED);
  for (const model of models.values()) model.emit("disconnected");
};
