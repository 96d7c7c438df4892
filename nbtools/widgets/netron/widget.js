// Connects a viewer to its Python widget.
import { reconnectWidget, watchKernel } from "../kernel.js";
import { button, element, fillIfChanged } from "./dom.js";
import { Viewer, unpack } from "./viewer.js";

async function render({ model, el, signal }) {
  const netron = await model.widget_manager.get_model(model.get("_netron").replace("IPY_MODEL_", ""));
  const answers = new Map();
  let isAlive = true;
  const act = (action) => {
    if (!isAlive) return Promise.resolve({ matches: [] });
    const id = crypto.getRandomValues(new Uint32Array(2)).join("-"); // Each display of a widget gets every answer.
    viewer.wait();
    model.send({ ...action, id });
    return new Promise((resolve) => answers.set(id, resolve));
  };
  const viewer = new Viewer(el, await unpack(netron.get("bundle")), act);
  viewer.running.form.addEventListener("input", () => viewer.showError("")); // It was about the former input.
  const oldState = element("div", "old");
  viewer.root.prepend(oldState);
  const showTools = (tools) => {
    const follow = () => button("link", ["Go to the current graph"], () => act({ follow: true }));
    fillIfChanged(oldState, tools.old, (text) => [text, follow()]);
    viewer.showTools(tools);
  };

  // Unpacking takes time, and a later state must not overtake an earlier one.
  let queue = Promise.resolve();
  const enqueue = (work) => (queue = queue.then(work).catch((error) => viewer.showError(error.message)));
  const follow = (trait, show) => {
    const update = () => enqueue(() => show(model.get(trait)));
    model.on(`change:${trait}`, update);
    update();
  };
  const read = (bytes) => (bytes.byteLength ? unpack(bytes) : null);
  follow("height", (height) => viewer.setHeight(height));
  follow("_screen", async (bytes) => viewer.show(await read(bytes)));
  follow("_tools", async (bytes) => showTools((await read(bytes)) ?? {}));
  follow("_card", async (bytes) => viewer.showCard(await read(bytes)));
  follow("_status", (status) => viewer.showProgress(status));
  follow("error", (error) => viewer.showError(error));
  model.on("msg:custom", (answer) =>
    enqueue(() => {
      answers.get(answer.id)?.(answer);
      answers.delete(answer.id);
      if (!answers.size) viewer.stopWaiting();
    }),
  );
  let disabled = [];
  watchKernel(model, el, signal, (state) => {
    isAlive = state === "alive";
    viewer.stopWaiting();
    viewer.showProgress(isAlive ? model.get("_status") : "");
    for (const control of disabled) control.disabled = false;
    disabled = isAlive ? [] : [...viewer.root.querySelectorAll(":is(button, input, select):enabled")];
    for (const control of disabled) control.disabled = true;
  });
  return () => viewer.dispose();
}

export default { initialize: reconnectWidget, render };
