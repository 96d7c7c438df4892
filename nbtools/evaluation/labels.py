"""Check the user's labels against what a model predicts: classes, numbers or texts."""

from __future__ import annotations

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Sized
from contextlib import suppress
from itertools import islice
from numbers import Real
from typing import Any

import numpy as np

from nbtools.base.errors import Error, explain_errors, unknown_name_error
from nbtools.base.wording import format_count

IGNORED = -100
"""transformers' label for a token that does not count."""

_SKIP_ADVICE = "To compare the two sides without labels, pass labels=False."


def collect_labels(labels: Any, count: int) -> list[Any]:
    """Return one label for each of `count` examples, as Python's own values."""
    if isinstance(labels, str | bytes | Mapping | set | frozenset) or not (
        isinstance(labels, Iterable) or hasattr(labels, "__getitem__")
    ):
        raise Error(f"labels must be a list with one label for each example, not {labels!r:.60}.")
    with explain_errors("labels cannot be read", "Pass a list with one label for each example."):
        given = [_to_python(each) for each in islice(labels, count + 1)]
    if len(given) != count:
        found = format_count(len(labels if isinstance(labels, Sized) else given), "label")
        if len(given) > count and not isinstance(labels, Sized):
            found = f"over {format_count(count, 'label')}"
        raise Error(f"Got {found} for {format_count(count, 'example')}. Give one label for each, in the same order.")
    return given


def _to_python(label: Any) -> Any:
    if type(label).__name__ == "NAType":
        # pandas' missing value, which raises when it is compared.
        return None
    if hasattr(label, "as_py"):
        return label.as_py()
    if isinstance(label, list | tuple):
        return list(map(_to_python, label))
    return label.tolist() if hasattr(label, "tolist") else label


def require_label(label: Any, index: int) -> None:
    if label is None or label == "" or label != label:
        raise Error(f"Example {index} has no label. Give it one, or leave the example out. {_SKIP_ADVICE}")


class Classes:
    """A model's classes, which a label gives by id or by the config's name."""

    def __init__(self, count: int, names: Mapping[int, str]) -> None:
        self.count = count
        self._names = names if len(names) == count else {}
        self._by_name: dict[str, set[int]] = defaultdict(set)
        self._by_synonym: dict[str, set[int]] = defaultdict(set)
        for index, name in self._names.items():
            self._by_name[name].add(index)
            # ImageNet's names are lists, such as "tabby, tabby cat".
            for synonym in (name, *name.split(",")):
                self._by_synonym[_normalize_name(synonym)].add(index)

    def get_name(self, index: int) -> str:
        return "not a number" if index < 0 else self._names.get(index, str(index))

    def parse_label(self, label: Any, index: int) -> np.ndarray:
        """Return the ids of example `index`: one, or one for each of its tokens or rows if `label` is a list."""
        if not isinstance(label, list):
            return np.array([self._parse_class(label, index)])
        with explain_errors(f"The labels of example {index} are uneven", "Give a flat list."):
            flat = np.array(label, object).ravel().tolist()
        return np.array([IGNORED if each == IGNORED else self._parse_class(each, index) for each in flat], np.int64)

    def parse_label_set(self, label: Any, index: int) -> np.ndarray:
        """Return a 0 or 1 for each class, from such a list or from the classes that apply."""
        given = label if isinstance(label, list) else [label]
        if len(given) == self.count and all(each in (0, 1) for each in given):
            return np.array(given, np.int64)
        return np.isin(np.arange(self.count), [self._parse_class(each, index) for each in given]).astype(np.int64)

    def _parse_class(self, label: Any, index: int) -> int:
        require_label(label, index)
        number = label
        if isinstance(label, str):
            found = self._by_name.get(label) or self._by_synonym.get(_normalize_name(label)) or set()
            if len(found) > 1:
                raise Error(f"The label {label!r} of example {index} fits the classes {sorted(found)}. Give its id.")
            if found:
                return min(found)
            with suppress(ValueError):
                number = float(label)
        if isinstance(number, Real) and float(number).is_integer() and 0 <= float(number) < self.count:
            return int(float(number))
        ids = f"The ids run from 0 to {self.count - 1}."
        if isinstance(number, str) and self._names:
            unknown = unknown_name_error("class", number[:60], self._names.values())
            raise Error(f"The label of example {index} does not fit. {unknown} {ids} {_SKIP_ADVICE}")
        unnamed = " This model has no names for its classes." * isinstance(number, str)
        raise Error(f"The label of example {index} is {label!r:.60}, which is no class.{unnamed} {ids} {_SKIP_ADVICE}")


def _normalize_name(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def parse_numbers(labels: Sequence[Any]) -> list[float]:
    numbers = []
    for index, label in enumerate(labels):
        require_label(label, index)
        number = np.nan
        with suppress(TypeError, ValueError):
            number = float(label)
        if not np.isfinite(number):
            raise Error(f"This model gives a score, and the label of example {index} is {label!r:.60}. Give a number.")
        numbers.append(number)
    return numbers


def validate_texts(labels: Sequence[Any]) -> list[str]:
    for index, label in enumerate(labels):
        require_label(label, index)
        if not isinstance(label, str):
            raise Error(
                f"This model writes text, and the label of example {index} is {label!r:.60}. "
                "Give the text that it should write."
            )
    return list(labels)
