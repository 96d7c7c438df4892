"""A sequence that can be indexed by position or by name, as stages and patches are."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from nbtools.base.display import Displayable
from nbtools.base.registry import Registry

Item = TypeVar("Item")


class NamedSequence(Displayable, Sequence[Item]):
    """A sequence whose items can also be looked up by name. `kind` is what errors call an item."""

    def __init__(self, kind: str) -> None:
        self._items: Registry[Item] = Registry(kind)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice) or (isinstance(key, int) and -len(self) <= key < len(self)):
            return list(self)[key]
        return self._items[str(key)]

    def __iter__(self) -> Iterator[Item]:
        return iter(list(self._items.values()))

    def __contains__(self, item: object) -> bool:
        return item in self._items if isinstance(item, str) else super().__contains__(item)

    def __len__(self) -> int:
        return len(self._items)
