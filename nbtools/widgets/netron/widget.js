// Connects a viewer to its Python widget.
import { Viewer, unpack } from "./viewer.js";

async function render({ model, el }) {
  const netron = await model.widget_manager.get_model(model.get("_netron").replace("IPY_MODEL_", ""));
  const answers = new Map();
  const viewer = new Viewer(el, await unpack(netron.get("bundle")), (action) => {
    const id = crypto.getRandomValues(new Uint32Array(2)).join("-"); // Each display of a widget gets every answer.
    viewer.wait();
    model.send({ ...action, id });
    return new Promise((resolve) => answers.set(id, resolve));
  });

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
  follow("_tools", async (bytes) => viewer.showTools((await read(bytes)) ?? {}));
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
  return () => viewer.dispose();
}

export default { render };
