"""Restore the sizes that transformers' modules write into themselves during a pass.

A Swin block that sees an image no larger than its window shrinks that window and stops shifting it, for good. After one
small image, the model would compute something else for every other, or fail.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nbtools.patching.patch import Patch, Undo


class _RestoreSizes(Patch):
    """Replaces nothing. On undo, it gives each module the whole numbers that it had."""

    def apply(self, undos: list[Undo], on_hit: Callable[[], None]) -> None:
        modules = (each for each in self.locate()[0].modules() if type(each).__module__.startswith("transformers."))
        saved = [(vars(each), {name: n for name, n in vars(each).items() if type(n) is int}) for each in modules]

        def undo() -> None:
            for attributes, sizes in saved:
                attributes.update(sizes)

        undos.append(undo)


def restore_sizes(model: Any) -> Patch:
    """Create the patch after which `model` has the sizes that it had before."""
    return _RestoreSizes((model, "modules"), None, "A pass on a small input must not change the model.")
