"""A model as a function from flat tensors to flat tensors, which is all that an ONNX graph can be."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from nbtools.bundle.roles import Role
from nbtools.compat import transformers_caches
from nbtools.conversion.kv_cache import pack_cache, unpack_cache
from nbtools.conversion.plan import PartPlan

PREFIX = "root"
"""What the wrapper puts before the user's module paths."""
_READS_A_VALUE = "Python needs the value of a tensor here, and a trace knows only shapes."


class FlatModel(torch.nn.Module):
    """Packs the cache inputs into a cache object, adds the part's fixed arguments, and keeps its declared outputs."""

    def __init__(self, model: Any, part: PartPlan) -> None:
        super().__init__()
        self.add_module(PREFIX, model)
        self.part = part

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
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
            # On its own error, torch would print the whole graph so far.
            raise RuntimeError(_READS_A_VALUE).with_traceback(error.__traceback__) from error
        kept = unpack_cache(result[transformers_caches.ARGUMENT]) if cached else {}
        return tuple(
            kept[each.cache_entry] if each.cache_entry else result[each.keyword or each.name] for each in part.outputs
        )

    def tensors(self, arrays: Mapping[str, np.ndarray]) -> tuple[Any, ...]:
        return tuple(torch.tensor(arrays[each.name]) for each in self.part.inputs)

    def run(self, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        with torch.no_grad():
            results = self(*self.tensors(arrays))
        return {each.name: result.numpy() for each, result in zip(self.part.outputs, results, strict=True)}
