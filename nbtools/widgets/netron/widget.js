// Connects a viewer to its Python widget.
import { Viewer, unpack } from "./viewer.js";

async function render({ model, el }) {
  const netron = await model.widget_manager.get_model(model.get("_netron").replace("IPY_MODEL_", ""));
  const viewer = new Viewer(el, await unpack(netron.get("bundle")), (action) => {
    viewer.wait();
    model.send(action);
  });

  // Unpacking takes time, and a card must not overtake the screen that it belongs to.
  let queue = Promise.resolve();
  const follow = (trait, show) => {
    const update = () => {
      queue = queue.then(() => show(model.get(trait))).catch((error) => viewer.showError(error.message));
    };
    model.on(`change:${trait}`, update);
    update();
  };
  follow("height", (height) => viewer.setHeight(height));
  follow("_screen", async (bytes) => viewer.show(bytes.byteLength ? await unpack(bytes) : null));
  follow("_card", (card) => viewer.showCard(card));
  follow("error", (error) => viewer.showError(error));
  model.on("msg:custom", () => viewer.stopWaiting());
  return () => viewer.dispose();
}

export default { render };
