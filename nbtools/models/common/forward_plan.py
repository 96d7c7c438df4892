"""The plan of a model with one forward pass, from what its inputs are."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from nbtools.bundle.specs import Axis, ForwardSpec, InputSpec, Plain
from nbtools.conversion.outputs import whole_pass
from nbtools.conversion.plan import BATCH, LENGTH, Case, PartPlan, Plan, PortPlan
from nbtools.conversion.verification.forward import VariedCase
from nbtools.data.dummy_inputs import draw_dummy_inputs
from nbtools.data.inputs import LONGEST_SOURCE, Arrays
from nbtools.models.common.plans import declared_positions, sides_of

ROWS = Axis(typical=2)
AS_DICT: dict[str, Plain] = {"return_dict": True}
USUAL_SETTINGS: dict[str, tuple[Plain, ...]] = {
    "return_dict": (True,),
    "output_attentions": (False,),
    "output_hidden_states": (False,),
    "interpolate_pos_encoding": (False,),
}

_LONG = 66
_CHECKED_ROWS = (3, 1, 5, 1)
_PADDED = (True, True, False, True, False)
_MOST_NUMBERS = 1_000_000


@dataclass
class Signature:
    """A model's inputs and their axes. Its parts take some of them each."""

    inputs: dict[str, InputSpec]
    axes: dict[str, Axis]
    sizes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """For an axis with needs of its own: the size to trace at, and four to verify at."""
    adjust: Callable[[Arrays], Arrays] = lambda arrays: arrays
    """Turns random inputs into ones that the model makes sense of."""

    def part(
        self,
        name: str,
        inputs: Iterable[str],
        outputs: Iterable[str],
        call: Callable[..., Mapping[str, Any]] = whole_pass,
        **more: Any,
    ) -> PartPlan:
        taken = {each: self.inputs[each] for each in inputs}
        axes = {axis: self.axes[axis] for each in taken.values() for axis in each.shape if isinstance(axis, str)}
        traced, *checks = [
            Case({axis: self._sizes(axis)[at] for axis in axes}, padded and _has_mask(taken))
            for at, padded in enumerate(_PADDED)
        ]
        per_row = sum(np.prod([traced.size(dim) for dim in each.shape[1:]]) for each in taken.values())
        # Where only the batch varies, one row and several say it all, and such models are costly to run.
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
            most_rows=min(PartPlan.most_rows, max(*_CHECKED_ROWS, int(_MOST_NUMBERS // per_row))),
            call=call,
            **more,
        )

    def plan(self, parts: Sequence[PartPlan], *, whole: PartPlan | None = None, **spec: Any) -> Plan:
        """`spec` are further `ForwardSpec`. By default the model's outputs are those of `whole`, or the last part."""
        last = whole or parts[-1]
        usual = {
            "outputs": tuple(each.name for each in last.outputs),
            "settings": USUAL_SETTINGS,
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
            return [axis.typical, *(rows + (axis.typical - ROWS.typical) * (rows > 1) for rows in _CHECKED_ROWS)]
        usual = axis.typical
        wanted = usual, usual + usual // 4 + 10, axis.least, usual // 3, max(_LONG, usual + usual // 2 + 1)
        return [min(max(size, axis.least), axis.longest or size + axis.least) for size in wanted]


def list_settings(config: Any) -> dict[str, tuple[Plain, ...]]:
    """For a graph with every output of the model, among them those that its config asks for."""
    asked = [name for name in ("output_attentions", "output_hidden_states") if getattr(config, name, False)]
    return {**USUAL_SETTINGS, **dict.fromkeys(asked, (True,))}


def text_inputs(vocab_size: int, token_types: int = 0) -> dict[str, InputSpec]:
    shape = BATCH, LENGTH
    types = {"token_type_ids": InputSpec("ids", shape, "int64", (0, token_types - 1), default=0)}
    return {
        "input_ids": InputSpec("ids", shape, "int64", (0, vocab_size - 1)),
        "attention_mask": InputSpec("mask", shape, "int64", default=1),
        **(types if token_types else {}),
    }


def text_axis(model: Any, config: Any, typical: int = 7) -> Axis:
    """A position table ends the text. RoBERTa's begins behind its padding entry, and so holds fewer than it says."""
    declared = declared_positions(config) or 0
    for path, module in model.named_modules():
        is_table = isinstance(module, torch.nn.Embedding) and ("position" in path or path.endswith("wpe"))
        if is_table and declared and module.num_embeddings >= declared:
            offset = 0 if module.padding_idx is None else module.padding_idx + 1
            longest = min(declared, module.num_embeddings - offset)
            return Axis(min(typical, longest), longest=longest)
    return Axis(typical, longest=max(declared, LONGEST_SOURCE))


def pixels(config: Any, batch: str = BATCH) -> InputSpec:
    return InputSpec("values", (batch, config.num_channels, *sides_of(config.image_size)))


def _has_mask(inputs: Mapping[str, InputSpec]) -> bool:
    return any(each.kind == "mask" for each in inputs.values())
