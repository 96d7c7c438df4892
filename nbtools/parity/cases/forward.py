"""Test cases for a model of one forward pass, on dummy inputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nbtools.bundle.bundle import Bundle
from nbtools.bundle.specs import ForwardSpec, InputSpec
from nbtools.data.cases import LONG_TEXT, CaseShape, build_mask
from nbtools.data.dummy_inputs import as_sentences, draw_dummy_inputs
from nbtools.data.inputs import Arrays
from nbtools.parity.cases.choosing import NUMBERS_PER_POSITION, choose_cases, describe_case, describe_length
from nbtools.parity.cases.targets import Targets
from nbtools.runtime.forward_pass import fill_defaults


def draw_forward_cases(
    bundle: Bundle, samples: Sequence[Arrays], model: Any, targets: Targets
) -> Iterator[tuple[Arrays, str]]:
    """Inputs and their description. Each pass of `samples` says which go together, such as a text and an image."""
    configs = (getattr(module, "config", None) for module in model.modules())
    text_config = next((config for config in configs if hasattr(config, "vocab_size")), None)
    for feeds in samples:
        names = [name for name, array in fill_defaults(bundle.forward_spec, feeds).items() if array.size]
        yield from _Inputs(bundle.forward_spec, names, text_config).build(bundle, targets)


class _Inputs:
    def __init__(self, spec: ForwardSpec, names: Sequence[str], text_config: Any) -> None:
        self._spec, self._text_config = spec, text_config
        self._specs = specs = {name: spec.inputs[name] for name in names}
        shapes = [spec.shape for spec in specs.values()]
        self._axes = list(dict.fromkeys(dim for shape in shapes for dim in shape if isinstance(dim, str)))
        self._batches = [axis for axis in self._axes if any(shape[:1] == (axis,) for shape in shapes)]
        self._batches.sort(key=lambda axis: axis != "batch_size")
        self._token_axes = {spec.shape[-1] for spec in specs.values() if spec.kind == "ids" and len(spec.shape) > 1}

    def build(self, bundle: Bundle, targets: Targets) -> Iterator[tuple[Arrays, str]]:
        reads_text, seen = all(spec.kind != "values" for spec in self._specs.values()), set()
        for seed, (case, token) in enumerate(choose_cases(bundle, targets, self._count_positions, reads_text)):
            sizes = self._choose_sizes(case)
            if token is not None and not any(self._takes(spec, token) for spec in self._specs.values()):
                continue
            feeds = self._draw(sizes, case, token, seed)
            description = self._describe(sizes, feeds, case, token)
            if description not in seen:
                seen.add(description)
                yield feeds, description

    def _choose_sizes(self, case: CaseShape) -> dict[str, int]:
        sizes = {}
        for name in self._axes:
            axis, length = self._spec.axes[name], case.past + case.length
            if name in self._batches:
                # Two batches, of texts and of images say, are also tried at sizes that differ.
                size = case.rows + self._batches.index(name) * (case.rows > 1)
            elif name in self._token_axes:
                size = length
            else:
                size = self._scale(axis.typical, case)
            sizes[name] = min(max(size, axis.least), axis.longest or max(size, axis.least))
        return sizes | (self._spec.fixed.sizes if self._spec.fixed else {})

    def _scale(self, typical: int, case: CaseShape) -> int:
        """For an axis that holds no tokens. Most cases keep the usual size, which a model is sure to take."""
        if case.length >= LONG_TEXT:
            return 2 * typical
        return typical // 2 if case.padding == "right" or case.length == case.rows == 1 else typical

    def _count_positions(self, case: CaseShape) -> float:
        sizes = self._choose_sizes(case)
        counts = (
            np.prod([sizes[dim] if isinstance(dim, str) else dim for dim in spec.shape[1:]])
            / (NUMBERS_PER_POSITION if is_values else 1)
            for spec in self._specs.values()
            if (is_values := spec.kind == "values") or spec.kind == "ids"
        )
        return float(max([1, *counts]))

    def _draw(self, sizes: Mapping[str, int], case: CaseShape, token: int | None, seed: int) -> Arrays:
        feeds = draw_dummy_inputs(self._specs, self._spec.axes, sizes, False, seed)
        for name, spec in self._specs.items():
            if token is not None and self._takes(spec, token):
                feeds[name][...] = token
            elif spec.kind == "mask" and feeds[name].ndim == 2:
                axis, (rows, length) = self._spec.axes.get(str(spec.shape[1])), feeds[name].shape
                # A recording keeps half its length, since a few frames of it would mostly magnify rounding.
                is_text = spec.shape[1] in self._token_axes
                shortest = max(axis.least if axis else 1, 1 if is_text else length // 2)
                side = "right" if case.padding == "left" and not is_text else case.padding
                feeds[name][...] = build_mask(rows, length, side, shortest)
        return as_sentences(self._text_config)(feeds)

    def _takes(self, spec: InputSpec, token: int) -> bool:
        return spec.kind == "ids" and spec.span[0] <= token <= spec.span[1] and spec.default is None

    def _describe(self, sizes: Mapping[str, int], feeds: Arrays, case: CaseShape, token: int | None) -> str:
        lengths = [
            describe_length(sizes[axis]) if axis in self._token_axes else f"{axis} {sizes[axis]:,}"
            for axis in self._axes
            if axis not in self._batches[:1]
        ]
        masks = [feeds[name] for name, spec in self._specs.items() if spec.kind == "mask" and feeds[name].ndim == 2]
        padding = next(("right" if mask[:, 0].all() else "left" for mask in masks if not mask.all()), "none")
        return describe_case(sizes[self._batches[0]] if self._batches else 1, lengths, padding, token)
