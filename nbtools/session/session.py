"""A model's graphs and the history of the surgeries applied to them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from nbtools.base.arguments import require_keywords, to_python
from nbtools.base.display import Displayable
from nbtools.base.errors import Error, explain_errors
from nbtools.base.paths import as_path, validate_overwrite
from nbtools.bundle.bundle import Bundle, ExportRecord
from nbtools.bundle.recipe import Recipe
from nbtools.bundle.storage.identity import Lineage
from nbtools.bundle.storage.manifest import FailedParity
from nbtools.evaluation.result import Evaluation
from nbtools.generation.result import Generation, Generations
from nbtools.graph.analysis.runtime_version import find_lowest_runtime
from nbtools.graph.analysis.sizes import SizeAccount, account_sizes
from nbtools.graph.diff import Diff, compare
from nbtools.graph.view import View
from nbtools.parity.result import Parity
from nbtools.runtime.runner import RuntimeOptions
from nbtools.session.benchmark import Benchmark, benchmark
from nbtools.session.breakage import Breakage, find_first_broken_step
from nbtools.session.drafting import open_draft_model
from nbtools.session.evaluating import evaluate
from nbtools.session.inspection import Inspection, Inspector, attach_view
from nbtools.session.optimizing import choose_optimizations
from nbtools.session.profile import Profile, profile
from nbtools.session.quantizing import quantize_to_budget
from nbtools.session.report import write_report
from nbtools.session.revision import Revision, revise_for_float32, revise_step
from nbtools.session.saving import save_session, warn_of_failures
from nbtools.session.step import History, Optimization, Step
from nbtools.session.view_editor import SessionEditor
from nbtools.session.workspace import Workspace
from nbtools.surgery.definition import Definition, Surgery, read_recipe
from nbtools.targets import get_target
from nbtools.tasks.prediction import Prediction
from nbtools.tasks.task import Task

_NO_STEPS = Recipe(())


class Session(Displayable):
    """A model's ONNX graphs and their undoable history. Get one from `nb.export`, `nb.stepwise` or `nb.load`.

    Attributes:
        bundle: The current graphs, as a mapping from name to `onnx_ir.Model`.
        history: The applied steps, oldest first.
        undone: The steps that `redo` would apply again.
        recipe: All surgeries since the export, to save or to replay.
        record: The patches and notes of the export.
        lowest_runtime: The oldest release of ONNX Runtime that runs the current graphs.
        processor: The model's tokenizer or processor.
    """

    def __init__(
        self,
        start: Bundle,
        workspace: Workspace | None = None,
        earlier: Recipe = _NO_STEPS,
        lineage: Lineage | None = None,
    ) -> None:
        self._start = start
        self._workspace = workspace or Workspace(start)
        self.lineage = lineage or Lineage(start)
        self._known_recipes: set[bytes] = set()
        self._earlier = earlier
        self._steps: tuple[Step, ...] = ()
        self._cursor = 0
        self._observers: dict[object, Callable[[], None]] = {}

    @property
    def bundle(self) -> Bundle:
        """The current graphs: a mapping from name to `onnx_ir.Model`. To change them, apply a surgery."""
        return self._steps[self._cursor - 1].after if self._cursor else self._start

    @property
    def history(self) -> History:
        """The applied steps, oldest first."""
        return History(self._steps[: self._cursor])

    @property
    def undone(self) -> History:
        """The steps that `redo` would bring back, next first."""
        return History(self._steps[self._cursor :])

    @property
    def recipe(self) -> Recipe:
        """Every surgery since the export, also those from before this model was saved and loaded."""
        steps = (*self._earlier.steps, *(step.surgery.recipe_step for step in self.history))
        return Recipe(steps).share_known_files(self._known_recipes)

    @property
    def failures(self) -> list[FailedParity]:
        """The failed parity checks of the current state, and of earlier ones that no step is known to have fixed."""
        return self._workspace.verdicts.find_failures([self._start, *(step.after for step in self.history)])

    @property
    def record(self) -> ExportRecord:
        """The record of the export: its patches, how blocks were traced, and what was left out."""
        return self._start.record

    @property
    def lowest_runtime(self) -> str:
        """The oldest release of ONNX Runtime that runs the current graphs, such as `"1.23"`."""
        return find_lowest_runtime(self.bundle.values()).version

    @property
    def processor(self) -> Any:
        """The model's tokenizer or processor; `None` if it came with none."""
        return self._workspace.task.configs.processor if self._start.assets else None

    @property
    def task(self) -> Task:
        """What kind of model the current graphs are. It is for nbtools' own front ends, and may change."""
        return self._workspace.task_of(self.bundle)

    @property
    def runtime_options(self) -> RuntimeOptions:
        """What `configure` has set. It is for nbtools' own front ends, and may change."""
        return self._workspace.engines.runtime_options

    @require_keywords("s.configure(device='cpu')")
    def configure(self, *, device: str | None = None, threads: int | None = None, **unknown: Any) -> None:
        """Set the runtime options. An option that is left out keeps its value.

        Args:
            device: `"cpu"`, or `"cuda"`, which needs onnxruntime-gpu.
            threads: How many threads ONNX Runtime uses within an operator.
        """
        if unknown:
            raise Error(f"configure() has no setting {next(iter(unknown))!r}. It takes device= and threads=.")
        changes: dict[str, Any] = {"device": None if device is None else str(device), "threads": to_python(threads)}
        named = {name: value for name, value in changes.items() if value is not None}
        self._workspace.engines.runtime_options = replace(self._workspace.engines.runtime_options, **named)

    def preview(self, surgery: Surgery) -> Step:
        """Run a surgery on a copy of the graphs. The session stays as it is.

        Args:
            surgery: A called surgery, such as `S.fuse_norms()`.

        Returns:
            A `Step` with its `.diff`, `.view()` and `.parity()`. Pass it to `apply` to keep it.
        """
        return Step(_validate_surgery(surgery), self.bundle, self._workspace)

    def apply(self, surgery: Surgery | Step | Revision) -> Step:
        """Add a step to the history. Steps that were undone can then no longer be redone.

        Args:
            surgery: A called surgery, or a step or a revision that was previewed on the current state.

        Returns:
            The applied `Step`, or the last one of a revision.
        """
        if isinstance(surgery, Revision):
            if surgery.before is not self.bundle:
                raise Error("This revision was previewed on another state of the model. Preview it again.")
            self._set_history((*surgery.kept, *surgery.steps), len(surgery.kept) + len(surgery.steps))
            return surgery.steps[-1]
        step = surgery if isinstance(surgery, Step) else self.preview(surgery)
        if step.before is not self.bundle:
            raise Error(
                f"This {step.surgery.name} step was previewed on another state of the model. "
                "Preview it again, or apply(step.surgery)."
            )
        self._append_steps([step])
        return step

    def undo(self) -> Step:
        """Go back to the state before the last step.

        Returns:
            The `Step` that was undone.
        """
        if not self._cursor:
            raise Error("There is nothing to undo: the history is empty.")
        self._set_history(self._steps, self._cursor - 1)
        return self._steps[self._cursor]

    def redo(self) -> Step:
        """Apply the most recently undone step again.

        Returns:
            That `Step`.
        """
        if not self.undone:
            raise Error("There is nothing to redo: no step has been undone since the last one was applied.")
        self._set_history(self._steps, self._cursor + 1)
        return self._steps[self._cursor - 1]

    def optimize(self) -> History:
        """Apply the exact surgeries that make this model faster on its device, such as fused attention.

        Returns:
            The applied steps, one for each surgery that matched something.
        """
        preview = partial(Step, workspace=self._workspace)
        steps = choose_optimizations(self.bundle, self.task, self.runtime_options.device, preview)
        return Optimization(self._append_steps(steps))

    @require_keywords("s.quantize(max_kl=0.05)")
    def quantize(
        self,
        *,
        max_kl: float | None = None,
        max_bytes: float | None = None,
        calibration: Any = None,
        preview: bool = False,
    ) -> Step:
        """Quantize to a budget: choose the method and each module's precision, and check the result on held-out data.

        Args:
            max_kl: The largest error from the current model, in the task's own measure. The smallest model that is
                found within it is taken. With neither budget, it is parity's default.
            max_bytes: The largest size of the weights. The most accurate model that is found within it is taken.
            calibration: Examples of what the model will get, or the path of a file or a folder of them. A fifth is
                held out. Without it, a decoder calibrates on text that it generates.
            preview: Return the step without applying it.

        Returns:
            The `Step`. Its `.search` has the measured `.kl` and `.nbytes`, the `.curve` and `.plot()`.

        Raises:
            nb.Error: If the budget cannot be met. The session then stays as it is.
        """
        step = quantize_to_budget(self._workspace, self.bundle, max_kl, max_bytes, calibration)
        return step if preview else self.apply(step)

    def replace_step(self, step: Step | int, surgery: Surgery | Step, *, preview: bool = False) -> Revision:
        """Put another surgery in the place of a step, and replay the steps after it.

        If one of them fails, the history stays as it is.

        Args:
            step: A step of `history`, or its index.
            surgery: A called surgery, such as a repair. Or a step that was made from the same state, such as the one
                that stood there before.
            preview: Leave the session as it is. Pass the result to `apply` to keep it.

        Returns:
            A `Revision` with the new `.steps`, their `.diff` from the graphs as they were, and `.parity()`.
        """
        replacement = surgery if isinstance(surgery, Step) else _validate_surgery(surgery)
        revision = revise_step(self.history, self._workspace, step, replacement)
        if not preview:
            self.apply(revision)
        return revision

    def keep_in_float32(self, name: str, *, preview: bool = False) -> Revision:
        """Take a module or a node out of each lossy step that changed it, and replay the steps after that.

        If one of them fails, the history stays as it is. A model with no lossy step gets `S.to_float16(exclude=...)`.

        Args:
            name: A module's path, or a node's name in the current graphs.
            preview: Leave the session as it is. Pass the result to `apply` to keep it.

        Returns:
            A `Revision` with the new `.steps`, and their `.diff` from the graphs as they were.
        """
        revision = revise_for_float32(self.history, self.bundle, self._workspace, name)
        if not preview:
            self.apply(revision)
        return revision

    def replay(self, recipe: Recipe | str | os.PathLike[str], *, calibration: Any = None) -> History:
        """Apply the surgeries of a recipe. If one of them fails, none is applied.

        Args:
            recipe: Another session's `.recipe`, a recipe file, or a saved folder.
            calibration: The data for the steps that were calibrated, since a recipe holds none: examples of what
                `parity` takes, or the path of a file or a folder.

        Returns:
            The applied steps.
        """
        surgeries = read_recipe(recipe if isinstance(recipe, Recipe) else Recipe.load(recipe), calibration)
        applied = self._append_steps(self._preview_in_order(surgeries))
        if not isinstance(recipe, Recipe) and (file := as_path(recipe, "recipe")).is_file():
            self._known_recipes.add(file.read_bytes())
        return applied

    def diff(self, start: int = 0, end: int | None = None) -> Diff:
        """Compare two states of the history.

        Args:
            start: How many steps the first state has applied. 0 is the start of the session.
            end: The same for the second state. By default it is the current one.

        Returns:
            A `Diff`, which is falsy if nothing differs.
        """
        states = [self._start, *(step.after for step in self.history)]
        with explain_errors(f"There is no diff from {start!r} to {end!r}", f"Give counts from 0 to {self._cursor}."):
            before, after = states[start], states[-1 if end is None else end]
        return compare(before, after)

    def view(
        self, module: str | None = None, *, node: str | None = None, part: str | None = None, overlay: str | None = None
    ) -> View:
        """Show the current graphs in Netron, to search, run and edit them. Repeated blocks are folded.

        Args:
            module: The path of a module to open, such as `"transformer.h.0.mlp"`.
            node: The name of a node to select, and to show with its neighbours.
            part: Which graph to show, such as `"encoder"`, if there are several.
            overlay: Colour the nodes by `"time"`, `"flops"`, `"bytes"`, `"range"` or `"error"`, on a built-in sample.

        Returns:
            A `View`, which displays itself in a notebook.
        """
        if overlay is not None and self.bundle.search:
            # The numbers of a single file are those of the graphs inside it.
            return self.inspect().view(module, node=node, part=part, overlay=overlay)
        editor = SessionEditor(self)
        return View(self.bundle, module, node=node, part=part, overlay=overlay, inspector=self.inspector, editor=editor)

    def sizes(self) -> SizeAccount:
        """Account for the bytes of the weights.

        Returns:
            A `SizeAccount` with the total, the largest weights, and any that are stored twice.
        """
        return account_sizes(self.bundle)

    @require_keywords("s.run(**s.processor(text, return_tensors='np'))")
    def run(self, /, **inputs: Any) -> dict[str, Any]:
        """Run one forward pass on ONNX Runtime.

        Args:
            **inputs: The PyTorch model's keywords, as arrays, tensors or lists, with its defaults. A plain ONNX
                file takes its own input names.

        Returns:
            The outputs as NumPy arrays, by name.
        """
        return self.task.run(self._workspace.engines.get(self.bundle), inputs)

    def predict(self, inputs: Any = None, **kwargs: Any) -> Prediction:
        """Run a model of one pass, such as a classifier, and read its outputs as an answer for each input.

        Args:
            inputs: A text, an image or a recording, a list of them, or a dict of arrays. By default, built-in samples,
                or dummy inputs for a plain file.
            **kwargs: The model's own inputs. `text_pair=` has the second text of each pair, such as a question's
                context, and `text=` the texts that images are matched with.

        Returns:
            A `Prediction` with `.answers`, and with `.outputs` as `run` returns them.
        """
        return self.task.predict(self._workspace.engines.get(self.bundle), inputs, kwargs)

    @property
    def inspector(self) -> Inspector:
        """What inspects the current state, even after later steps. It is for nbtools' front ends, and may change."""
        return Inspector(self._workspace, self.bundle)

    def inspect(self, inputs: Any = None, *, reference: Any = None, **kwargs: Any) -> Inspection:
        """Run the graphs once, so that any of their values can be looked at.

        Args:
            inputs: What to run, as for `parity`. By default, a built-in sample, or dummy inputs for a plain file.
            reference: What errors are measured against: an ONNX model, a session, or a PyTorch model or its hub id. By
                default the model before the steps, and with no steps PyTorch. It runs only if an error is asked for.
            **kwargs: The model's own inputs, as for `run`, or generation settings. A prompt gets its prefill, and with
                `max_new_tokens=` the decode steps too.

        Returns:
            An `Inspection`: a mapping from the name of any value to its array, with `.steps`, `.attention()`,
            `.locate()` and `.view()`.
        """
        return self.inspector(inputs, reference=reference, **kwargs)

    def generate(self, inputs: Any = None, **kwargs: Any) -> Generation:
        """Generate on ONNX Runtime, as transformers' `generate` does.

        Args:
            inputs: A text, a chat, audio or an image, or a list of them. Leave it out to pass `input_ids=` instead.
                For a model that reads both, a chat may hold images or audio, and a text takes `images=` or `audio=`.
            **kwargs: transformers' generation settings, such as `max_new_tokens` and `num_beams`. Each is honoured,
                or refused by name. For speculative decoding, `assistant_model` takes another session with the same
                tokenizer, or a previewed lossy step of this one.

        Returns:
            A `Generation` with `.text` and `.sequences`, or for a model that generates audio a `Sound`.
        """
        if self.task.generates_text and isinstance(draft := kwargs.get("assistant_model"), Session | Step):
            source = draft if isinstance(draft, Step) else draft.bundle
            kwargs["assistant_model"] = open_draft_model(source, draft._workspace, self.bundle)
        return self.task.generate(self._workspace.engines, self.bundle, inputs, kwargs)

    def generate_many(self, prompts: Any, *, max_new_tokens: Any, **kwargs: Any) -> Generations:
        """Generate for many prompts by continuous batching. It needs `S.static_cache`.

        Args:
            prompts: A list of what `generate` takes for one row.
            max_new_tokens: One limit for all prompts, or a list with one for each.
            **kwargs: Generation settings, which hold for all prompts.

        Returns:
            A list with a `Generation` for each prompt, in their order. Its `.plot()` shows the use of the slots.
        """
        return self.task.generate_many(self._workspace.engines.get(self.bundle), prompts, max_new_tokens, kwargs)

    def parity(self, inputs: Any = None, *, reference: Any = None, **kwargs: Any) -> Parity:
        """Compare the current graphs with PyTorch.

        Args:
            inputs: What to compare on: a text, a chat, audio, an image, a list of them, or a dict of arrays. By
                default, built-in samples and test cases.
            reference: The PyTorch model, a folder or a hub id. By default, the model that was exported. For a plain
                ONNX file, another ONNX model.
            **kwargs: Generation settings or the model's own inputs, and `max_kl`, the budget of a lossy graph.

        Returns:
            A `Parity` with `.verdict`, `.plot()` and `.locate()`. It is falsy unless the graphs pass.
        """
        bundle, workspace = self.bundle, self._workspace
        if parity := workspace.parity(bundle, self._start, inputs, reference, kwargs):
            workspace.verdicts.add_pass(bundle, parity, workspace.describe_call(inputs, reference, kwargs))
        return attach_view(parity, workspace)

    def evaluate(
        self, data: Any, labels: Any = None, *, reference: Any = None, batch_size: int = 1, **kwargs: Any
    ) -> Evaluation:
        """Compare the current graphs with their reference on your own data, in the task's own metric.

        Args:
            data: Any iterable of what `parity` takes: texts, chats, images, audio or dicts of arrays. Or the path of
                a text file, a CSV file, or a folder of images or audio.
            labels: The right answer for each example: a class's id or name, a number, or a text. By default those
                that the file or folder gives. A string names the column that holds them, and `False` ignores them.
            reference: A PyTorch model, a folder, a hub id, another session, or for a plain file another ONNX model.
                By default the model that was exported, or without that the graphs as they were opened.
            batch_size: How many examples a classifier or an embedding model gets at once. Choose what you serve,
                since dynamic int8 scales a whole batch together.
            **kwargs: Generation settings, or the model's own inputs.

        Returns:
            An `Evaluation` with `.metrics`, `.reference_metrics`, `.changed` and `.plot()`.
        """
        states = [self._start, *(step.after for step in self.history)]
        return evaluate(self._workspace, states, data, labels, reference, batch_size, kwargs)

    def first_broken_step(self, inputs: Any = None, *, reference: Any = None, **kwargs: Any) -> Breakage | None:
        """Check parity after each step in turn, to find the first that breaks it.

        Args:
            inputs: As for `parity`.
            reference: As for `parity`.
            **kwargs: As for `parity`.

        Returns:
            A `Breakage` with the `.step` and its `.parity`, or `None` if every state passes.
        """
        return find_first_broken_step(self._start, self.history, self._workspace, inputs, reference, kwargs)

    def benchmark(self, inputs: Any = None, *, reference: Any = None, repeats: int = 3, **kwargs: Any) -> Benchmark:
        """Time the model after each step of the history, and PyTorch, on the same work.

        Args:
            inputs: What to run, as for `parity`. By default, one built-in sample.
            reference: The PyTorch model, a folder or a hub id. By default, the model that was exported.
            repeats: How often each state is timed after a warm-up. The best time counts.
            **kwargs: Generation settings, or the model's own inputs.

        Returns:
            A `Benchmark` with `.rows` and `.plot()`.
        """
        return benchmark(self._workspace, self._start, self.history, inputs, reference, repeats, kwargs)

    def profile(self, inputs: Any = None, **kwargs: Any) -> Profile:
        """Record where one call of the current graphs spends its time.

        Args:
            inputs: What to run, as for `parity`. By default, one built-in sample.
            **kwargs: Generation settings for up to 64 new tokens, or the model's own inputs.

        Returns:
            A `Profile` with `.by_module`, `.by_operator` and `.plot()`.
        """
        return profile(self._workspace, self.bundle, inputs, kwargs)

    def save(self, folder: str | os.PathLike[str], *, target: str = "onnxruntime", overwrite: bool = False) -> Path:
        """Write the graphs, weights, configs, recipe and a model card to a folder, all or nothing.

        If parity has failed on this model, a warning says so and the folder keeps the verdict.

        Args:
            folder: Where to save. It is created if need be. A name that ends in `.onnx` gets one self-contained file.
            target: The program that is to load the folder: `"onnxruntime"`, `"genai"`, `"transformers.js"` or
                `"optimum"`. Its interface edits are made on a copy, checked against the session, and listed in the
                model card.
            overwrite: Replace whatever is there. Without it, only an unedited save of the same model with the same
                graphs is replaced.

        Returns:
            The folder's path, which `nb.load` opens.
        """
        path = as_path(folder, "folder")
        if failures := save_session(self, self._workspace, path, get_target(target), validate_overwrite(overwrite)):
            warn_of_failures(path, failures)
        return path

    def report(
        self,
        file: str | os.PathLike[str],
        *,
        parity: bool = True,
        reference: Any = None,
        evaluation: Evaluation | None = None,
        overwrite: bool = False,
    ) -> Path:
        """Write one offline HTML file with the history, its diffs, the parity plot and working Netron panes.

        Args:
            file: Where to write. The name has to end in `.html`.
            parity: Whether to run parity for the report.
            reference: As for `parity`.
            evaluation: What `evaluate` returned for the current graphs. The report takes its figures and indices,
                and none of your data.
            overwrite: Replace whatever is there. Without it, only an unedited report on the same model is replaced.

        Returns:
            The file's path.
        """
        return write_report(self, as_path(file, "file"), parity, reference, evaluation, validate_overwrite(overwrite))

    def observe(self, callback: Callable[[], None]) -> Callable[[], None]:
        """Call `callback` whenever the history changes. Returns the function that stops that."""
        if not callable(callback):
            raise Error(f"observe() takes a function with no arguments, not {callback!r:.40}. Pass it uncalled.")
        key = object()
        self._observers[key] = callback

        def stop() -> None:
            self._observers.pop(key, None)

        return stop

    def _preview_in_order(self, surgeries: Iterable[Surgery]) -> list[Step]:
        steps: list[Step] = []
        for surgery in surgeries:
            steps.append(Step(surgery, steps[-1].after if steps else self.bundle, self._workspace))
        return steps

    def _append_steps(self, steps: list[Step]) -> History:
        if steps:
            self._set_history((*self.history, *steps), self._cursor + len(steps))
        return History(steps)

    def _set_history(self, steps: tuple[Step, ...], cursor: int) -> None:
        self._steps, self._cursor = steps, cursor
        self._workspace.engines.keep_only(self.bundle)
        for observer in list(self._observers.values()):
            observer()


def _validate_surgery(given: object) -> Surgery:
    if isinstance(given, Surgery):
        return given
    if isinstance(given, Definition):
        raise Error(f"{given.name} has to be called first: write {given.name}() with its parentheses.")
    if isinstance(given, Step):
        raise Error("This is a step, which has been previewed already. Pass it to apply(), or preview its .surgery.")
    if isinstance(given, list | tuple):
        raise Error(f"Expected a surgery, but got a {type(given).__name__}. Apply one after the other.")
    advice = "Decorate your function with @S.define and call it." if callable(given) else "Try S.fuse_activations()."
    raise Error(f"Expected a surgery, but got {type(given).__name__}. {advice}")
