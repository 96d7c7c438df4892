"""Patches applied together, and a list of them that a user can switch and extend."""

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
    """Hold `patches` for the length of the block, and yield how often each was called, by name."""
    undos: list[Undo] = []
    hits: Counter[str] = Counter()
    try:
        for patch in patches:
            patch.apply(undos, partial(hits.update, [patch.name]))
        yield hits
    finally:
        _undo_all(undos)


def _undo_all(undos: list[Undo]) -> None:
    """Whatever is raised on the way waits until the rest is restored. An undo is safe to run twice."""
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
    """The patches of one export. Look one up by its name or its position."""

    def __init__(self, on_change: Callable[[], None] = lambda: None) -> None:
        super().__init__("patch")
        self._disabled: set[str] = set()
        self._on_change = on_change
        self.hits: Counter[str] | None = None
        """How often each patch was called in the latest capture; `None` until there is one."""

    @property
    def enabled(self) -> list[Patch]:
        return [patch for patch in self if patch.name not in self._disabled]

    def add(self, patch: Patch) -> None:
        """Add `patch`. It takes the place of an earlier one with the same target, as when a cell is run again."""
        if not isinstance(patch, Patch):
            raise Error(f"Expected nb.Patch(target, replacement, reason), but got {type(patch).__name__}.")
        owner, attribute = patch.locate()
        name, copies = patch.name, 1
        while name in self._items and not _aims_at(self._items[name], owner, attribute):
            copies += 1
            name = f"{patch.name} ({copies})"
        self._items[name] = patch if name == patch.name else replace(patch, name=name)
        self.enable(name)

    def add_defaults(self, patches: Iterable[Patch]) -> None:
        """Add those of `patches` whose target has no patch yet, so that a user's own one wins."""
        for patch in patches:
            if not any(_aims_at(present, *patch.locate()) for present in self):
                self.add(patch)

    def enable(self, name: str) -> None:
        self._disabled.discard(self[name].name)
        self._on_change()

    def disable(self, name: str) -> None:
        if not self:
            raise Error(f"There is no patch {name!r} yet. A family's patches appear once the load stage has run.")
        self._disabled.add(self[name].name)
        self._on_change()


def _aims_at(patch: Patch, owner: object, attribute: str) -> bool:
    its_owner, its_attribute = patch.locate()
    return its_owner is owner and its_attribute == attribute
