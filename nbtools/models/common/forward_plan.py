"""Plan a model that makes one forward pass, from a description of its inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from nbtools.bundle.specs import Axis, ForwardSpec, InputSpec, Plain
from nbtools.conversion.outputs import call_forward
from nbtools.conversion.plan import BATCH, LENGTH, Case, PartPlan, Plan, PortPlan
from nbtools.conversion.verification.forward import VariedCase
from nbtools.data.dummy_inputs import draw_dummy_inputs
from nbtools.data.inputs import LONGEST_SOURCE, Arrays
from nbtools.models.common.plans import get_declared_positions, get_height_and_width

BATCH_AXIS = Axis(typical=2)
RETURN_DICT: dict[str, Plain] = {"return_dict": True}
DEFAULT_SETTINGS: dict[str, tuple[Plain, ...]] = {
    "return_dict": (True,),
    "output_attentions": (False,),
    "output_hidden_states": (False,),
    "interpolate_pos_encoding": (False,),
}

_LONG_AXIS = 66
_CHECKED_BATCH_SIZES = (3, 1, 5, 1)
_PADDED = (True, True, False, True, False)
_MAX_INPUT_ELEMENTS = 1_000_000


@dataclass
class Signature:
    """A model's inputs and their dynamic axes.

    Attributes:
        inputs: The inputs of all graphs, by name.
        axes: The dynamic axes, by name.
        sizes: For an axis with special needs, the size to trace at and four sizes to verify at.
        adjust: Turns random dummy inputs into ones that are valid for the model.
    """

    inputs: dict[str, InputSpec]
    axes: dict[str, Axis]
    sizes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    adjust: Callable[[Arrays], Arrays] = lambda arrays: arrays

    def part(
        self,
        name: str,
        inputs: Iterable[str],
        outputs: Iterable[str],
        call: Callable[..., Mapping[str, Any]] = call_forward,
        **more: Any,
    ) -> PartPlan:
        """Plan one graph that takes some of the inputs, with the sizes to trace and to verify it at."""
        taken = {each: self.inputs[each] for each in inputs}
        axes = {axis: self.axes[axis] for each in taken.values() for axis in each.shape if isinstance(axis, str)}
        traced, *checks = [
            Case({axis: self._sizes(axis)[at] for axis in axes}, padded and _has_mask(taken))
            for at, padded in enumerate(_PADDED)
        ]
        per_row = sum(np.prod([traced.size(dim) for dim in each.shape[1:]]) for each in taken.values())
        # Where only the batch varies, two batch sizes suffice, and such models are costly to run.
        checks = checks[:2] if axes.keys() <= self._batches else checks

        def draw(case: Case) -> Arrays:
            arrays = draw_dummy_inputs(taken, axes, case.sizes, case.padded)
            return self.adjust(case.vary(taken, arrays) if isinstance(case, VariedCase) else arrays)

        return PartPlan(
            name,
            tuple(PortPlan(each, shape=spec.shape) for each, spec in taken.items()),
            tuple(map(PortPlan, outputs)),
            traced,
            tuple({str(check): check for check in checks}.values()),
            longest={axis: each.longest for axis, each in axes.items() if each.longest},
            least={axis: each.least for axis, each in axes.items()},
            draw=draw,
            most_rows=min(PartPlan.most_rows, max(*_CHECKED_BATCH_SIZES, int(_MAX_INPUT_ELEMENTS // per_row))),
            call=call,
            **more,
        )

    def plan(self, parts: Sequence[PartPlan], *, whole: PartPlan | None = None, **spec: Any) -> Plan:
        """Combine graphs into a plan. `spec` sets fields of `ForwardSpec`.

        By default the model's outputs are those of `whole`, or else those of the last graph.
        """
        last = whole or parts[-1]
        usual = {
            "outputs": tuple(each.name for each in last.outputs),
            "settings": DEFAULT_SETTINGS,
            "passed": last.overrides,
        }
        return Plan(tuple(parts), ForwardSpec(self.inputs, self.axes, **{**usual, **spec}), whole=whole)

    @property
    def _batches(self) -> set[int | str]:
        return {each.shape[0] for each in self.inputs.values() if each.shape}

    def _sizes(self, name: str) -> Sequence[int]:
        axis = self.axes[name]
        if name in self.sizes:
            return self.sizes[name]
        if name in self._batches:
            return [
                axis.typical,
                *(rows + (axis.typical - BATCH_AXIS.typical) * (rows > 1) for rows in _CHECKED_BATCH_SIZES),
            ]
        usual = axis.typical
        wanted = usual, usual + usual // 4 + 10, axis.least, usual // 3, max(_LONG_AXIS, usual + usual // 2 + 1)
        return [min(max(size, axis.least), axis.longest or size + axis.least) for size in wanted]


def list_settings(config: Any) -> dict[str, tuple[Plain, ...]]:
    """List the `forward` settings that a graph with all outputs honours, including those that the config turns on."""
    asked = [name for name in ("output_attentions", "output_hidden_states") if getattr(config, name, False)]
    return {**DEFAULT_SETTINGS, **dict.fromkeys(asked, (True,))}


def text_inputs(vocab_size: int, token_types: int = 0) -> dict[str, InputSpec]:
    """Describe a text encoder's inputs. It takes `token_type_ids` if there are any `token_types`."""
    shape = BATCH, LENGTH
    types = {"token_type_ids": InputSpec("ids", shape, "int64", (0, token_types - 1), default=0)}
    return {
        "input_ids": InputSpec("ids", shape, "int64", (0, vocab_size - 1)),
        "attention_mask": InputSpec("mask", shape, "int64", default=1),
        **(types if token_types else {}),
    }


def text_axis(model: torch.nn.Module, config: Any, typical: int = 7) -> Axis:
    """Describe the sequence axis, limited by the position table if there is one."""
    if longest := _measure_position_table(model, config):
        return Axis(min(typical, longest), longest=longest)
    return Axis(typical, longest=max(get_declared_positions(config) or 0, LONGEST_SOURCE))


def count_positions(model: torch.nn.Module, config: Any, side: str) -> int | None:
    """Count the positions that an encoder or a decoder is made for, which may be fewer than its config declares."""
    own: int | None = getattr(config, f"max_{side}_position_embeddings", None)
    return own or _measure_position_table(model, config) or get_declared_positions(config)


def _measure_position_table(model: torch.nn.Module, config: Any) -> int | None:
    """Count the usable rows of the position table. RoBERTa's start after its padding entry."""
    declared = get_declared_positions(config) or 0
    for path, module in model.named_modules():
        is_table = isinstance(module, torch.nn.Embedding) and ("position" in path or path.endswith("wpe"))
        if is_table and declared and module.num_embeddings >= declared:
            offset = 0 if module.padding_idx is None else module.padding_idx + 1
            return int(min(declared, module.num_embeddings - offset))
    return None


def image_input(config: Any, batch: str = BATCH) -> InputSpec:
    """Describe `pixel_values` at the image size of the config."""
    return InputSpec("values", (batch, config.num_channels, *get_height_and_width(config.image_size)))


def _has_mask(inputs: Mapping[str, InputSpec]) -> bool:
    return any(each.kind == "mask" for each in inputs.values())
