"""Test cases for a model of one forward pass, on dummy inputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from nbtools.bundle.bundle import Bundle
from nbtools.bundle.specs import ForwardSpec, InputSpec
from nbtools.data.cases import LONG_TEXT, CaseShape, build_mask
from nbtools.data.dummy_inputs import as_sentences, draw_dummy_inputs
from nbtools.data.inputs import Arrays
from nbtools.parity.cases.choosing import NUMBERS_PER_POSITION, choose_cases, describe_case, describe_length
from nbtools.parity.cases.targets import Targets
from nbtools.runtime.forward_pass import fill_defaults

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedConfig


def draw_forward_cases(
    bundle: Bundle, samples: Sequence[Arrays], model: torch.nn.Module, targets: Targets
) -> Iterator[tuple[Arrays, str]]:
    """Yield dummy inputs with their description. Each of `samples` shows which inputs go together in one pass."""
    configs = (getattr(module, "config", None) for module in model.modules())
    text_config = next((config for config in configs if hasattr(config, "vocab_size")), None)
    for feeds in samples:
        names = [name for name, array in fill_defaults(bundle.forward_spec, feeds).items() if array.size]
        yield from _CaseDrawer(bundle.forward_spec, names, text_config).build(bundle, targets)


class _CaseDrawer:
    """Draws the test cases for one set of inputs that go together, such as a text and an image."""

    def __init__(self, spec: ForwardSpec, names: Sequence[str], text_config: PreTrainedConfig | None) -> None:
        self._spec = spec
        self._text_config = text_config
        self._input_specs = {name: spec.inputs[name] for name in names}
        shapes = [spec.shape for spec in self._input_specs.values()]
        self._axes = list(dict.fromkeys(dim for shape in shapes for dim in shape if isinstance(dim, str)))
        self._batch_axes = [axis for axis in self._axes if any(shape[:1] == (axis,) for shape in shapes)]
        self._batch_axes.sort(key=lambda axis: axis != "batch_size")
        self._token_axes = {
            spec.shape[-1] for spec in self._input_specs.values() if spec.kind == "ids" and len(spec.shape) > 1
        }

    def build(self, bundle: Bundle, targets: Targets) -> Iterator[tuple[Arrays, str]]:
        reads_text = all(spec.kind != "values" for spec in self._input_specs.values())
        seen = set()
        for seed, (case, token) in enumerate(choose_cases(bundle, targets, self._count_positions, reads_text)):
            sizes = self._choose_sizes(case)
            if token is not None and not any(self._accepts_token(spec, token) for spec in self._input_specs.values()):
                continue
            feeds = self._draw(sizes, case, token, seed)
            description = self._describe(sizes, feeds, case, token)
            if description not in seen:
                seen.add(description)
                yield feeds, description

    def _choose_sizes(self, case: CaseShape) -> dict[str, int]:
        sizes = {}
        for name in self._axes:
            axis = self._spec.axes[name]
            if name in self._batch_axes:
                # Two batches, of texts and of images say, are also tried at sizes that differ.
                size = case.rows + self._batch_axes.index(name) * (case.rows > 1)
            elif name in self._token_axes:
                size = case.past + case.length
            else:
                size = self._choose_feature_size(axis.typical, case)
            sizes[name] = min(max(size, axis.least), axis.longest or max(size, axis.least))
        return sizes | (self._spec.fixed.sizes if self._spec.fixed else {})

    def _choose_feature_size(self, typical: int, case: CaseShape) -> int:
        """Size an axis that holds no tokens. Most cases keep the typical size, which the model is sure to accept."""
        if case.length >= LONG_TEXT:
            return 2 * typical
        return typical // 2 if case.padding == "right" or case.length == case.rows == 1 else typical

    def _count_positions(self, case: CaseShape) -> float:
        sizes = self._choose_sizes(case)
        counts = (
            np.prod([sizes[dim] if isinstance(dim, str) else dim for dim in spec.shape[1:]])
            / (NUMBERS_PER_POSITION if is_values else 1)
            for spec in self._input_specs.values()
            if (is_values := spec.kind == "values") or spec.kind == "ids"
        )
        return float(max([1, *counts]))

    def _draw(self, sizes: Mapping[str, int], case: CaseShape, token: int | None, seed: int) -> Arrays:
        feeds = draw_dummy_inputs(self._input_specs, self._spec.axes, sizes, False, seed)
        for name, spec in self._input_specs.items():
            if token is not None and self._accepts_token(spec, token):
                feeds[name][...] = token
            elif spec.kind == "mask" and feeds[name].ndim == 2:
                axis = self._spec.axes.get(str(spec.shape[1]))
                rows, length = feeds[name].shape
                # A recording keeps half its length, since a few frames of it would mostly magnify rounding.
                is_text = spec.shape[1] in self._token_axes
                shortest = max(axis.least if axis else 1, 1 if is_text else length // 2)
                side = "right" if case.padding == "left" and not is_text else case.padding
                feeds[name][...] = build_mask(rows, length, side, shortest)
        return as_sentences(self._text_config)(feeds)

    def _accepts_token(self, spec: InputSpec, token: int) -> bool:
        """Tell whether `token` is a valid id for this input."""
        return spec.kind == "ids" and spec.span[0] <= token <= spec.span[1] and spec.default is None

    def _describe(self, sizes: Mapping[str, int], feeds: Arrays, case: CaseShape, token: int | None) -> str:
        lengths = [
            describe_length(sizes[axis]) if axis in self._token_axes else f"{axis} {sizes[axis]:,}"
            for axis in self._axes
            if axis not in self._batch_axes[:1]
        ]
        masks = [
            feeds[name] for name, spec in self._input_specs.items() if spec.kind == "mask" and feeds[name].ndim == 2
        ]
        padding = next(("right" if mask[:, 0].all() else "left" for mask in masks if not mask.all()), "none")
        return describe_case(sizes[self._batch_axes[0]] if self._batch_axes else 1, lengths, padding, token)
