"""What test_wheel.py runs in a clean environment. It reaches each package that nbtools imports only when needed."""

import importlib
import pkgutil
import sys
from pathlib import Path

import nbtools as nb
from nbtools import surgery as S
from nbtools.cli.notebooks import copy_notebooks

assert Path(nb.__file__).is_relative_to(sys.prefix), nb.__file__
for module in pkgutil.walk_packages(nb.__path__, "nbtools."):
    importlib.import_module(module.name)
copy_notebooks(Path("notebooks"))

session = nb.export(nb.tiny("gpt2"))
for lossy in (S.quantize_dynamic(), S.quantize_weights(), S.to_float16()):
    assert session.preview(lossy).diff
session.optimize()
assert nb.load(session.save("saved")).generate("Hi", max_new_tokens=4).text
session.report("report.html")
nb.workbench(session)._repr_mimebundle_()
print(session.parity().verdict)
