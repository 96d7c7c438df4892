"""What the tasks share to turn examples into a calibration set: the checks, the windows, and rows without padding."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from nbtools.base import progress
from nbtools.base.errors import Error
from nbtools.base.memory import check_memory
from nbtools.base.wording import format_count
from nbtools.bundle.bundle import Bundle
from nbtools.data.audio import load_recordings
from nbtools.data.batches import Shapes, split_batch
from nbtools.data.datasets import collect_examples, validate_example
from nbtools.data.inputs import as_array, validate_attention_mask
from nbtools.runtime.calibration import CalibrationSet, Run
from nbtools.runtime.engine import Engine, low_memory_options

WINDOW = 512
"""The most tokens in one run. A longer text is cut into windows."""

# Data is enough to calibrate on if it reaches any of the limits for its kind.
MIN_TOKENS = 128
MIN_TEXTS = 8
MIN_EXAMPLES = 4
MIN_SECONDS = 10

_NAME = "calibration"
# One batch is split, so that some of it can be held out and no run is too large.
_MAX_PARTS = 256
_SAMPLING_RATE = 16_000
# A text is first cut by its characters, so that a whole book is never tokenized at once.
_MAX_CHARACTERS = 100_000


@dataclass(frozen=True)
class Example:
    """One preprocessed example, or one window of it.

    Attributes:
        arrays: Its inputs, by which the data is counted.
        run: Feeds it through an engine.
        complete: For a model that generates: makes `run` from the model's own output, given the unchanged graphs.
    """

    arrays: Mapping[str, Any]
    run: Run | None = None
    complete: Callable[[Engine], Run] | None = None

    @property
    def rows(self) -> int:
        return max((len(each) for each in self.arrays.values() if np.ndim(each) > 1), default=1)

    @property
    def tokens(self) -> int:
        """The number of token ids, or 0 for an example that is more than a text."""
        has_features = any(each.size and each.ndim > 1 and each.dtype.kind == "f" for each in self._list_arrays())
        return 0 if has_features else np.size(self.arrays.get("input_ids", ()))

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self._list_arrays())

    def _list_arrays(self) -> list[np.ndarray]:
        return [each for each in self.arrays.values() if isinstance(each, np.ndarray)]


def prepare_examples(
    data: Any, kinds: Sequence[str | None], shapes: Shapes, prepare: Callable[[Any], list[Example]]
) -> list[Example]:
    """Check that `data` is enough and of one of the model's `kinds`, and preprocess each example with `prepare`."""
    given = collect_examples(data, _NAME)
    if len(given) == 1 and isinstance(given[0], Mapping):
        given = split_batch(given[0], shapes, _MAX_PARTS)
    # A column such as WikiText's has an empty entry for each blank line.
    checked = {
        index: each
        if len(kinds) > 1 and has_kind(each, kinds[1])
        else validate_example(each, kinds[0], f"Example {index} of {_NAME}")
        for index, each in enumerate(given)
        if not isinstance(each, str) or each.strip()
    }
    if not checked:
        raise Error(f"{_NAME} is empty, or holds only empty texts. Give it some examples.")
    prepared: list[Example] = []
    for index, example in checked.items():
        progress.report(f"preparing example {index + 1:,} of {len(given):,}")
        try:
            prepared += prepare(example)
        except Error as error:
            raise Error(f"Example {index} of {_NAME} does not fit this model. {error}") from error
        if index % 64 == 0 and prepared:
            needed = prepared[-1].nbytes * (len(given) - index)
            check_memory(needed, f"Holding {len(given):,} examples", "A few hundred are enough to calibrate on.")
    if not (
        kinds[0] == "audio" and len(given) < MIN_EXAMPLES and _count_seconds(list(checked.values())) >= MIN_SECONDS
    ):
        _require_enough(prepared, kinds[0])
    return prepared


def has_kind(example: Any, kind: str | None) -> bool:
    """Whether `example` is a text, an image or a recording, as `kind` says. A dict of arrays is all of them."""
    with suppress(Error):
        validate_example(example, kind, "The example")
        return True
    return False


