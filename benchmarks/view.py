"""Time to draw a 30-block model in JupyterLab, and the bytes that the kernel sends for it.

python -m benchmarks.view [hub id, saved folder or .onnx file]
"""

import argparse
import tempfile
import time
from pathlib import Path

from tests.browser.lab import Lab, Notebook, chromium, pane

MAX_SECONDS = 5
MAX_BYTES = 200_000
REPEATS = 3


def setup_cell(model: str) -> str:
    call = f"nb.load({str(Path(model).resolve())!r})" if Path(model).exists() else f"nb.export({model!r})"
    return f"import nbtools as nb\ns = {call}"


def measure(notebook: Notebook, received: list[int], cell: int) -> tuple[float, int]:
    """From running the cell until Netron has drawn."""
    received.clear()
    start = time.perf_counter()
    pane(notebook.run(cell))
    return time.perf_counter() - start, sum(received)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    cells = [setup_cell(parser.parse_args().model), *["s.view()"] * (1 + REPEATS)]
    with tempfile.TemporaryDirectory() as folder, Lab(Path(folder)) as lab, chromium() as browser:
        notebook = Notebook(browser)
        received: list[int] = []
        notebook.page.on(
            "websocket", lambda socket: socket.on("framereceived", lambda data: received.append(len(data)))
        )
        notebook.open(lab, cells).run(0)
        first, *later = [measure(notebook, received, cell) for cell in range(1, len(cells))]
        notebook.close()
    print(f"first view, with Netron itself: {first[0]:.2f} s, {first[1] / 1e3:.0f} kB (target: {MAX_SECONDS} s)")
    seconds, size = map(max, zip(*later, strict=True))
    targets = f"targets: {MAX_SECONDS} s, {MAX_BYTES / 1e3:.0f} kB"
    print(f"worst of {REPEATS} later views: {seconds:.2f} s, {size / 1e3:.0f} kB ({targets})")
    if max(first[0], seconds) > MAX_SECONDS or size > MAX_BYTES:
        raise SystemExit("A target was missed.")


if __name__ == "__main__":
    main()
