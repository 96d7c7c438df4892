// A widget's link to its kernel: says when the kernel has gone, and mends what a slow reload of the page breaks.
// It reads JupyterLab's objects, which Notebook 7 and Voilà share. In any other host the kernel counts as alive.

const KERNEL_POLL_MS = 400;
const OFFLINE_POLLS = 5; // A short gap in the connection is not worth a notice.
const REDISPLAY_DELAYS_MS = [0, 500, 2500];
const FAILED_OUTPUT = ":scope > .jupyter-widgets:not(:has(> *))"; // holds only "model not found"
const NOTICE_STYLE =
  "margin-bottom:6px;padding:6px 10px;border-left:4px solid #d64545;background:rgba(214,69,69,0.12);" +
  "color:var(--jp-ui-font-color1,inherit);font:13px/1.45 var(--jp-ui-font-family,system-ui,sans-serif)";

// anywidget hands out a proxy, and the `set` behind it returns the model itself.
function findJupyterModel(model) {
  return model.widget_manager?.kernel === undefined ? null : model.set({});
}

function describeKernelState(state) {
  if (state === "offline") {
    return "The connection to the kernel is lost. If it does not return, check Jupyter's server and reload the page.";
  }
  const remedy = document.body.dataset.voila
    ? "Reload the page to start again."
    : "Run the notebook's cells again, from the first down to this one.";
  return `The kernel has gone, and all that was not saved with it. This widget no longer works. ${remedy}`;
}

// Calls `onChange` with "gone", "offline" or "alive". Silence is never taken for death, since a cell may run for hours.
export function watchKernel(model, el, signal, onChange) {
  model.on("disconnected", () => onChange("gone")); // from server/page.js, which has a notice of its own
  const jupyterModel = findJupyterModel(model);
  if (!jupyterModel?.model_id) return;
  const { kernel } = model.widget_manager;
  const notice = Object.assign(document.createElement("div"), { className: "nbtools-kernel", role: "alert" });
  notice.style.cssText = NOTICE_STYLE;
  let [shown, offlinePolls, isReplaced, kernelSession] = ["alive", 0, false, undefined];

  // A restart from another window is announced to this one only by the kernels' own messages.
  async function checkMessage(_, { header }) {
    const isNewSender = kernelSession !== undefined && kernelSession !== header.session;
    kernelSession = header.session;
    isReplaced ||= header.msg_type === "shutdown_reply";
    if (!isNewSender || isReplaced) return;
    const reply = await kernel.requestCommInfo({ target_name: "jupyter.widget" }).catch(() => null);
    isReplaced ||= reply?.content.status === "ok" && !(jupyterModel.model_id in reply.content.comms);
  }

  function poll() {
    offlinePolls = ["connecting", "disconnected"].includes(kernel?.connectionStatus) ? offlinePolls + 1 : 0;
    const isGone = isReplaced || jupyterModel.comm_live === false || jupyterModel.comm?.jsServicesComm?.isDisposed;
    const state = isGone ? "gone" : offlinePolls >= OFFLINE_POLLS ? "offline" : "alive";
    if (state === shown) return;
    shown = state;
    if (isGone) stop();
    notice.textContent = describeKernelState(state);
    // The panes inside a workbench leave the notice to it.
    if (state === "alive" || el.dataset.embedded) notice.remove();
    else el.prepend(notice);
    onChange(state);
  }

  function stop() {
    clearInterval(timer);
    kernel?.iopubMessage?.disconnect(checkMessage);
  }

  const timer = setInterval(poll, KERNEL_POLL_MS);
  kernel?.iopubMessage?.connect(checkMessage);
  signal.addEventListener("abort", stop);
}

// The `initialize` of every widget. On a busy machine, a reload can leave a widget deaf, behind or not shown at all.
export function reconnectWidget({ model }) {
  const jupyterModel = findJupyterModel(model);
  if (!jupyterModel?.comm_live) return;
  // If a widget's code takes over 2 s to load, anywidget drops every later message. By now that code has loaded, so
  // the messages can go straight to the handler that anywidget wraps.
  const handleMessage = Object.getPrototypeOf(Object.getPrototypeOf(jupyterModel))._handle_comm_msg;
  if (handleMessage) jupyterModel.comm.on_msg(handleMessage.bind(jupyterModel));
  // What the kernel sent while the page was building its widgets is lost, such as the end of a job.
  jupyterModel.comm.send({ method: "request_state" });
  for (const delay of REDISPLAY_DELAYS_MS) setTimeout(redisplayWidget, delay, jupyterModel);
}

// JupyterLab looks for an output's widget during 2 s, and tries again when all widgets have been restored. One that
// arrives during its last pause gets neither, and the output says "model not found" for good.
function redisplayWidget(jupyterModel) {
  for (const fallback of document.querySelectorAll(`.nbtools-saved[data-model="${jupyterModel.model_id}"]`)) {
    const output = fallback.closest(".jp-OutputArea-child")?.previousElementSibling?.querySelector(FAILED_OUTPUT);
    if (!output) continue;
    const holder = document.createElement("div");
    output.replaceChildren(holder);
    jupyterModel.widget_manager.create_view(jupyterModel).then((view) => holder.append(view.el));
  }
}