def _count_seconds(recordings: Sequence[Any]) -> float:
    with suppress(Error):
        return sum(map(len, load_recordings(list(recordings), None, _SAMPLING_RATE))) / _SAMPLING_RATE
    return 0


def _require_enough(examples: Sequence[Example], kind: str | None) -> None:
    rows, tokens = sum(each.rows for each in examples), sum(each.tokens for each in examples)
    if examples and all(each.tokens for each in examples):
        is_enough, limit = rows >= MIN_TEXTS or tokens >= MIN_TOKENS, f"{MIN_TEXTS} texts or {MIN_TOKENS} tokens"
    else:
        is_enough = rows >= MIN_EXAMPLES
        limit = f"{MIN_EXAMPLES} examples" + f" or {MIN_SECONDS} seconds" * (kind == "audio")
    if not is_enough:
        raise Error(
            f"{_NAME} has {_describe(examples)}, which is too little to calibrate on. Pass at least {limit}, and "
            "better some dozens of examples like those that the model will get."
        )


def _describe(examples: Sequence[Example]) -> str:
    tokens = sum(each.tokens for each in examples)
    counted = format_count(sum(each.rows for each in examples), "example")
    return f"{counted} ({format_count(tokens, 'token')})" if tokens else counted


def build_calibration_set(bundle: Bundle, examples: Sequence[Example], is_built_in: bool) -> CalibrationSet:
    """Collect the runs. What a model generates is found once here, so that an engine that watches sees one pass."""
    engine, runs = Engine(bundle, low_memory_options(bundle)), []
    for number, each in enumerate(examples, 1):
        with progress.combine_progress(f"preparing run {number:,} of {len(examples):,}"):
            run = each.complete(engine) if each.complete else each.run
        assert run is not None
        runs.append(run)
    return CalibrationSet(
        runs, [each.arrays for each in examples], "the built-in samples" if is_built_in else _describe(examples)
    )


def split_text(text: str, count_tokens: Callable[[str], int], longest: int) -> Iterator[str]:
    """Cut `text` into pieces of at most `longest` tokens, at spaces where it has any.

    Each piece is tokenized as a text of its own, and so gets the special tokens that the model expects at its ends.
    """
    excess = len(text) / _MAX_CHARACTERS if len(text) > _MAX_CHARACTERS else count_tokens(text) / longest
    if excess <= 1 or len(text) == 1:
        yield text
        return
    count = min(len(text), int(excess * 1.1) + 1)
    even = [len(text) * index // count for index in range(count + 1)]
    cuts = [space if (space := text.rfind(" ", (a + b) // 2 + 1, b + 1)) > 0 else b for a, b in pairwise(even[:-1])]
    for start, end in pairwise([0, *cuts, len(text)]):
        if text[start:end].strip():
            yield from split_text(text[start:end], count_tokens, longest)


def split_padded_batch(batch: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Split what a tokenizer made into rows without their padding. Any other dict of arrays stays whole."""
    given = {name: each for name, each in batch.items() if each is not None}
    if "input_ids" not in given:
        return [given]
    ids = given["input_ids"]
    if isinstance(ids, list | tuple) and ids and all(isinstance(row, list | tuple) for row in ids):
        # Without padding=True, the rows differ in length.
        is_by_row = all(isinstance(each, list | tuple) and len(each) == len(ids) for each in given.values())
        if is_by_row and len(ids) > 1:
            rows = ({name: each[row] for name, each in given.items()} for row in range(len(ids)))
            return [each for row in rows for each in split_padded_batch(row)]
    arrays = {name: as_array(name, each) for name, each in given.items()}
    if arrays["input_ids"].ndim == 1:
        arrays = {name: each[None] if each.ndim else each for name, each in arrays.items()}
    shape = arrays["input_ids"].shape
    if len(shape) != 2 or any(each.shape != shape for each in arrays.values()):
        return [{name: each if each.ndim else given[name] for name, each in arrays.items()}]
    mask = validate_attention_mask("attention_mask", arrays.get("attention_mask"), shape) == 1
    return [{name: each[row, mask[row]][None] for name, each in arrays.items()} for row in range(len(mask))]
