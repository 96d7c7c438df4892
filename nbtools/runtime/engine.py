"""A bundle, ready to run."""

from __future__ import annotations

from nbtools.bundle.bundle import Bundle
from nbtools.runtime.runner import Placement, Runner


class Engine:
    """Loads each part into ONNX Runtime when it is first needed."""

    def __init__(self, bundle: Bundle, placement: Placement) -> None:
        self.bundle = bundle
        self.placement = placement
        self._runners: dict[str, Runner] = {}

    def runner(self, part: str) -> Runner:
        if part not in self._runners:
            self._runners[part] = Runner(self.bundle[part], self.placement, part)
        return self._runners[part]
