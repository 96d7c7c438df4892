"""What a session shares with its steps: the task, the loaded engines, the PyTorch model and the verdicts so far."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from nbtools.base import progress
from nbtools.base.errors import Error
from nbtools.base.memory import release_freed_memory
from nbtools.bundle.bundle import Bundle
from nbtools.models.registry import create_task
from nbtools.parity.history import StepLog
from nbtools.parity.result import Parity
from nbtools.runtime.engine import EngineCache
from nbtools.session.verdicts import ParityCall, VerdictLog, describe_measurement
from nbtools.tasks import find_task_type
from nbtools.tasks.task import ParityContext, Task


class Workspace:
    """The state that a session and its steps share. It outlives any one step."""

    def __init__(self, start: Bundle, model: Any = None) -> None:
        """`model` is the PyTorch model that `start` was exported from, if it is at hand."""
        self.task = create_task(start)
        self.engines = EngineCache()
        self.log = StepLog(start)
        self.verdicts = VerdictLog()
        self._origin, self._model = start.origin, model

    def task_of(self, bundle: Bundle) -> Task:
        """The session's own task, unless a step such as `extract` has made another kind of model of it."""
        return self.task if find_task_type(bundle) is find_task_type(self.log.start) else create_task(bundle)

    def parity(self, bundle: Bundle, before: Bundle, inputs: Any, reference: Any, keywords: dict[str, Any]) -> Parity:
        """`before` is what a plain file is compared with, since it has no PyTorch model."""
        if hasattr(inputs, "named_parameters"):
            raise Error("The first argument of parity() is what to compare on. Pass the model as reference=.")
        engines = self.engines.for_checking(self.log.start)
        context = ParityContext(engines, self.log, self.load_reference, self.task_of)
        task = self.task_of(bundle)
        with progress.task("Parity"):
            parity = task.parity(context, bundle, before, inputs, reference, dict(keywords))
        if engines is not self.engines:
            engines.clear()
            release_freed_memory()
        call = self.describe_call(inputs, reference, keywords)
        self.verdicts.add_measurement(bundle, describe_measurement(parity, call, task.has_pytorch_model))
        if not parity.ok:
            self.verdicts.add_failure(bundle, parity, call)
        return parity

    def describe_call(self, inputs: Any, reference: Any, keywords: Mapping[str, Any]) -> ParityCall:
        is_own = reference is self._model or (isinstance(reference, str) and reference == self._origin.hub_id)
        return ParityCall.of(inputs, None if is_own else reference, keywords)

    @property
    def has_reference(self) -> bool:
        """Whether the PyTorch model is at hand, or can be fetched from the hub."""
        return self._model is not None or self._origin.hub_id is not None

    def load_reference(self, reference: Any) -> Any:
        """The PyTorch model for the user's `reference=`, or else the one that was exported."""
        if reference is not None:
            return self._load_given_reference(reference)
        if self._model is None:
            if self._origin.hub_id is None:
                raise Error("This model did not come from the hub, so parity needs the PyTorch model: pass reference=.")
            self._model = self.task.load_reference(self._origin.hub_id, self._origin.revision)
        # The user may have converted their own model since the export.
        return self.task.load_reference(self._model)

    def _load_given_reference(self, reference: Any) -> Any:
        try:
            return self.task.load_reference(reference)
        except Error as error:
            given, exported = type(reference).__name__, self._origin.model_class
            if not hasattr(type(reference), "named_parameters") or exported in (given, None):
                raise
            raise Error(
                f"The reference is a {given}, which cannot stand in for the {exported} that was "
                "exported. Pass the model that this graph came from."
            ) from error
