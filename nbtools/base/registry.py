"""Collections of named entries, whose lookup errors suggest the nearest names."""

from __future__ import annotations

from typing import TypeVar

from nbtools.base.errors import unknown_name_error

T = TypeVar("T")


class Registry(dict[str, T]):
    """A dict whose missing keys raise an `Error` that offers the nearest names."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind = kind

    def __missing__(self, name: str) -> T:
        raise unknown_name_error(self.kind, name, self)
