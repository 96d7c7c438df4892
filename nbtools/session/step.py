"""One surgery, with the model before and after it."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from nbtools.base.display import Displayable
from nbtools.base.errors import Error
from nbtools.bundle.bundle import Bundle
from nbtools.graph.analysis.runtime_version import find_lowest_runtime
from nbtools.graph.diff import Diff, compare
from nbtools.graph.view import Comparison
from nbtools.parity.history import StepRecord
from nbtools.parity.locate.location import Location
from nbtools.parity.result import Parity
from nbtools.parity.sensitivity.blame import Blame
from nbtools.parity.sensitivity.budget_search import Search
from nbtools.session.inspection import Inspector, attach_view
from nbtools.session.workspace import Workspace
from nbtools.surgery import Surgery
from nbtools.surgery.draft import Skip
from nbtools.surgery.perform import perform

_LOCATED_NEW_TOKENS = 3


class Step(StepRecord, Displayable):
    """One surgery with the model before and after it. A preview is a step that has not been applied.

    Attributes:
        surgery: The surgery, with its parameters.
        diff: What changed in the graphs.
        matched: How many places it rewrote.
        skipped: The places that it left alone, each with its `.module` and `.reason`.
        notes: What else the surgery found that its user should know.
        search: For a step from `s.quantize`, the curve of error against size on which it was chosen. Else `None`.
    """

    def __init__(self, surgery: Surgery, before: Bundle, workspace: Workspace, search: Search | None = None) -> None:
        outcome = perform(surgery, before)
        # Each state needs an identity of its own, by which the steps that led to it are found.
        after = replace(before) if outcome.bundle is before else outcome.bundle
        super().__init__(surgery, before, after, workspace.log)
        self.search = search
        self.matched = outcome.matched
        self.skipped: list[Skip] = list(outcome.skipped)
        self.notes: list[str] = list(outcome.notes)
        if (lowest := find_lowest_runtime(after.values())).release > find_lowest_runtime(before.values()).release:
            self.notes.append(f"This step raises the lowest runtime: the model now needs {lowest}.")
        self._workspace = workspace

    @cached_property
    def diff(self) -> Diff:
        """What this step changed in the graphs."""
        return compare(self.before, self.after)

    def view(self) -> Comparison:
        """Show the graph before and after this step, side by side in Netron.

        Returns:
            A `Comparison`, which displays itself in a notebook.
        """
        return Comparison(self.diff)

    def parity(self, inputs: Any = None, *, reference: Any = None, **kwargs: Any) -> Parity:
        """Compare the model after this step with PyTorch, or a plain ONNX file with itself before the step.

        Args:
            inputs: What to compare on: a text, a chat, audio, an image, a list of them, or a dict of arrays. By
                default, built-in samples and test cases.
            reference: The PyTorch model, a folder or a hub id. By default, the model that was exported. For a plain
                ONNX file, another ONNX model.
            **kwargs: Generation settings or the model's own inputs, and `max_kl`, the budget of a lossy graph.

        Returns:
            A `Parity`. It is falsy unless the graphs pass.
        """
        parity = self._workspace.parity(self.after, self.before, inputs, reference, kwargs)
        return attach_view(parity, self._workspace)

    def locate(self, inputs: Any = None, **kwargs: Any) -> Location | None:
        """Find the first node that departs from the model before this step. The PyTorch model is not needed.

        Args:
            inputs: What to run, as for `s.inspect`. By default a built-in sample, or for a plain file dummy inputs
                and then the test cases of `parity`.
            **kwargs: Generation settings, or the model's own inputs. A text is followed for two decode steps.

        Returns:
            A `Location` with the `.node` and `.view()`, or `None` if the outputs match and every value is finite.
        """
        inspector = Inspector(self._workspace, self.after, self.before)
        if inspector.task.generates_text and not kwargs.keys() & {"max_new_tokens", "max_length"}:
            kwargs["max_new_tokens"] = _LOCATED_NEW_TOKENS
        found, workspace = inspector(inputs, **kwargs).locate(), self._workspace
        if found or inputs is not None or kwargs or workspace.task_of(workspace.log.start).has_pytorch_model:
            return found
        # Dummy inputs are all positive and of one shape, so a fault may show only in a further test case.
        with suppress(Error):
            return None if (parity := self.parity()) else parity.locate()
        return None

    def blame(self, texts: Any = None) -> Blame:
        """Rank the modules by their sensitivity to this step: the error when it changes that module alone.

        The PyTorch model is not needed.

        Args:
            texts: The texts to measure on, the inputs of a model that reads no text, or the path of a file or a folder
                of them. By default, built-in samples.

        Returns:
            A `Blame` with `.ranking`, `.plot()` and `.repair()`.
        """
        workspace = self._workspace
        options = workspace.engines.for_checking(self.before).runtime_options
        return workspace.task_of(self.before).blame(self, options, texts)


class History(Displayable, list[Step]):
    """Steps in order. Changing this list does not change the session."""


class Optimization(History):
    """The steps that `optimize` applied. If there are none, it says why."""
