"""Makes docs/workbench.png in a real JupyterLab. Run it from the repository's root: python -m docs.screenshot"""

from pathlib import Path
from tempfile import TemporaryDirectory

from playwright.sync_api import expect

from tests.browser.lab import Lab, Notebook, chromium, pane

PICTURE = Path(__file__).with_name("workbench.png")
WINDOW = {"width": 1366, "height": 1200}


def photograph(notebook: Notebook) -> None:
    output = notebook.run(0)
    opening = ["open distilbert/distilgpt2", "Run all", "tab Surgeries"]
    for key in (*opening, "surgery last_token_logits", "Preview", "Apply", "surgery fuse_activations", "Preview"):
        output.locator(f'[data-key="{key}"]').click()
        if key == "Apply":
            expect(output.get_by_text("Applied.")).to_be_visible()
    expect(output.get_by_text("8 nodes -> FastGelu").first).to_be_visible()
    expect(output.locator(".nbw-good")).to_be_visible()
    expect(output.locator(".nbw-status")).to_have_attribute("aria-busy", "false")
    expect(output.get_by_text("Checking…")).to_have_count(0)
    for index in range(2):
        pane(output, index)
    notebook.page.mouse.move(0, 0)
    output.locator(".nbw-root").screenshot(path=PICTURE)


def main() -> None:
    with TemporaryDirectory() as folder, chromium() as browser, Lab(Path(folder)) as lab:
        notebook = Notebook(browser, viewport=WINDOW).open(lab, ["import nbtools as nb\nnb.workbench()"])
        try:
            photograph(notebook)
        finally:
            notebook.close()


if __name__ == "__main__":
    main()
