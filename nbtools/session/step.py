"""One surgery, with the model before and after it."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any

from nbtools.base.display import Displayable
from nbtools.bundle.bundle import Bundle
from nbtools.graph.diff import Diff, compare
from nbtools.graph.view import Comparison
from nbtools.parity.history import StepRecord
from nbtools.parity.result import Parity
from nbtools.parity.sensitivity.blame import Blame
from nbtools.session.workspace import Workspace
from nbtools.surgery import Surgery
from nbtools.surgery.draft import Skip
from nbtools.surgery.perform import perform


class Step(StepRecord, Displayable):
    """A preview is a step that has not been applied."""

    def __init__(self, surgery: Surgery, before: Bundle, workspace: Workspace) -> None:
        outcome = perform(surgery, before)
        # Each state needs an identity of its own, by which the steps that led to it are found.
        after = replace(before) if outcome.bundle is before else outcome.bundle
        super().__init__(surgery, before, after, workspace.log)
        self.matched = outcome.matched
        """How many places it rewrote."""
        self.skipped: list[Skip] = list(outcome.skipped)
        """The places that it left alone, each with its `.module` and `.reason`."""
        self.notes: list[str] = list(outcome.notes)
        """What else the surgery found that its user should know."""
        self._workspace = workspace

    @cached_property
    def diff(self) -> Diff:
        return compare(self.before, self.after)

    def view(self) -> Comparison:
        """The graph before and after, side by side in Netron."""
        return Comparison(self.diff)

    def parity(self, inputs: Any = None, *, reference: Any = None, **kwargs: Any) -> Parity:
        """`Session.parity` for the model after this step. A foreign file is compared with itself before the step."""
        return self._workspace.parity(self.after, self.before, inputs, reference, kwargs)

    def blame(self, texts: Any = None) -> Blame:
        """Rank the modules by the harm that this step does in each, on `texts` or else on a built-in sample.

        A model that reads no text takes its own inputs here. The PyTorch model is not needed.
        """
        workspace = self._workspace
        return workspace.task_of(self.before).blame(self, workspace.engines.runtime_options, texts)


class History(Displayable, list[Step]):
    """Steps in order. Changing this list does not change the session."""
