"""Run the stages of an export in order, keep their results, and fall back or resume after a failure."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from nbtools.base import progress
from nbtools.base.errors import Error, explain_errors
from nbtools.base.interpreter import call_with_reserved_stack, pause_garbage_collection
from nbtools.base.mapped_arrays import NotEnoughDisk
from nbtools.bundle.bundle import Bundle, ExportRecord, PatchUse
from nbtools.conversion.family import Family, collect_family_options
from nbtools.conversion.loading.model import LoadedModel, check_source, load
from nbtools.conversion.options import Options
from nbtools.conversion.patch_faults import PatchFault, blame_patch, explain_by_patches, strip_patch_advice
from nbtools.conversion.plan import Plan, build_inputs
from nbtools.conversion.source_location import track_modules
from nbtools.conversion.stages import Stage, Stages
from nbtools.conversion.tracing import blocks
from nbtools.conversion.tracing.assumptions import find_pinning_assumption
from nbtools.conversion.tracing.capture import PATCH_ADVICE, Captured, FrozenSize, capture
from nbtools.conversion.tracing.cleanup import WeightStore, clean_up
from nbtools.conversion.tracing.symbolic_len import keep_len_symbolic
from nbtools.conversion.tracing.translate import translate
from nbtools.conversion.tracing.wrapper import FlatModel
from nbtools.conversion.verification.checks import FOR_A_FEW_RUNS, GraphMismatch, Verification, fails_at
from nbtools.conversion.verification.generation import GenerateDiffers
from nbtools.conversion.verification.oracle import Oracle
from nbtools.conversion.verification.verifier import TracedExport, Verifier
from nbtools.patching import Patch, PatchSet, apply_patches
from nbtools.patching.inference import inference_mode
from nbtools.runtime.runner import Runner, RuntimeFailure

_PROBE_ADVICE = (
    "This was a probe of the export, on dummy inputs. If the model runs on yours, pass those as sample= with "
    "task='forward', or write a family for it."
)
_UNTRACEABLE_CALL = (
    "The export traces a batch of several rows, and a decoder with several tokens on a filled cache, and this model "
    "does not take that call. If it has a cache, try layout='monolith'."
)


@contextmanager
def _enter_stage(stage: str) -> Iterator[None]:
    """Show the stage's progress, turn any exception into an `Error`, and leave torch's RNG state unchanged."""
    advice = "Check that the model runs in PyTorch." if stage in ("load", "plan") else PATCH_ADVICE
    # Some models draw random numbers even at inference.
    with progress.task(stage), explain_errors(f"The stage {stage!r} failed", advice), torch.random.fork_rng(devices=[]):
        try:
            yield
        except RuntimeFailure as failure:
            raise Error(f"{failure.finding} {advice}") from failure


class Pipeline:
    """The state of one export, behind `nb.export` and `nb.stepwise`.

    Each stage is a method, whose docstring is shown to the user as the stage's purpose.
    """

    def __init__(
        self, source: Any, options: Options, families: Collection[Family], create_verifier: Callable[[Bundle], Verifier]
    ) -> None:
        options.validate_names(collect_family_options(families))
        check_source(source, options)
        self._source, self._options, self._families = source, options, families
        self._create_verifier = create_verifier
        self._work: dict[str, Callable[[], Any]] = {
            "load": self._load,
            "plan": self._plan,
            "patch": self._patch,
            "capture": self._capture,
            "translate": self._translate,
            "clean up": self._clean_up,
            "verify": self._verify,
        }
        self._ran: dict[str, Stage] = {}
        self._copy_fault: str | None = None
        """Why copying the blocks failed. Once it is set, every block is traced."""
        self._first_plan: Stage | None = None
        """The plan stage as it was before its fallback replaced it."""
        self._is_copying = False
        self._family_patches: list[Patch] = []
        self._traced = Bundle({})
        self.verified = Bundle({})
        """The bundle that passed verification, with what verification added to its spec."""
        self.patches = PatchSet(on_change=self._on_patches_changed)
        for patch in options.patches:
            self.patches.add(patch)

    @property
    def stages(self) -> Stages:
        return Stages(self._ran.get(name) or Stage(name, str(work.__doc__)) for name, work in self._work.items())

    @property
    def upcoming(self) -> Stage | None:
        """The first stage that is not done, or `None` if the export is finished."""
        return next((stage for stage in self.stages if stage.status != "done"), None)

    def result(self, name: str) -> Any:
        """Return the result of a stage that is done."""
        if self.stages[name].status != "done":
            raise Error(f"The stage {name!r} has not run yet. Call next() until it has.")
        return self._ran[name].result

    def advance(self) -> Stage:
        """Run the next stage. If it fails with every fallback, find out whether a patch is the cause."""
        try:
            return self._advance()
        except (PatchFault, NotEnoughDisk):
            raise
        except Error as error:
            failed = self.upcoming
            if failed is None or self.stages["plan"].status != "done":
                raise
            # A trial of the patch stage is one forward pass. Later ones are too slow for a family's tested patches.
            suspects = [p for p in self.patches.enabled if failed.name == "patch" or p not in self._family_patches]
            explained = explain_by_patches(error, self.patches, suspects, partial(self._passes_with, failed.name))
            if explained is error:
                raise
            self._ran[failed.name] = replace(failed, error=explained)
            raise explained from error

    def _passes_with(self, stage: str, patches: Sequence[Patch]) -> bool:
        """Check whether the export gets through `stage` with other patches. This export stays as it is."""
        trial = Pipeline(self._source, replace(self._options, patches=patches), self._families, self._create_verifier)
        trial._ran = {"load": self._ran["load"], "plan": self._first_plan or self._ran["plan"]}
        # A user's patch takes the place of the family's on the same target, which comes back without it.
        trial.patches.add_defaults(each for each in self._family_patches if each not in list(self.patches))
        with suppress(Error), progress.task(stage), progress.combine_progress("checking whether a patch is the cause"):
            while trial.stages[stage].status != "done":
                trial._advance()
        return trial.stages[stage].status == "done"

    def _advance(self) -> Stage:
        """Run the next stage. If it fails and there is a fallback, run the stages up to it again with that fallback."""
        if (stage := self.upcoming) is None:
            raise Error("Every stage has run. Call finish() to get the session.")
        try:
            self._run(stage)
        except Error as error:
            if not self._fall_back(error):
                raise
            while self.stages[stage.name].status != "done":
                self._advance()
        return self._ran[stage.name]

    def _fall_back(self, error: Error) -> bool:
        """Switch to the next fallback, and return whether there was one.

        The first is to trace every block instead of copying. The second is the plan's own, with fewer dynamic axes.
        """
        if isinstance(error, PatchFault | GenerateDiffers | NotEnoughDisk):
            return False
        fault = strip_patch_advice(error)
        planned = self._ran.get("plan")
        if self._is_copying and self._may_be_caused_by_copying(error):
            self._copy_fault = fault
        elif planned and self.stages["patch"].status == "done" and (fallback := planned.result.fallback):
            off = "".join(
                f" The patch {each.name!r} is off." for each in self.patches if each not in self.patches.enabled
            )
            notes = (*fallback.notes[:-1], f"{fallback.notes[-1]} {fault}{off}")
            self._ran["plan"] = replace(planned, result=replace(fallback, notes=notes))
            self._copy_fault = None
            self._first_plan = planned
        else:
            return False
        self._rewind("capture")
        return True

    def _may_be_caused_by_copying(self, error: Error) -> bool:
        """Check whether copying the blocks may have caused `error`.

        If the traced blocks are wrong by themselves, the error would only come again after a much longer trace.
        """
        if isinstance(error, FrozenSize) or self.stages["translate"].status == "failed":
            return False
        if not isinstance(error, GraphMismatch):
            return True
        captured, plan = self.result("capture"), self.result("plan")
        stacks = {stack for each in captured.values() for stack in each.stacks}
        oracle = Oracle(self._model, replace(plan, parts=tuple(each.traced_part for each in captured.values())))
        shallow = captured[error.part].shallow
        shortening = [patch for stack in stacks for patch in stack.create_shortening_patches(self._model)]
        with _enter_stage("verify"), apply_patches(shortening):
            graph = clean_up(self.result("translate")[error.part], shallow, WeightStore())
            return not fails_at(error.case, oracle, Runner(graph, FOR_A_FEW_RUNS, error.part), shallow)

    def _run(self, stage: Stage) -> None:
        started = time.perf_counter()
        try:
            with _enter_stage(stage.name):
                result = call_with_reserved_stack(self._work[stage.name])
        except Error as error:
            self._ran[stage.name] = replace(stage, status="failed", error=error)
            raise
        self._ran[stage.name] = Stage(stage.name, stage.purpose, "done", result, time.perf_counter() - started)

    def _on_patches_changed(self) -> None:
        """Go back to the patch stage, and forget the fallbacks, which the new patches may make unnecessary."""
        self._rewind("patch")
        if self._first_plan:
            self._ran["plan"] = self._first_plan
        self._copy_fault = None

    def _rewind(self, first: str) -> None:
        """Discard the results of the stage `first` and of all later ones."""
        names = list(self._work)
        for name in names[names.index(first) :]:
            self._ran.pop(name, None)
        self._is_copying = False
        self.patches.hits = None

    @property
    def _model(self) -> torch.nn.Module:
        return self.result("load").model

    def _load(self) -> LoadedModel:
        """Get the model in float32, with its processor, and find its family."""
        loaded = load(self._source, self._options, self._families)
        self._family_patches = list(loaded.family.patches(loaded.model))
        self.patches.add_defaults(self._family_patches)
        return loaded

    def _plan(self) -> Plan:
        """Decide the graphs, their inputs and outputs, and their dynamic axes."""
        with (
            apply_patches(inference_mode(self._model)),
            track_modules(self._model, "running PyTorch", _PROBE_ADVICE),
        ):
            loaded = self.result("load")
            return loaded.family.plan(self._model, replace(self._options, processor=loaded.processor))

    def _patch(self) -> PatchSet:
        """Try the patches on one real forward pass, and take them off again."""
        try:
            self._run_once(self.patches.enabled, "running with patches", PATCH_ADVICE)
        except Error:
            # If it fails without the patches too, they are not the cause.
            self._run_once([], "running PyTorch", _UNTRACEABLE_CALL)
            raise
        return self.patches

    def _run_once(self, patches: Sequence[Patch], doing: str, advice: str) -> None:
        with apply_patches([*inference_mode(self._model), *patches]), track_modules(self._model, doing, advice):
            for part in self.result("plan").parts:
                FlatModel(self._model, part).run(build_inputs(part, part.traced))

    @pause_garbage_collection()
    def _capture(self) -> dict[str, Captured]:
        """Trace the patched model with torch.export."""
        captured = {}
        with (
            apply_patches(inference_mode(self._model)),
            apply_patches(self.patches.enabled) as hits,
            keep_len_symbolic(self._model),
        ):
            for part in self.result("plan").parts:
                paths = part.stacks if self._options.copy_blocks else ()
                decisions = [blocks.decide_on_copying(self._model, path, self._copy_fault) for path in paths]
                self._is_copying |= any(decision.stack for decision in decisions)
                captured[part.name] = capture(self._model, part, decisions)
                # Verification would come to the fallback too, but only after the costly stages on symbolic sizes.
                if self.result("plan").fallback and (
                    pin := find_pinning_assumption(captured[part.name].assumptions, part)
                ):
                    raise FrozenSize(f"Tracing assumed {pin}.")
        self.patches.hits = hits
        return captured

    @pause_garbage_collection()
    def _translate(self) -> Bundle:
        """Turn the captured program into raw ONNX."""
        graphs, notes = {}, []
        for name, captured in self.result("capture").items():
            graphs[name], fallbacks = translate(captured, self._options.opset)
            notes += fallbacks
        return Bundle(graphs, record=ExportRecord(notes=tuple(notes)))

    def _clean_up(self) -> Bundle:
        """Simplify the graph, copy the repeated blocks, and store each weight once."""
        loaded, plan, captured, raw = map(self.result, ("load", "plan", "capture", "translate"))
        capture_notes = [note for each in captured.values() for note in each.notes]
        notes = [*loaded.notes, *plan.notes, *capture_notes, *raw.record.notes]
        store = WeightStore(loaded.shared_weights)
        self._traced = Bundle(
            parts={name: clean_up(raw[name], each, store) for name, each in captured.items()},
            ports={
                part.name: {each.name: each.port for each in part.inputs + part.outputs if each.port}
                for part in plan.parts
            },
            origin=loaded.origin,
            spec=plan.spec,
            record=ExportRecord(
                tuple(map(self._describe_patch_use, self.patches.enabled)), tuple(dict.fromkeys(notes))
            ),
            assets=loaded.assets,
        )
        assembled: Bundle = plan.assemble(self._traced)
        return assembled

    def _describe_patch_use(self, patch: Patch) -> PatchUse:
        hits = self.patches.hits or Counter()
        return PatchUse(patch.name, patch.reason, hits[patch.name] if patch.is_called else None)

    def _verify(self) -> Verification:
        """Compare with the unpatched model, at sizes that were not traced, and with its own generate."""
        plan, bundle, captured = self.result("plan"), self.result("clean up"), self.result("capture")
        oracle = Oracle(self._model, plan)
        export = TracedExport(oracle, plan, captured, self._traced, bundle, self.result("load").processor)
        try:
            verification, bundle = self._create_verifier(bundle).verify(export)
        except GraphMismatch as mismatch:
            patch = oracle.find_unfaithful_patch(self.patches.enabled, captured[mismatch.part].part, mismatch.case)
            if patch is None:
                raise
            raise blame_patch(patch, "with it alone, PyTorch's own result changes", mismatch) from None
        notes = (*bundle.record.notes, *verification.notes)
        self.verified = replace(bundle, record=replace(bundle.record, notes=notes))
        return verification
