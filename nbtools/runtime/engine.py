"""A bundle together with its ONNX Runtime sessions."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Role
from nbtools.graph.renames import original_names, with_names
from nbtools.graph.weights import weight_bytes
from nbtools.runtime.runner import Runner, RuntimeOptions

# Up to this size, a copy of the weights takes about as much memory as the libraries, and is worth its speed.
_MAX_PREPACKED_BYTES = 600_000_000


class Engine:
    """Loads each graph of a bundle into ONNX Runtime when it is first needed."""

    is_recording = False
    """Whether it records its runs for `s.inspect`. It then seeds random operators itself, and takes no draft tokens."""
    runs_in_chunks = True
    """Whether a long prompt runs in chunks. It does not where the values inside the graph are wanted whole."""

    def __init__(self, bundle: Bundle, runtime_options: RuntimeOptions) -> None:
        self.bundle = bundle
        self.runtime_options = runtime_options
        self._runners: dict[str, Runner] = {}
        self._restored: Engine | None = None

    def with_original_names(self) -> Engine:
        """Return an engine whose graphs have the names that they were exported with. Often that is this one."""
        if self._restored is None and (restored := restore_names(self.bundle)) is not self.bundle:
            self._restored = Engine(restored, self.runtime_options)
        return self._restored or self

    def runner(self, part: str) -> Runner:
        """Return the runner of the graph `part`, loading it on first use."""
        if part not in self._runners:
            is_static_step = self.bundle.named(part, Role.CACHE_POSITIONS)
            grows = bool(self.bundle.named(part, Role.PAST)) and not is_static_step
            options = replace(self.runtime_options, has_growing_inputs=grows)
            self._runners[part] = Runner(self.bundle[part], options, part)
        return self._runners[part]

    def run(self, part: str, /, **inputs: np.ndarray) -> dict[str, np.ndarray]:
        """Run the graph `part` on inputs that are given by name."""
        return self.runner(part).run({name: np.ascontiguousarray(array) for name, array in inputs.items()})

    def observe_step(self, tokens: np.ndarray | None, past_length: int, length: int, prompt_length: int) -> None:
        """Be told that a decoder has run `tokens`, on its way to `prompt_length` positions. Only a recorder listens."""

    def observe_reorder(self, rows: np.ndarray) -> None:
        """Be told that each row `i` of a decoder continues from row `rows[i]`."""


class EngineCache:
    """The engines that a session keeps loaded. Each holds a copy of the weights, so only the latest are kept."""

    def __init__(self) -> None:
        self.runtime_options = RuntimeOptions()
        self._forward: Engine | None = None
        self._single_file: Engine | None = None
        self._draft: Engine | None = None

    def get(self, bundle: Bundle) -> Engine:
        """Return the engine for forward passes. For a single file, it runs the graphs inside."""
        if self._single_file and self._single_file.bundle.inside is not bundle.inside:
            self._single_file = None
        self._forward = self._reuse(self._forward, bundle.inside)
        return self._forward

    def get_single_file(self, bundle: Bundle) -> Engine | None:
        """Return the engine for the graph that holds the whole search, or `None` if `bundle` is no single file."""
        self._single_file = self._reuse(self._single_file, bundle) if bundle.search else None
        return self._single_file

    def get_draft(self, bundle: Bundle) -> Engine:
        """Return the engine of a previewed step that drafts tokens. It stays loaded beside the session's own."""
        self._draft = self._reuse(self._draft, bundle)
        return self._draft

    def for_checking(self, start: Bundle) -> EngineCache:
        """Return the cache for a check of any state of the model `start`, such as parity.

        For a large model that is a new one, with `low_memory_options`. This one's engines are released to make room.
        """
        if (options := low_memory_options(start, self.runtime_options)) == self.runtime_options:
            return self
        self.clear()
        cache = EngineCache()
        cache.runtime_options = options
        return cache

    def keep_only(self, bundle: Bundle) -> None:
        """Release any engine that was loaded for another bundle."""
        self._draft = None
        if self._forward and self._forward.bundle is not bundle.inside:
            self._forward = None
        if self._single_file and self._single_file.bundle is not bundle:
            self._single_file = None

    def clear(self) -> None:
        """Release all engines."""
        self._forward = self._single_file = self._draft = None

    def _reuse(self, engine: Engine | None, bundle: Bundle) -> Engine:
        if engine is None or engine.bundle is not bundle or engine.runtime_options != self.runtime_options:
            return Engine(bundle, self.runtime_options)
        return engine


def low_memory_options(bundle: Bundle, runtime_options: RuntimeOptions | None = None) -> RuntimeOptions:
    """Return the options for work that is not timed. If the model is large, its float32 matrices are read in place."""
    options = runtime_options or RuntimeOptions()
    is_large = options.device == "cpu" and weight_bytes(bundle) > _MAX_PREPACKED_BYTES
    return replace(options, packs_floats=False) if is_large else options


def restore_names(bundle: Bundle) -> Bundle:
    """Undo the renaming of inputs and outputs in a copy. Graphs that are fed only by their roles do not need this."""
    return with_exported_names(bundle) if bundle.spec.is_fed_by_name else bundle


def with_exported_names(bundle: Bundle) -> Bundle:
    """Return a copy whose inputs and outputs have the names that they were exported with, or else `bundle` itself."""
    if not any(map(original_names, bundle.values())):
        return bundle
    parts, ports = {}, {}
    for part, model in bundle.items():
        originals = original_names(model)
        parts[part] = with_names(model, originals)
        ports[part] = {originals.get(name, name): port for name, port in bundle.ports.get(part, {}).items()}
    return replace(bundle, parts=parts, ports=ports)
