"""The stages in order: what has run, what failed, and where to pick up."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from nbtools.base import progress
from nbtools.base.errors import Error, explain_errors
from nbtools.bundle.bundle import Bundle, ExportRecord, PatchUse
from nbtools.conversion.family import Family, collect_family_options
from nbtools.conversion.loading.model import Loaded, check_source, load
from nbtools.conversion.options import Options
from nbtools.conversion.plan import Plan, sample
from nbtools.conversion.source_location import following
from nbtools.conversion.stages import Stage, Stages
from nbtools.conversion.tracing import blocks
from nbtools.conversion.tracing.capture import PATCH_ADVICE, Captured, FrozenSize, capture
from nbtools.conversion.tracing.cleanup import WeightStore, clean_up
from nbtools.conversion.tracing.translate import translate
from nbtools.conversion.tracing.wrapper import FlatModel
from nbtools.conversion.verification.checks import FOR_A_FEW_RUNS, Mismatch, Verification, is_wrong_at
from nbtools.conversion.verification.generation import GenerateDiffers
from nbtools.conversion.verification.oracle import Oracle
from nbtools.conversion.verification.verifier import TracedExport, Verifier
from nbtools.patching import Patch, PatchSet, apply_patches
from nbtools.patching.inference import inference_mode
from nbtools.runtime.runner import Runner


class UnfaithfulPatch(Error):
    """A patch changes what the model computes. Tracing again is no cure."""


@contextmanager
def _working(stage: str) -> Iterator[None]:
    advice = "Check that the model runs in PyTorch." if stage in ("load", "plan") else PATCH_ADVICE
    # Some models draw random numbers even at inference.
    with progress.task(stage), explain_errors(f"The stage {stage!r} failed", advice), torch.random.fork_rng(devices=[]):
        yield


class Pipeline:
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
        self._first_plan: Stage | None = None
        self._is_copying = False
        self._traced = Bundle({})
        self.verified = Bundle({})
        """What the last stage passed, with the facts that it found."""
        self.patches = PatchSet(on_change=self._patches_changed)
        for patch in options.patches:
            self.patches.add(patch)

    @property
    def stages(self) -> Stages:
        return Stages(self._ran.get(name) or Stage(name, str(work.__doc__)) for name, work in self._work.items())

    @property
    def upcoming(self) -> Stage | None:
        return next((stage for stage in self.stages if stage.status != "done"), None)

    def result(self, name: str) -> Any:
        if self.stages[name].status != "done":
            raise Error(f"The stage {name!r} has not run yet. Call next() until it has.")
        return self._ran[name].result

    def advance(self) -> Stage:
        """Run the next stage. If it fails and there is a humbler way, everything up to it runs again that way."""
        if (stage := self.upcoming) is None:
            raise Error("Every stage has run. Call finish() to get the session.")
        try:
            self._run(stage)
        except Error as error:
            if not self._retreat(error):
                raise
            while self.stages[stage.name].status != "done":
                self.advance()
        return self._ran[stage.name]

    def _retreat(self, error: Error) -> bool:
        """From copied blocks to a plain trace, and from there to the plan's fallback."""
        if isinstance(error, UnfaithfulPatch | GenerateDiffers):
            return False
        fault, planned = str(error).removesuffix(PATCH_ADVICE).strip(), self._ran.get("plan")
        if self._is_copying and self._may_be_the_copies(error):
            self._copy_fault = fault
        elif planned and self.stages["patch"].status == "done" and (humbler := planned.result.fallback):
            notes = (*humbler.notes[:-1], f"{humbler.notes[-1]} {fault}")
            self._ran["plan"], self._copy_fault = replace(planned, result=replace(humbler, notes=notes)), None
            self._first_plan = planned
        else:
            return False
        self._rewind("capture")
        return True

    def _may_be_the_copies(self, error: Error) -> bool:
        """A fault that the traced blocks have by themselves would only come again, after a much longer trace."""
        if isinstance(error, FrozenSize) or self.stages["translate"].status == "failed":
            return False
        if not isinstance(error, Mismatch):
            return True
        captured, plan = self.result("capture"), self.result("plan")
        stacks = {stack for each in captured.values() for stack in each.stacks}
        oracle = Oracle(self._model, replace(plan, parts=tuple(each.traced_part for each in captured.values())))
        shallow = captured[error.part].shallow
        with _working("verify"), apply_patches([stack.shortened(self._model) for stack in stacks]):
            graph = clean_up(self.result("translate")[error.part], shallow, WeightStore())
            return not is_wrong_at(error.case, oracle, Runner(graph, FOR_A_FEW_RUNS, error.part), shallow)

    def _run(self, stage: Stage) -> None:
        started = time.perf_counter()
        try:
            with _working(stage.name):
                result = self._work[stage.name]()
        except Error as error:
            self._ran[stage.name] = replace(stage, status="failed", error=error)
            raise
        self._ran[stage.name] = Stage(stage.name, stage.purpose, "done", result, time.perf_counter() - started)

    def _patches_changed(self) -> None:
        self._rewind("patch")
        if self._first_plan:
            self._ran["plan"] = self._first_plan
        self._copy_fault = None

    def _rewind(self, first: str) -> None:
        names = list(self._work)
        for name in names[names.index(first) :]:
            self._ran.pop(name, None)
        self._is_copying, self.patches.hits = False, None

    @property
    def _model(self) -> Any:
        return self.result("load").model

    def _load(self) -> Loaded:
        """Get the model in float32, with its processor, and find its family."""
        loaded = load(self._source, self._options, self._families)
        self.patches.add_defaults(loaded.family.patches(loaded.model))
        return loaded

    def _plan(self) -> Plan:
        """Decide the parts, their ports and their dynamic axes."""
        with (
            apply_patches(inference_mode(self._model)),
            following(self._model, "running PyTorch", "Mend the model first."),
        ):
            loaded = self.result("load")
            return loaded.family.plan(self._model, replace(self._options, processor=loaded.processor))

    def _patch(self) -> PatchSet:
        """Try the patches on one real forward pass, and take them off again."""
        plan = self.result("plan")
        with (
            apply_patches([*inference_mode(self._model), *self.patches.enabled]),
            following(self._model, "running with patches", "Mend the patch, or switch it off."),
        ):
            for part in plan.parts:
                FlatModel(self._model, part).run(sample(part, part.traced))
        return self.patches

    def _capture(self) -> dict[str, Captured]:
        """Trace the patched model with torch.export."""
        captured = {}
        with apply_patches(inference_mode(self._model)), apply_patches(self.patches.enabled) as hits:
            for part in self.result("plan").parts:
                paths = part.stacks if self._options.copy_blocks else ()
                shortcuts = [blocks.shortcut(self._model, path, self._copy_fault) for path in paths]
                self._is_copying |= any(shortcut.stack for shortcut in shortcuts)
                captured[part.name] = capture(self._model, part, shortcuts)
        self.patches.hits = hits
        return captured

    def _translate(self) -> Bundle:
        """Turn the captured program into raw ONNX."""
        return Bundle({name: translate(each, self._options.opset) for name, each in self.result("capture").items()})

    def _clean_up(self) -> Bundle:
        """Simplify the graph, copy the repeated blocks, and store each weight once."""
        loaded, plan, captured, store = self.result("load"), self.result("plan"), self.result("capture"), WeightStore()
        notes = [*loaded.notes, *plan.notes, *(note for each in captured.values() for note in each.notes)]
        self._traced = Bundle(
            parts={name: clean_up(self.result("translate")[name], each, store) for name, each in captured.items()},
            ports={
                part.name: {each.name: each.port for each in part.inputs + part.outputs if each.port}
                for part in plan.parts
            },
            origin=loaded.origin,
            spec=plan.spec,
            record=ExportRecord(tuple(map(self._use_of, self.patches.enabled)), tuple(dict.fromkeys(notes))),
            assets=loaded.assets,
        )
        assembled: Bundle = plan.assemble(self._traced)
        return assembled

    def _use_of(self, patch: Patch) -> PatchUse:
        hits = self.patches.hits or Counter()
        return PatchUse(patch.name, patch.reason, hits[patch.name] if patch.is_called else None)

    def _verify(self) -> Verification:
        """Compare with the unpatched model, at sizes that were not traced, and with its own generate."""
        plan, bundle, captured = self.result("plan"), self.result("clean up"), self.result("capture")
        oracle = Oracle(self._model, plan)
        export = TracedExport(oracle, plan, captured, self._traced, bundle, self.result("load").processor)
        try:
            verification, bundle = self._create_verifier(bundle).verify(export)
        except Mismatch as mismatch:
            patch = oracle.find_unfaithful_patch(self.patches.enabled, captured[mismatch.part].part, mismatch.case)
            if patch is None:
                raise
            raise UnfaithfulPatch(
                f"{str(mismatch).removesuffix(PATCH_ADVICE)}The cause is the patch {patch.name!r}: with it alone, "
                "PyTorch's own result changes there. Mend it, or switch it off (see nb.stepwise)."
            ) from None
        notes = (*bundle.record.notes, *verification.notes)
        self.verified = replace(bundle, record=replace(bundle.record, notes=notes))
        return verification
