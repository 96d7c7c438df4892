"""One comparison, in a form that can be run again."""

from __future__ import annotations

from typing import Any, Protocol

import numpy as np

from nbtools.runtime.engine import Engine


class Trial(Protocol):
    """The same pass on both sides, with fixed inputs. Each module and each graph takes part once."""

    @property
    def model(self) -> Any:
        """The PyTorch reference."""

    def expected(self) -> dict[str, np.ndarray]:
        """The reference's outputs, by name."""

    def actual(self, engine: Engine) -> dict[str, np.ndarray]:
        """The outputs of the graphs in `engine`, under the same names."""
