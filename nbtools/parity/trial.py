"""One comparison, in a form that can be run again."""

from __future__ import annotations

from typing import Any, Protocol

import numpy as np

from nbtools.runtime.engine import Engine


class Trial(Protocol):
    """The same pass on both sides, with fixed inputs."""

    @property
    def model(self) -> Any:
        """The PyTorch reference."""

    @property
    def masks(self) -> list[np.ndarray]:
        """The attention masks, by which padded positions are known."""

    def expected(self) -> dict[str, np.ndarray]:
        """The reference's outputs, by name."""

    def actual(self, engine: Engine) -> dict[str, np.ndarray]:
        """The outputs of the graphs in `engine`, under the same names."""
