"""`nb.export` and `nb.stepwise`: start a session from a PyTorch model."""

from __future__ import annotations

from typing import Any

from nbtools.base.display import Displayable
from nbtools.base.interpreter import deferring_full_collections
from nbtools.bundle.bundle import Bundle
from nbtools.conversion.options import Options
from nbtools.conversion.pipeline import Pipeline
from nbtools.conversion.plan import Plan
from nbtools.conversion.stages import Stage, Stages
from nbtools.models.registry import create_task, load_families
from nbtools.patching import PatchSet
from nbtools.session.session import Session
from nbtools.session.workspace import Workspace


class Stepwise(Displayable):
    """An export that runs a stage at a time. After a failure the earlier stages stay: change a patch and go on.

    Attributes:
        stages: The stages, by name or number.
        patches: The patches that hold during tracing.
        model: The PyTorch model, once it is loaded.
        plan: The graphs to make, with their inputs, outputs and dynamic axes.
        programs: What `torch.export` captured.
        raw: The graphs as translated, before clean-up.
    """

    def __init__(self, model: Any, options: Options) -> None:
        self._pipeline = Pipeline(model, options, load_families().values(), create_task)

    @property
    def stages(self) -> Stages:
        """load, plan, patch, capture, translate, clean up and verify, each with its `.status` and `.result`."""
        return self._pipeline.stages

    @property
    def patches(self) -> PatchSet:
        """Your own patches and, once the model is loaded, its family's. A change reruns the stages from `patch` on."""
        return self._pipeline.patches

    @property
    def model(self) -> Any:
        """The PyTorch model that is traced."""
        return self._pipeline.result("load").model

    @property
    def plan(self) -> Plan:
        """The graphs to make, with their inputs, outputs and dynamic axes."""
        plan: Plan = self._pipeline.result("plan")
        return plan

    @property
    def programs(self) -> dict[str, Any]:
        """The captured `torch.export.ExportedProgram` of each part."""
        return {part: captured.program for part, captured in self._pipeline.result("capture").items()}

    @property
    def raw(self) -> Bundle:
        """The graphs as translated, before any clean-up. `nb.view` and `nb.diff` take them."""
        raw: Bundle = self._pipeline.result("translate")
        return raw

    def next(self) -> Stage:
        """Run the next stage, or the failed one again.

        Returns:
            That `Stage`, with its `.status` and `.result`.
        """
        return self._pipeline.advance()

    def finish(self) -> Session:
        """Run the remaining stages.

        Returns:
            A `Session` on the verified graphs.
        """
        with deferring_full_collections():
            while self._pipeline.upcoming:
                self.next()
        bundle = self._pipeline.verified
        workspace = Workspace(bundle, self.model)
        workspace.log.patches = tuple(self.patches.enabled)
        return Session(bundle, workspace)


def stepwise(
    model: Any, *, task: str | None = None, processor: Any = None, opset: int = 23, **options: Any
) -> Stepwise:
    """Prepare an export that runs a stage at a time. Nothing runs until `next()` or `finish()`.

    Args:
        model: A hub id, a folder, or a PyTorch model, which is left exactly as it was found.
        task: The head to load, such as `"text-classification"`. By default it is the checkpoint's own.
        processor: A tokenizer or processor to use in place of the checkpoint's, or where to load one from.
        opset: The ONNX opset.
        **options: `layout` (`"monolith"`, `"merged"` or `"split"`), `sample` (an input for a model that no family
            knows), `vocoder`, `patches` (a list of `nb.Patch`), `copy_blocks=False` (trace every block), `revision`,
            `cache_dir` and `trust_remote_code`.

    Returns:
        A `Stepwise`.
    """
    return Stepwise(model, Options.of(task=task, processor=processor, opset=opset, **options))


def export(model: Any, *, task: str | None = None, processor: Any = None, opset: int = 23, **options: Any) -> Session:
    """Export a model to ONNX, and verify it against PyTorch at sizes that were not traced.

    Args:
        model: A hub id, a folder, or a PyTorch model, which is left exactly as it was found.
        task: The head to load, such as `"text-classification"`. By default it is the checkpoint's own.
        processor: A tokenizer or processor to use in place of the checkpoint's, or where to load one from.
        opset: The ONNX opset.
        **options: `layout` (`"monolith"`, `"merged"` or `"split"`), `sample` (an input for a model that no family
            knows), `vocoder`, `patches` (a list of `nb.Patch`), `copy_blocks=False` (trace every block), `revision`,
            `cache_dir` and `trust_remote_code`.

    Returns:
        A `Session` on the verified graphs.

    Raises:
        nb.Error: If the model cannot be loaded or traced, or the graphs differ from PyTorch. It names the cause.
    """
    return stepwise(model, task=task, processor=processor, opset=opset, **options).finish()
