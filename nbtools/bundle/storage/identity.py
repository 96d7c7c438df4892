"""Digests that tell one model from another, and one state of a model from the next."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property

import onnx_ir as ir

from nbtools.bundle.bundle import Bundle
from nbtools.bundle.storage.assets import without_local_paths
from nbtools.graph.digests import hash_items, hash_model, hash_tensor, hashing_ahead
from nbtools.graph.values import name_of
from nbtools.graph.weights import stored_tensors

_CONFIG = "config.json"
# These depend on how and when the model was loaded.
_INCIDENTAL_KEYS = ("transformers_version", "architectures", "dtype", "torch_dtype")
_EXPORTERS_NAME = re.compile(r"(val|mask_fill)_\d+(_\d+)*")
_LONGEST_SHAPE = 8


@dataclass(frozen=True, eq=False)
class Lineage:
    """Where a session came from, which decides what its saves may replace."""

    start: Bundle
    recorded_fingerprint: str | None = None
    """From the folder that the session was loaded from."""
    edits: Mapping[str, str] = field(default_factory=dict)
    """By file name, the digest of each hand edit that has become part of this model."""
    loaded: frozenset[tuple[str, str]] = frozenset()
    """The name and digest of every file and edit that the session has read. To replace one of these loses nothing."""

    @cached_property
    def fingerprint(self) -> str:
        return self.recorded_fingerprint or fingerprint_model(self.start)

    def prepare_fingerprint(self) -> AbstractContextManager[None]:
        """Hash the weights for `fingerprint` in the background, while the block does other work."""
        graphs = () if self.recorded_fingerprint else self.start.inside.values()
        return hashing_ahead(tensor for model in graphs for _, tensor in stored_tensors(model))


def fingerprint_model(start: Bundle) -> str:
    """Hash the weights and the config. All exports of one checkpoint agree, whatever their opset and patches."""
    graphs = start.inside.values()
    if _CONFIG not in start.assets:
        # Nothing but the graph tells the architecture of a plain module, or of a file from another tool.
        return hash_items(map(hash_model, graphs))
    stored = ((name_of(value), tensor) for model in graphs for value, tensor in stored_tensors(model))
    weights = {_describe_weight(name, tensor) for name, tensor in stored if _is_weight(name, tensor)}
    return hash_items([describe_config(start.assets[_CONFIG]), *sorted(weights)])


def hash_state(bundle: Bundle) -> str:
    """Hash the graphs and assets. A preview and the same surgery applied afterwards agree."""
    graphs = [(part, hash_model(model)) for part, model in bundle.items()]
    assets = sorted((name, without_local_paths(name, content)) for name, content in bundle.assets.items())
    return hash_items([graphs, assets, bundle.search and bundle.search.step])


def describe_config(content: bytes) -> str:
    """Normalize a config, so that it is the same from any location and any version of transformers."""
    fields = json.loads(
        without_local_paths(_CONFIG, content),
        object_hook=lambda fields: {
            key: value for key, value in fields.items() if key not in _INCIDENTAL_KEYS and value != ""
        },
    )
    return json.dumps(fields, sort_keys=True)


def _is_weight(name: str, tensor: ir.TensorProtocol) -> bool:
    """Exclude the shapes and scalars that the exporter writes, which differ between opsets."""
    if not tensor.dtype.is_floating_point():
        return tensor.size > _LONGEST_SHAPE
    return tensor.size > 1 or not _EXPORTERS_NAME.fullmatch(name)


def _describe_weight(name: str, tensor: ir.TensorProtocol) -> tuple[str, str]:
    """Include the parameter's path, or two models with their layers in another order would be alike."""
    return name if "." in name else "", hash_tensor(tensor)
