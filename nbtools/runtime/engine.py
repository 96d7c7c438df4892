"""A bundle, ready to run."""

from __future__ import annotations

from dataclasses import replace

from nbtools.bundle.bundle import Bundle
from nbtools.graph.renames import original_names, with_names
from nbtools.runtime.runner import Runner, RuntimeOptions


class Engine:
    """Loads each part into ONNX Runtime when it is first needed."""

    def __init__(self, bundle: Bundle, runtime_options: RuntimeOptions) -> None:
        self.bundle = bundle
        self.runtime_options = runtime_options
        self._runners: dict[str, Runner] = {}
        self._restored: Engine | None = None

    def with_original_names(self) -> Engine:
        """The engine for code that feeds a graph by the names that it was exported with. Often that is this one."""
        if self._restored is None and (restored := restore_names(self.bundle)) is not self.bundle:
            self._restored = Engine(restored, self.runtime_options)
        return self._restored or self

    def runner(self, part: str) -> Runner:
        if part not in self._runners:
            self._runners[part] = Runner(self.bundle[part], self.runtime_options, part)
        return self._runners[part]


def restore_names(bundle: Bundle) -> Bundle:
    """Undo the renaming of inputs and outputs in a copy. Graphs that are fed by their roles need none of that."""
    if bundle.forward is None or not any(map(original_names, bundle.values())):
        return bundle
    return replace(bundle, parts={part: with_names(model, original_names(model)) for part, model in bundle.items()})
