"""Trace one graph of the plan with `torch.export`, and record what the tracer assumed about sizes."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch

from nbtools.base.errors import Error
from nbtools.compat.torch_export import disable_fake_tensor_cache, record_less_metadata
from nbtools.conversion.plan import PartPlan, build_inputs
from nbtools.conversion.quiet import quiet
from nbtools.conversion.source_location import track_modules
from nbtools.conversion.tracing.assumptions import Assumption, convert_guards
from nbtools.conversion.tracing.blocks import BlockStack, CopyDecision
from nbtools.conversion.tracing.symbolic_len import keep_int_symbolic
from nbtools.conversion.tracing.value_sizes import refuse_thresholds, remove_no_op_nodes, use_real_tensors
from nbtools.conversion.tracing.wrapper import FlatModel
from nbtools.patching import apply_patches

PATCH_ADVICE = "Add a patch that computes the same in a traceable way, or switch one off (see nb.stepwise), and go on."


class FrozenSize(Error):
    """The trace made a dynamic axis constant. Tracing all blocks instead of copying them would not help."""


@dataclass(frozen=True)
class Captured:
    """The result of tracing one graph."""

    part: PartPlan
    program: torch.export.ExportedProgram
    traced_part: PartPlan
    """`part` without the KV cache inputs and outputs of the blocks that were not traced."""
    stacks: list[BlockStack]
    """The stacks of which the program holds only some blocks."""
    assumptions: list[Assumption]
    weights: dict[str, torch.Tensor]
    """Every parameter and buffer of the whole model as it was traced, under each of its names."""
    notes: tuple[str, ...]

    @property
    def shallow(self) -> Captured:
        """This capture, as if the model had only the blocks that were traced."""
        return replace(self, part=self.traced_part, stacks=[])


def capture(model: torch.nn.Module, part: PartPlan, decisions: Sequence[CopyDecision]) -> Captured:
    """Trace `part`, without the blocks that `decisions` says to copy."""
    stacks = [decision.stack for decision in decisions if decision.stack]
    weights = dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])
    traced = part.with_layers(stacks[-1].traced) if decisions and decisions[-1].stack else part
    wrapper = FlatModel(model, traced)
    tensors = wrapper.to_tensors(build_inputs(traced, part.traced))
    # AUTO lets a size freeze without an error, so that `_refuse_frozen` can say where it happened.
    dynamic = tuple(dict.fromkeys(each.dynamic_axes, torch.export.Dim.AUTO) for each in traced.inputs)
    log = _GuardLog()
    with (
        wrapper.register_forward_pre_hook(log.start),
        apply_patches([patch for stack in stacks for patch in stack.create_shortening_patches(model)]),
        track_modules(model, "tracing", PATCH_ADVICE, log.note),
        quiet("torch.fx.experimental.symbolic_shapes"),
        # With so few blocks the cache is hardly ever hit, and filling it takes two fifths of the time.
        disable_fake_tensor_cache(),
        record_less_metadata(),
        use_real_tensors(part),
        keep_int_symbolic(model) if part.reads_sizes_from_values else nullcontext(),
        torch.no_grad(),
    ):
        program = torch.export.export(wrapper, tensors, dynamic_shapes=(dynamic,), strict=False)
    if part.reads_sizes_from_values:
        refuse_thresholds(log.shape_env, part)
        remove_no_op_nodes(program)
    assumptions = convert_guards(log.shape_env.guards, log.modules, log.axes)
    _refuse_frozen(program, traced, assumptions)
    notes = tuple(note for decision in decisions for note in decision.notes)
    return Captured(part, program, traced, stacks, assumptions, weights, notes)


class _GuardLog:
    """Records in which module each guard arose. A guard is a condition on sizes that the tracer relies on."""

    def __init__(self) -> None:
        self.shape_env: Any = None
        self.axes: dict[sympy.Expr, str] = {}
        self.modules: list[str] = []

    def start(self, wrapper: FlatModel, tensors: tuple[torch.Tensor, ...]) -> None:
        """Find the tracer's shape environment, and its symbol for each dynamic axis. This is a forward pre-hook."""
        self.shape_env = tensors[0].fake_mode.shape_env
        for each, tensor in zip(wrapper.part.inputs, tensors, strict=True):
            self.axes.update({tensor.shape[index].node.expr: axis for index, axis in each.dynamic_axes.items()})

    def note(self, module: str) -> None:
        """Attribute the guards that are new since the last call to `module`."""
        self.modules += [module] * (len(self.shape_env.guards) - len(self.modules))


def _refuse_frozen(program: torch.export.ExportedProgram, part: PartPlan, assumptions: list[Assumption]) -> None:
    """Raise if a dynamic axis became a constant, and name the guard that caused it."""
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
