"""Pages for an export: its stages, each stage's result, and its patches."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from nbtools.base.wording import format_count
from nbtools.render.page import Block, Code, Collapsible, Page, Table, Text, describe, describes
from nbtools.render.results.session import tabulate_io

if TYPE_CHECKING:
    from nbtools.bundle.bundle import ExportRecord
    from nbtools.conversion.loading.model import LoadedModel
    from nbtools.conversion.plan import Plan
    from nbtools.conversion.stages import Stage, Stages
    from nbtools.conversion.tracing.capture import Captured
    from nbtools.conversion.verification.checks import Verification
    from nbtools.patching import Patch, PatchSet
    from nbtools.session.exporting import Stepwise


@describes("Stepwise")
def _describe_stepwise(export: Stepwise) -> Page:
    return _describe_stages(export.stages)


@describes("Stages")
def _describe_stages(stages: Stages) -> Page:
    rows = [(stage.name, _format_status(stage), stage.purpose) for stage in stages]
    errors = [Text(str(stage.error), "bad") for stage in stages if stage.error]
    done = sum(stage.status == "done" for stage in stages)
    return Page(
        f"Export: {done} of {len(stages)} stages done", [Table(("Stage", "Status", "What it does"), rows), *errors]
    )


@describes("Stage")
def _describe_stage(stage: Stage) -> Page:
    blocks: list[Block] = [Text(stage.purpose, "quiet")]
    if stage.error:
        blocks.append(Text(str(stage.error), "bad"))
    if stage.result is not None:
        results = stage.result.values() if isinstance(stage.result, dict) else [stage.result]
        blocks += map(describe, results)
    return Page(f"Stage {stage.name}: {_format_status(stage)}", blocks)


def _format_status(stage: Stage) -> str:
    return f"done in {stage.seconds:.1f} s" if stage.status == "done" else stage.status


@describes("LoadedModel")
def _describe_loaded(loaded: LoadedModel) -> Page:
    origin = loaded.origin
    rows = [
        ("Family", f"{origin.family} ({origin.task})"),
        ("Parameters", f"{sum(weight.numel() for weight in loaded.model.parameters()):,}"),
        ("Processor", "none, so the inputs are given as tensors" if loaded.processor is None else "included"),
        *([("Hub", f"{origin.hub_id} at {str(origin.revision)[:12]}")] if origin.hub_id else []),
        *loaded.estimate.tabulate(),
    ]
    return Page(str(origin.model_class), [Table(("", ""), rows), *_describe_notes(loaded.notes)])


@describes("Plan")
def _describe_plan(plan: Plan) -> Page:
    blocks: list[Block] = []
    for part in plan.parts:
        ports = [
            (side, each.name, each.port, each.shape)
            for side, group in (("in", part.inputs), ("out", part.outputs))
            for each in group
        ]
        traced_sizes = Text(
            f"Traced at {part.traced}." + "".join(f" Repeated blocks: {path}." for path in part.stacks), "quiet"
        )
        blocks.append(Page(part.name, [tabulate_io(ports), traced_sizes]))
    return Page(f"Plan: {format_count(len(plan.parts), 'graph')}", [*blocks, *_describe_notes(plan.notes)])


@describes("Patch")
def _describe_patch(patch: Patch) -> Page:
    return Page(f"Patch {patch.name}", [Text(patch.reason)])


@describes("PatchSet")
def _describe_patches(patches: PatchSet) -> Page:
    def state(patch: Patch) -> str:
        if patch not in patches.enabled:
            return "off"
        return "on" if patches.hits is None else _format_hits(patches.hits[patch.name] if patch.is_called else None)

    return Page("Patches", [_tabulate_patches([(patch.name, state(patch), patch.reason) for patch in patches])])


@describes("ExportRecord")
def _describe_record(record: ExportRecord) -> Page:
    rows = [(use.name, _format_hits(use.hits), use.reason) for use in record.patches]
    return Page("Export record", [*_describe_notes(record.notes), _tabulate_patches(rows)])


def _tabulate_patches(rows: list[tuple[str, str, str]]) -> Block:
    return Table(("Patch", "State", "Why"), rows) if rows else Text("No patches.", "quiet")


def _format_hits(hits: int | None) -> str:
    """Say how often the trace called a patch. `None` is for a patch that sets a value and is never called."""
    return "set" if hits is None else f"hit {format_count(hits, 'time')}" if hits else "never hit"


@describes("Captured")
def _describe_captured(captured: Captured) -> Page:
    graph: Any = captured.program.graph
    calls = [node.format_node() for node in graph.nodes if node.op == "call_function"]
    blocks = [*_describe_notes(captured.notes), Collapsible("The captured program", [Code("\n".join(calls))])]
    if captured.assumptions:
        title = f"{format_count(len(captured.assumptions), 'assumption')} about sizes, which verification tests"
        blocks.append(Collapsible(title, [Code("\n".join(map(str, captured.assumptions)))]))
    return Page(f"{captured.part.name}: {format_count(len(calls), 'operation')}", blocks)


@describes("Verification")
def _describe_verification(verification: Verification) -> Page:
    rows = [
        (check.part, str(check.case), check.output, f"{check.error:.1e}", f"{check.allowed:.1e}")
        for check in verification.checks
    ]
    table = Table(("Graph", "Sizes", "Worst output", "Error", "Tolerance"), rows)
    return Page(
        "Verification",
        [
            Text(f"Matches PyTorch in {len(rows)} test cases that were not traced.", "good"),
            table,
            *_describe_notes(verification.notes),
        ],
    )


def _describe_notes(notes: Iterable[str]) -> list[Block]:
    return [Text(note, "quiet") for note in notes]
