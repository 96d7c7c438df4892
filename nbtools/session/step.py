"""One surgery, with the model before and after it."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any

from nbtools.base.display import Displayable
from nbtools.bundle.bundle import Bundle
from nbtools.graph.diff import Diff, compare
from nbtools.graph.view import Comparison
from nbtools.parity.result import Parity
from nbtools.parity.sensitivity.blame import Blame
from nbtools.session.blaming import blame_step
from nbtools.session.workspace import Workspace
from nbtools.surgery import Surgery
from nbtools.surgery.draft import Skip
from nbtools.surgery.perform import perform


class Step(Displayable):
    """A preview is a step that has not been applied."""

    def __init__(self, surgery: Surgery, before: Bundle, workspace: Workspace) -> None:
        outcome = perform(surgery, before)
        self.surgery = surgery
        self.before = before
        self.after = outcome.bundle
        self.matched = outcome.matched
        """How many places it rewrote."""
        self.skipped: list[Skip] = list(outcome.skipped)
        """The places that it left alone, each with its `.module` and `.reason`."""
        self.notes: list[str] = list(outcome.notes)
        """What else the surgery found that its user should know."""
        self._workspace = workspace
        self.previous: Step | None = workspace.makers.get(id(before))
        """The step that made the state before this one."""
        self.number: int = self.previous.number + 1 if self.previous else 1
        """Its place in the history, counted from 1."""
        if self.after is before:
            # Each state needs an identity of its own, by which the steps that led to it are found.
            self.after = replace(before)
        workspace.makers[id(self.after)] = self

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
        return blame_step(self.surgery, self.before, self.after, self._workspace, texts)


class History(Displayable, list[Step]):
    """Steps in order. Changing this list does not change the session."""
