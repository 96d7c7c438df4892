"""The workbench, and those of its panels that also work as separate widgets. None imports torch until needed.

From the top down: `controls` has the widgets, `panels/` their tabs, and `state` what the tabs share. `results` ties
a result to what it came from, `recorder` writes library calls down as Python, and `dom/` draws in the browser.
"""

from nbtools.widgets.workbench.controls import ParityExplorer, Stepper, SurgeryPicker, Workbench

# A user calls these as functions, like `nb.export`.
parity_explorer = ParityExplorer
stepper = Stepper
surgery_picker = SurgeryPicker
workbench = Workbench

__all__ = ["parity_explorer", "stepper", "surgery_picker", "workbench"]
