"""Wrap a model as a function from flat tensors to flat tensors, which is the only interface that ONNX has."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from nbtools.bundle.roles import Role
from nbtools.compat import transformers_caches
from nbtools.conversion.kv_cache import pack_cache, unpack_cache
from nbtools.conversion.plan import PartPlan

PREFIX = "root"
"""The name under which the wrapper holds the model, and so the start of every traced module path."""
_READS_A_VALUE = "Python needs the value of a tensor here, and a trace knows only shapes."


class FlatModel(torch.nn.Module):
    """Packs the KV cache inputs into a cache object, adds the plan's fixed arguments, and returns its outputs."""

    def __init__(self, model: torch.nn.Module, part: PartPlan) -> None:
        super().__init__()
        self.add_module(PREFIX, model)
        self.part = part

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        part = self.part
        given = list(zip(part.inputs, tensors, strict=True))
        arguments = {each.keyword or each.name: tensor for each, tensor in given if not each.cache_entry}
        cached = {each.role for each in (*part.inputs, *part.outputs) if each.cache_entry}
        if cached:
            entries = {each.cache_entry: tensor for each, tensor in given if each.cache_entry}
            arguments[transformers_caches.ARGUMENT] = pack_cache(entries, with_cross=Role.CROSS in cached)
        try:
            result = part.call(getattr(self, PREFIX), **arguments, **part.overrides)
        except GuardOnDataDependentSymNode as error:
            # If this exception reached torch, it would print the whole graph traced so far.
            raise RuntimeError(_READS_A_VALUE).with_traceback(error.__traceback__) from error
        kept = unpack_cache(result[transformers_caches.ARGUMENT]) if cached else {}
        return tuple(
            kept[each.cache_entry] if each.cache_entry else result[each.keyword or each.name] for each in part.outputs
        )

    def to_tensors(self, arrays: Mapping[str, np.ndarray]) -> tuple[torch.Tensor, ...]:
        """Convert named arrays into the arguments of `forward`."""
        return tuple(torch.tensor(arrays[each.name]) for each in self.part.inputs)

    def run(self, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Run the model on named arrays, as a runtime would run the graph."""
        with torch.no_grad():
            results = self(*self.to_tensors(arrays))
        return {each.name: result.numpy() for each, result in zip(self.part.outputs, results, strict=True)}
