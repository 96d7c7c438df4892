"""Apply patches together, and keep an export's patches in a list that a user can edit."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from nbtools.base.errors import Error
from nbtools.base.named import NamedSequence
from nbtools.patching.patch import Patch, Undo


@contextmanager
def apply_patches(patches: Iterable[Patch]) -> Iterator[Counter[str]]:
    """Apply `patches` for the duration of the block, and yield how often each was called, by name."""
    undos: list[Undo] = []
    hits: Counter[str] = Counter()
    try:
        for patch in patches:
            patch.apply(undos, partial(hits.update, [patch.name]))
        yield hits
    finally:
        _undo_all(undos)


def _undo_all(undos: list[Undo]) -> None:
    """Run the undos in reverse, and delay any exception until all have run. An undo is safe to run twice."""
    raised: BaseException | None = None
    while undos:
        try:
            undos[-1]()
            undos.pop()
        except KeyboardInterrupt as interrupt:
            raised = interrupt
        except Exception as error:
            raised = raised or error
            undos.pop()
    if raised:
        raise raised


class PatchSet(NamedSequence[Patch]):
    """The patches of one export, as a sequence. Look one up by its name or its position.

    Attributes:
        enabled: The patches that the next trace applies.
        hits: How often each patch was called in the latest trace, by name; `None` before the first.
    """

    def __init__(self, on_change: Callable[[], None] = lambda: None) -> None:
        super().__init__("patch")
        self._disabled: set[str] = set()
        self._on_change = on_change
        self.hits: Counter[str] | None = None

    @property
    def enabled(self) -> list[Patch]:
        return [patch for patch in self if patch.name not in self._disabled]

    def add(self, patch: Patch) -> None:
        """Add a patch and enable it. It replaces one of the same name and target, as when a cell is run again.

        Args:
            patch: The `nb.Patch` to add. If its name is taken by a patch of another target, a number is appended.

        Raises:
            Error: If it is not a `Patch`, or its target does not exist.
        """
        if not isinstance(patch, Patch):
            raise Error(f"Expected nb.Patch(target, replacement, reason), but got {type(patch).__name__}.")
        owner, attribute = patch.locate()
        name, copies = patch.name, 1
        while name in self._items and not _has_target(self._items[name], owner, attribute):
            copies += 1
            name = f"{patch.name} ({copies})"
        self._items[name] = patch if name == patch.name else replace(patch, name=name)
        self.enable(name)

    def add_defaults(self, patches: Iterable[Patch]) -> None:
        """Add those of `patches` whose target has no patch yet, so that a user's own one wins."""
        for patch in patches:
            if not any(_has_target(present, *patch.locate()) for present in self):
                self.add(patch)

    def enable(self, name: str) -> None:
        """Apply a disabled patch again from the next trace on.

        Args:
            name: The patch's name.

        Raises:
            Error: If there is no such patch.
        """
        self._disabled.discard(self[name].name)
        self._on_change()

    def disable(self, name: str) -> None:
        """Leave a patch out from the next trace on. It stays in the list.

        Args:
            name: The patch's name.

        Raises:
            Error: If there is no such patch. A family's own patches appear once the load stage has run.
        """
        if not self:
            raise Error(f"There is no patch {name!r} yet. A family's patches appear once the load stage has run.")
        self._disabled.add(self[name].name)
        self._on_change()


def _has_target(patch: Patch, owner: object, attribute: str) -> bool:
    its_owner, its_attribute = patch.locate()
    return its_owner is owner and its_attribute == attribute
