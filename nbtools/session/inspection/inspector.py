"""Record a call of one state of a model, and choose what it is compared with."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from nbtools.base import progress
from nbtools.bundle.bundle import Bundle
from nbtools.graph.view import View
from nbtools.parity.files import FileCase
from nbtools.parity.history import describe_steps
from nbtools.parity.references import open_reference_graphs
from nbtools.parity.result import Parity
from nbtools.runtime.recording.recorder import Recorder
from nbtools.runtime.runner import RuntimeOptions
from nbtools.session.inspection.inspection import Inspection, Recording
from nbtools.session.inspection.references import GraphReference, PyTorchReference, Reference
from nbtools.session.workspace import Workspace
from nbtools.tasks import find_task_type
from nbtools.tasks.inspection import InspectedCall
from nbtools.tasks.task import Task


@dataclass(frozen=True, eq=False)
class Inspector:
    """Inspects one state of a session, whatever happens to the session afterwards.

    Attributes:
        state: The graphs to run.
        before: The state to compare with by default. Without one, it is the earliest state of the same kind of model.
        reference: What a call that names none is compared with, in place of that state.
        state_name: Which step of the history `state` comes from.
    """

    workspace: Workspace
    state: Bundle
    before: Bundle | None = None
    reference: Any = None
    state_name: str = field(init=False)

    def __post_init__(self) -> None:
        # Named now, because the log forgets a step once it has left the history.
        object.__setattr__(self, "state_name", describe_steps(self.workspace.log.list_steps(self.state)))

    @property
    def bundle(self) -> Bundle:
        """The graphs whose values an inspection has. For a single file, they are those inside."""
        return self.state.inside

    @property
    def task(self) -> Task:
        return self.workspace.task_of(self.state)

    @property
    def runtime_options(self) -> RuntimeOptions:
        return self.workspace.engines.runtime_options

    def __call__(self, inputs: Any = None, *, reference: Any = None, **kwargs: Any) -> Inspection:
        """Take the arguments of `Session.inspect`."""
        task, reference = self.task, self.reference if reference is None else reference
        with progress.task("Inspecting"):
            call = task.plan_inspection(self.bundle, inputs, kwargs)
            compared = self._choose_reference(call, reference)
            recorder = Recorder(self.bundle, self.workspace.engines.runtime_options)
            call.run(recorder)
        return Recording(recorder, call.description, task, compared, replace(self, reference=reference)).first

    def _choose_reference(self, call: InspectedCall, reference: Any) -> Reference | None:
        """Nothing is run or loaded from the hub yet."""
        workspace, task = self.workspace, self.task
        if reference is not None and (graphs := open_reference_graphs(reference)) is not None:
            return GraphReference(call, task.adapt_reference(self.bundle, graphs), "the reference")
        if reference is not None:
            return PyTorchReference(call, lambda: workspace.load_reference(reference))
        earlier = (step.before for step in workspace.log.list_steps(self.state, self.before))
        if before := next((each for each in earlier if find_task_type(each) is find_task_type(self.state)), None):
            name = "the model before the steps" if before is workspace.log.start else "the model before this step"
            return GraphReference(call, task.adapt_reference(self.bundle, before), name)
        has_model = task.has_pytorch_model and workspace.has_reference
        return PyTorchReference(call, lambda: workspace.load_reference(None)) if has_model else None


def attach_view(parity: Parity, workspace: Workspace) -> Parity:
    """Let the location of a comparison between two graphs open with its values and errors."""
    test_case, engine, baseline = parity.test_case, parity.engine, parity.baseline
    if not isinstance(test_case, FileCase) or engine is None or baseline is None:
        return parity

    def show(node: str, part: str) -> View:
        names = {value.name for value in test_case.interface.graph.inputs}
        feeds = {name: array for name, array in test_case.feeds.items() if name in names}
        return Inspector(workspace, engine.bundle)(feeds, reference=baseline.bundle).view_errors(node=node, part=part)

    return replace(parity, show=show)
