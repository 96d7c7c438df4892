"""The workbench, and those of its panels that also work alone. None imports torch until a model needs it."""

from nbtools.widgets.workbench.alone import ParityExplorer, Stepper, SurgeryPicker
from nbtools.widgets.workbench.whole import Workbench

# A user calls these as functions, like `nb.export`.
parity_explorer, stepper, surgery_picker, workbench = ParityExplorer, Stepper, SurgeryPicker, Workbench

__all__ = ["parity_explorer", "stepper", "surgery_picker", "workbench"]
