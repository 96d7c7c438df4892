"""Trace one part with `torch.export`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch._dynamo

from nbtools.base.errors import Error
from nbtools.conversion.plan import PartPlan, sample
from nbtools.conversion.quiet import quiet
from nbtools.conversion.source_location import following
from nbtools.conversion.tracing.assumptions import Assumption, assumptions_from
from nbtools.conversion.tracing.blocks import TRACED, Shortcut, Stack
from nbtools.conversion.tracing.wrapper import FlatModel
from nbtools.patching import apply_patches

PATCH_ADVICE = "Add a patch that says the same in a traceable way, or switch one off (see nb.stepwise), and go on."


class FrozenSize(Error):
    """The model does this by itself, so tracing more of its blocks is no cure."""


@dataclass(frozen=True)
class Captured:
    part: PartPlan
    program: Any
    """The `torch.export.ExportedProgram`."""
    traced_part: PartPlan
    """`part` without the cache ports of the blocks that were left out."""
    stacks: list[Stack]
    """Those of which the program holds only the first blocks."""
    assumptions: list[Assumption]
    weights: dict[str, Any]
    """Every parameter and buffer of the whole model as it was traced, under each of its names."""
    notes: tuple[str, ...]

    @property
    def shallow(self) -> Captured:
        """As if the model had only the blocks that were traced."""
        return replace(self, part=self.traced_part, stacks=[])


def capture(model: Any, part: PartPlan, shortcuts: Sequence[Shortcut]) -> Captured:
    stacks = [shortcut.stack for shortcut in shortcuts if shortcut.stack]
    weights = dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])
    traced = part.with_layers(TRACED) if shortcuts and shortcuts[-1].stack else part
    wrapper = FlatModel(model, traced)
    tensors = wrapper.tensors(sample(traced, part.traced))
    # AUTO lets a size freeze without an error, so that the one below can say where it happened.
    dynamic = tuple(dict.fromkeys(each.dynamic_axes, torch.export.Dim.AUTO) for each in traced.inputs)
    log = _GuardLog()
    with (
        wrapper.register_forward_pre_hook(log.start),
        apply_patches([stack.shortened(model) for stack in stacks]),
        following(model, "tracing", PATCH_ADVICE, log.note),
        quiet("torch.fx.experimental.symbolic_shapes"),
        # Nearly every call in two blocks is new, and filling this cache takes two fifths of the time.
        torch._dynamo.config.patch(fake_tensor_cache_enabled=False),
        torch.no_grad(),
    ):
        program = torch.export.export(wrapper, tensors, dynamic_shapes=(dynamic,), strict=False)
    assumptions = assumptions_from(log.shape_env.guards, log.modules, log.axes)
    _refuse_frozen(program, traced, assumptions)
    notes = tuple(note for shortcut in shortcuts for note in shortcut.notes)
    return Captured(part, program, traced, stacks, assumptions, weights, notes)


class _GuardLog:
    """Follows the conditions that the tracer notes, to tell in which module each one arose."""

    def __init__(self) -> None:
        self.shape_env: Any = None
        self.axes: dict[Any, str] = {}
        self.modules: list[str] = []

    def start(self, wrapper: FlatModel, tensors: tuple[Any, ...]) -> None:
        self.shape_env = tensors[0].fake_mode.shape_env
        for each, tensor in zip(wrapper.part.inputs, tensors, strict=True):
            self.axes.update({tensor.shape[index].node.expr: axis for index, axis in each.dynamic_axes.items()})

    def note(self, module: str) -> None:
        self.modules += [module] * (len(self.shape_env.guards) - len(self.modules))


def _refuse_frozen(program: Any, part: PartPlan, assumptions: list[Assumption]) -> None:
    inputs = {node.name: node.meta["val"] for node in program.graph.find_nodes(op="placeholder")}
    for each, name in zip(part.inputs, program.graph_signature.user_inputs, strict=True):
        for index, axis in each.dynamic_axes.items():
            size = inputs[name].shape[index]
            if isinstance(size, int) or size.node.expr.is_number:
                equalities = [one for one in assumptions if one.condition.is_Equality]
                causes = [one for one in equalities if {str(each) for each in one.condition.free_symbols} == {axis}]
                cause = next(iter(causes + equalities), None)
                raise FrozenSize(
                    f"Tracing froze {axis} at {size}{f': it assumed {cause}' if cause else ''}. A Python int(), "
                    f"len(), range() or comparison of a size does that. {PATCH_ADVICE}"
                )
