"""Bounded memory for a recording: arrays that must last go to a temporary file, and others into an LRU cache."""

from __future__ import annotations

import tempfile
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import IO, Any

import numpy as np

from nbtools.base.errors import explain_errors
from nbtools.base.mapped_arrays import find_temporary_folder

MAX_KEPT_BYTES = 64_000_000
MAX_CACHED_BYTES = 128_000_000
_BLOCK_ELEMENTS = 64

Loader = Callable[[], Any]


def count_bytes(array: object) -> int:
    if isinstance(array, list):
        return sum(map(count_bytes, array))
    return array.nbytes if isinstance(array, np.ndarray) else 0


class ArrayStore:
    """Holds the arrays of one recording. The file is deleted when the store is."""

    def __init__(self) -> None:
        self._kept_bytes = self._cached_bytes = 0
        self._cache: OrderedDict[Hashable, Any] = OrderedDict()
        self._file: IO[bytes] | None = None

    def keep(self, array: Any) -> Loader:
        """Keep an array that nobody changes any more, and return the function that loads it."""
        size = count_bytes(array)
        if self._kept_bytes + size <= MAX_KEPT_BYTES or not isinstance(array, np.ndarray) or array.dtype.hasobject:
            self._kept_bytes += size
            return lambda: array
        return self._spill(array)

    def keep_sparse(self, array: np.ndarray) -> Loader:
        """Keep a copy of a KV cache buffer, without the zeros of its empty part."""
        if array.size % _BLOCK_ELEMENTS:
            return self.keep(array.copy())
        blocks, shape, dtype = array.reshape(-1, _BLOCK_ELEMENTS), array.shape, array.dtype
        is_used = blocks.any(axis=1)
        load_used = self.keep(blocks[is_used])

        def load() -> np.ndarray:
            whole = np.zeros((is_used.size, _BLOCK_ELEMENTS), dtype)
            whole[is_used] = load_used()
            return whole.reshape(shape)

        return load

    def get_cached(self, key: Hashable) -> Any:
        """Return the cached array, or `None`."""
        if key in self._cache:
            self._cache.move_to_end(key)
        return self._cache.get(key)

    def cache(self, arrays: dict[Any, Any]) -> None:
        """Add arrays that can be computed again, and drop the least recently used ones. These all stay."""
        for key, array in arrays.items():
            self._cached_bytes += count_bytes(array) - count_bytes(self._cache.pop(key, None))
            self._cache[key] = array
        while self._cached_bytes > MAX_CACHED_BYTES and len(self._cache) > len(arrays):
            self._cached_bytes -= count_bytes(self._cache.popitem(last=False)[1])

    def _spill(self, array: np.ndarray) -> Loader:
        advice = "Set TMPDIR to a folder with more free space, or inspect a smaller input."
        with explain_errors("The run's values cannot be written to a temporary file", advice):
            if self._file is None:
                folder = find_temporary_folder()
                self._file = tempfile.TemporaryFile(prefix="nbtools-inspect-", dir=folder)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            file, shape, dtype = self._file, array.shape, array.dtype
            offset = file.seek(0, 2)
            file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            file.flush()

        def load() -> np.ndarray:
            loaded = np.empty(shape, dtype)
            file.seek(offset)
            file.readinto(loaded.reshape(-1).view(np.uint8))  # type: ignore[attr-defined]
            return loaded

        return load
