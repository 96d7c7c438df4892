"""Steps and a cursor: the only object that changes."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from nbtools.base.arguments import by_keyword, to_python
from nbtools.base.display import Displayable
from nbtools.base.errors import Error, explain_errors
from nbtools.base.paths import as_path, validate_overwrite
from nbtools.bundle.bundle import Bundle, ExportRecord
from nbtools.bundle.recipe import Recipe
from nbtools.bundle.storage.identity import Lineage
from nbtools.bundle.storage.manifest import FailedParity
from nbtools.generation.result import Generation, Generations
from nbtools.graph.analysis.sizes import SizeAccount, size_account
from nbtools.graph.diff import Diff, compare
from nbtools.graph.view import View
from nbtools.parity.result import Parity
from nbtools.session.benchmark import Benchmark, benchmark
from nbtools.session.breakage import Breakage, first_broken
from nbtools.session.optimizing import optimizing_steps
from nbtools.session.profile import Profile, profile
from nbtools.session.report import write_report
from nbtools.session.saving import save_session, warn_of_failures
from nbtools.session.step import History, Step
from nbtools.session.workspace import Workspace
from nbtools.surgery.definition import Definition, Surgery, from_recipe
from nbtools.tasks.task import Task

_NO_STEPS = Recipe(())


class Session(Displayable):
    """A model's graphs and their history. Get one from `nb.export`, `nb.stepwise` or `nb.load`."""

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
        """The current graphs, by part name. To change them, write a surgery."""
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
        """What parity has found against the current state, or against an earlier one that no step is known to mend."""
        return self._workspace.verdicts.find_failures([self._start, *(step.after for step in self.history)])

    @property
    def record(self) -> ExportRecord:
        """How the export went: which patches were hit, and how the blocks were traced."""
        return self._start.record

    @property
    def processor(self) -> Any:
        """The model's tokenizer or processor; `None` if it came with none."""
        return self._workspace.task.configs.processor if self._start.assets else None

    @property
    def task(self) -> Task:
        """What kind of model the current graphs are. It is for nbtools' own front ends, and may change."""
        return self._workspace.task_of(self.bundle)

    @by_keyword("s.configure(device='cpu')")
    def configure(self, *, device: str | None = None, threads: int | None = None, **unknown: Any) -> None:
        """Say where and how the graphs run. What is not named stays as it is."""
        if unknown:
            raise Error(f"configure() has no setting {next(iter(unknown))!r}. It takes device= and threads=.")
        changes: dict[str, Any] = {"device": None if device is None else str(device), "threads": to_python(threads)}
        named = {name: value for name, value in changes.items() if value is not None}
        self._workspace.engines.runtime_options = replace(self._workspace.engines.runtime_options, **named)

    def preview(self, surgery: Surgery) -> Step:
        """What `surgery` would do. The session stays as it is."""
        return Step(_as_surgery(surgery), self.bundle, self._workspace)

    def apply(self, surgery: Surgery | Step) -> Step:
        """Add a surgery, or a previewed step, to the history. Undone steps can then no longer be redone."""
        step = surgery if isinstance(surgery, Step) else self.preview(surgery)
        if step.before is not self.bundle:
            raise Error(
                f"This {step.surgery.name} step was previewed on another state of the model. "
                "Preview it again, or apply(step.surgery)."
            )
        self._extend([step])
        return step

    def undo(self) -> Step:
        if not self._cursor:
            raise Error("There is nothing to undo: the history is empty.")
        self._move(self._steps, self._cursor - 1)
        return self._steps[self._cursor]

    def redo(self) -> Step:
        if not self.undone:
            raise Error("There is nothing to redo: no step has been undone since the last one was applied.")
        self._move(self._steps, self._cursor + 1)
        return self._steps[self._cursor - 1]

    def optimize(self) -> History:
        """Apply the best exact recipe for the device, one history step for each surgery that finds something to do."""
        preview = partial(Step, workspace=self._workspace)
        return self._extend(
            optimizing_steps(self.bundle, self.task, self._workspace.engines.runtime_options.device, preview)
        )

    def replay(self, recipe: Recipe | str | os.PathLike[str]) -> History:
        """Apply a recipe, or the one in a file or saved folder. If one of its surgeries fails, none is applied."""
        steps = (recipe if isinstance(recipe, Recipe) else Recipe.load(recipe)).steps
        applied = self._extend(self._chain([from_recipe(step) for step in steps]))
        if not isinstance(recipe, Recipe) and (file := as_path(recipe, "recipe")).is_file():
            self._known_recipes.add(file.read_bytes())
        return applied

    def diff(self, start: int = 0, end: int | None = None) -> Diff:
        """What changed from `start` applied steps to `end`. By default, from the export to now."""
        states = [self._start, *(step.after for step in self.history)]
        with explain_errors(f"There is no diff from {start!r} to {end!r}", f"Give counts from 0 to {self._cursor}."):
            before, after = states[start], states[-1 if end is None else end]
        return compare(before, after)

    def view(self, module: str | None = None, *, node: str | None = None, part: str | None = None) -> View:
        """Netron on the whole graph with repeated blocks folded, on one module, or around one node."""
        return View(self.bundle, module, node=node, part=part)

    def sizes(self) -> SizeAccount:
        """Where the bytes are: the largest weights, and any that are stored twice."""
        return size_account(self.bundle)

    @by_keyword("s.run(**s.processor(text, return_tensors='np'))")
    def run(self, /, **inputs: Any) -> dict[str, Any]:
        """One forward pass, with the PyTorch model's keywords and defaults, or a foreign graph's own names."""
        return self.task.run(self._workspace.engines.get(self.bundle), inputs)

    def generate(self, inputs: Any = None, **kwargs: Any) -> Generation:
        """transformers' `generate` on ONNX Runtime. `inputs` is a text, a chat, audio or an image, or a list."""
        return self.task.generate(self._workspace.engines, self.bundle, inputs, kwargs)

    def generate_many(self, prompts: Any, *, max_new_tokens: Any, **kwargs: Any) -> Generations:
        """Continuous batching on the slots of `S.static_cache`. `max_new_tokens` is one number, or one per prompt."""
        return self.task.generate_many(self._workspace.engines.get(self.bundle), prompts, max_new_tokens, kwargs)

    def parity(self, inputs: Any = None, *, reference: Any = None, **kwargs: Any) -> Parity:
        """Compare with PyTorch, on `inputs` or on built-in samples. `kwargs` are those of `generate`, and `max_kl`."""
        bundle, workspace = self.bundle, self._workspace
        if parity := workspace.parity(bundle, self._start, inputs, reference, kwargs):
            workspace.verdicts.add_pass(bundle, parity, workspace.describe_call(inputs, reference, kwargs))
        return parity

    def first_broken_step(self, inputs: Any = None, *, reference: Any = None, **kwargs: Any) -> Breakage | None:
        """The first step of the history after which `parity` with these arguments fails; `None` if there is none."""
        return first_broken(self._start, self.history, self._workspace, inputs, reference, kwargs)

    def benchmark(self, inputs: Any = None, *, reference: Any = None, repeats: int = 3, **kwargs: Any) -> Benchmark:
        """Time and size of each step of the history, beside PyTorch. `inputs` and `kwargs` are as for `parity`."""
        return benchmark(self._workspace, self._start, self.history, inputs, reference, repeats, kwargs)

    def profile(self, inputs: Any = None, **kwargs: Any) -> Profile:
        """Where one call spends its time, by module and by operator. `inputs` and `kwargs` are as for `parity`."""
        return profile(self._workspace, self.bundle, inputs, kwargs)

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Write the graphs with all that is needed to run them. It happens whole or not at all.

        Without `overwrite` it replaces only an unedited save of the same model with the same graphs. If parity has
        failed on this model, a warning says so and the folder keeps the verdict.
        """
        path = as_path(folder, "folder")
        if failures := save_session(self, self._workspace.verdicts, path, validate_overwrite(overwrite)):
            warn_of_failures(path, failures)
        return path

    def report(
        self, file: str | os.PathLike[str], *, parity: bool = True, reference: Any = None, overwrite: bool = False
    ) -> Path:
        """Write one offline HTML file with the history, its diffs, the parity plot and working Netron panes.

        Without `overwrite` it replaces only an unedited report on the same model.
        """
        return write_report(self, as_path(file, "file"), parity, reference, validate_overwrite(overwrite))

    def observe(self, callback: Callable[[], None]) -> Callable[[], None]:
        """Call `callback` whenever the history changes. Returns the function that stops that."""
        if not callable(callback):
            raise Error(f"observe() takes a function with no arguments, not {callback!r:.40}. Pass it uncalled.")
        key = object()
        self._observers[key] = callback

        def stop() -> None:
            self._observers.pop(key, None)

        return stop

    def _chain(self, surgeries: Iterable[Surgery]) -> list[Step]:
        steps: list[Step] = []
        for surgery in surgeries:
            steps.append(Step(surgery, steps[-1].after if steps else self.bundle, self._workspace))
        return steps

    def _extend(self, steps: list[Step]) -> History:
        if steps:
            self._move((*self.history, *steps), self._cursor + len(steps))
        return History(steps)

    def _move(self, steps: tuple[Step, ...], cursor: int) -> None:
        self._steps, self._cursor = steps, cursor
        self._workspace.engines.keep_only(self.bundle)
        for observer in list(self._observers.values()):
            observer()


def _as_surgery(given: object) -> Surgery:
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
