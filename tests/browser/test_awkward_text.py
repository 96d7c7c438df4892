"""JupyterLab runs MathJax over every HTML output. A user's `$` has to stay a dollar sign."""

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.browser

AWKWARD = r"$x$ $$y$$ \(z\) \$ \begin{a}b\end{a} </script><b>'模型" + '"'
TYPESET = "node => jupyterapp.shell.currentWidget.content.rendermime.latexTypesetter.typeset(node)"
UNGUARD = "nodes => nodes.forEach(node => node.classList.remove('mathjax_ignore'))"
CELLS = [
    f"""import nbtools as nb
from IPython.display import HTML
from tests.widgets.files import silu_file
s = nb.load(silu_file("awkward.onnx", module={AWKWARD!r}))
s.apply(nb.surgery.fuse_activations())""",
    "HTML(s.diff().view()._repr_html_() + '<p>$control$</p>')",
    "nb.workbench(s)",
]


def test_results_and_widgets_hold_no_formula(open_notebook):
    notebook = open_notebook(CELLS)
    step, saved = notebook.run(0), notebook.run(1)
    expect(saved.locator("p mjx-container")).to_have_count(1)
    bench = notebook.run(2)
    bench.locator('[data-key="tab Save"]').click()
    bench.locator("[name=folder]").fill(AWKWARD.replace("/", ""))
    bench.locator('[data-key="Save"]').click()
    expect(bench.locator(".nbw-status")).to_contain_text(f"Saved in {AWKWARD.replace('/', '')}.")
    for key in ("tab Graph", "Changes from the original"):
        bench.locator(f'[data-key="{key}"]').click()
    expect(bench.locator(".nbv-entry")).to_contain_text(AWKWARD)
    # JupyterLab leaves a widget alone, but a page that sets all of its formulas at once does not.
    notebook.page.evaluate(TYPESET, bench.element_handle())
    for output in (step, saved, bench):
        expect(output).to_contain_text(AWKWARD)
        expect(output.locator("b:not([class])")).to_have_count(0)
    expect(notebook.page.locator("mjx-container")).to_have_count(1)
    assert notebook.errors == []

    # Only that class stood between this text and MathJax.
    for output in (step, bench):
        output.locator(".mathjax_ignore").evaluate_all(UNGUARD)
        notebook.page.evaluate(TYPESET, output.element_handle())
        expect(output.locator("mjx-container").first).to_be_attached()
