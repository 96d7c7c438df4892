import subprocess
import sys

import nbtools as nb


def imported_by(code):
    script = f"import sys\n{code}\nprint(*sys.modules)"
    return set(
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    )


def test_importing_loads_nothing_heavy():
    assert not imported_by("import nbtools") & {"torch", "transformers", "numpy", "onnx", "onnxruntime", "matplotlib"}


def test_editing_and_running_a_saved_model_needs_no_torch():
    code = (
        "import nbtools as nb; from nbtools import surgery as S\n"
        "s = nb.load('tests/bundle/format_1'); str(s.apply(S.last_token_logits())); s.run(input_ids=[[3, 4]])\n"
        "str(nb.diff('tests/bundle/format_1', s)); str(nb.view(s))"
    )
    assert not imported_by(code) & {"torch", "transformers"}


def test_no_public_name_is_shadowed_by_a_package():
    nb.stepwise("any/name")
    assert all(callable(getattr(nb, name)) for name in set(nb.__all__) - {"surgery", "widgets"})
