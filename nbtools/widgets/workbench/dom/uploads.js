// Sends the files that the user chooses, drops or pastes to uploads.py, one chunk at a time.

const CHUNK_BYTES = 2 ** 20; // well below what Jupyter's server and the usual proxies take in one message

export function listenForUploads(root, model) {
  const waiting = new Map(); // by the key of a file, the function that takes Python's answer to its last chunk
  model.on("msg:custom", ({ upload }) => upload && waiting.get(upload.key)?.(upload.wantsMore));

  async function sendFile(key, file) {
    for (let start = 0, wantsMore = true; wantsMore; start += CHUNK_BYTES) {
      // A message with no chunk says that the file cannot be read, as a folder cannot.
      const buffers = await file.slice(start, start + CHUNK_BYTES).arrayBuffer().then((chunk) => [chunk], () => []);
      const answer = new Promise((resolve) => waiting.set(key, resolve));
      model.send({ upload: { key } }, undefined, buffers);
      wantsMore = await answer;
    }
    waiting.delete(key);
  }

  async function sendFiles(input, chosen) {
    const { field, kind } = input.dataset;
    const files = [...chosen].slice(0, input.multiple ? undefined : 1).map((file) => [`${Math.random()}`, file]);
    input.value = ""; // or choosing the same file again would be no change
    model.send({ upload: { files: files.map(([key, { name, size }]) => ({ key, field, kind, name, size })) } });
    for (const [key, file] of files) await sendFile(key, file);
  }

  const findInput = ({ target }) => target.closest?.(".nbw-files")?.querySelector("input[type=file]");
  root.addEventListener("change", ({ target }) => target.matches("input[data-kind]") && sendFiles(target, target.files));
  // JupyterLab takes a drop or a paste that reaches it for an attachment of the cell.
  for (const type of ["dragover", "drop", "paste"]) {
    root.addEventListener(type, (event) => {
      const [input, data] = [findInput(event), event.dataTransfer ?? event.clipboardData];
      if (!input || !data?.types.includes("Files")) return;
      event.preventDefault();
      event.stopPropagation();
      if (type !== "dragover") sendFiles(input, data.files);
    });
  }
}
