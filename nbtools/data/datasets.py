"""The user's data: a list, any iterable, a file or a folder, as a checked list of examples with their labels.

Images and recordings stay paths, and are decoded when their batch runs.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from nbtools.base import progress
from nbtools.base.errors import Error, explain_errors
from nbtools.base.memory import check_memory
from nbtools.data.audio import decode_audio
from nbtools.data.images import open_image_file
from nbtools.data.tables import (
    FILE_COLUMNS,
    LABEL_COLUMNS,
    TABLE_SUFFIXES,
    TEXT_COLUMNS,
    DataTable,
    read_table,
    read_text,
)

MAX_EXAMPLES = 1_000_000
"""The limit for one call, which also ends an endless generator."""

SUFFIXES = {
    "image": (
        *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm"),
        *(".heic", ".heif"),
    ),
    "audio": (
        ".wav",
        ".flac",
        ".ogg",
        ".oga",
        ".opus",
        ".mp3",
        ".aif",
        ".aiff",
        ".m4a",
        ".aac",
        ".wma",
        ".webm",
        ".amr",
    ),
    "text": (".txt",),
}
_OTHER_FORMATS = (".xlsx", ".xls", ".ods", ".parquet", ".arrow", ".json", ".docx", ".rtf", ".pdf", ".zip", ".gz")
_NOUNS = {"text": "text", "image": "images", "audio": "audio", None: "dicts of arrays, by input name"}
_HEADER_ADVICE = "Make the first row a header that calls the inputs 'text' or 'file_name', and the labels 'label'."
_METADATA_STEMS = ("metadata", "labels")
_EXAMPLES_PER_MEMORY_CHECK = 64
_MEMORY_RESERVE = 2**28


class Dataset(NamedTuple):
    """Examples in the form that `s.parity` takes, and the labels that their file or folder gave them."""

    examples: Sequence[Any]
    labels: list[str] | None = None


class _LazyExamples(Sequence[Any]):
    """A data set that decodes an example when it is indexed. It is read anew on each pass, and never held whole."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: Any) -> Any:
        if index >= len(self):
            raise IndexError(index)
        with explain_errors(f"Example {index} cannot be read", "Mend it, or leave it out."):
            return self._source[index]


class ClassNames(list[str]):
    """Labels that come from subfolders, or from a column of unknown meaning. They are not taken for transcripts."""


def load_dataset(data: Any, kind: str | None) -> Dataset:
    """Return the examples, each checked to be of the kind that the model takes, with the labels of a file or a folder.

    Args:
        data: A list or any other iterable of examples, or the path of a file or a folder.
        kind: The task's `input_kind`. A dict of arrays passes for every kind.
    """
    if isinstance(data, str | os.PathLike):
        data = read_dataset(data, kind)
    dataset = data if isinstance(data, Dataset) else Dataset(collect_examples(data, "data"))
    if not dataset.examples:
        raise Error(f"data is empty. Give it some {_NOUNS[kind]}; a generator can be read only once.")
    examples, is_lazy = [], isinstance(dataset.examples, _LazyExamples)
    for index, example in enumerate(dataset.examples):
        if index % 1000 == 999 or is_lazy:
            progress.report(f"Checking example {index + 1:,} of {len(dataset.examples):,}")
        checked = validate_example(example, kind, f"Example {index} of data")
        examples += [] if is_lazy else [checked]
    return dataset if is_lazy else Dataset(examples, dataset.labels)


def load_any_dataset(
    data: Any, kinds: Sequence[str | None], label_column: str | None = None
) -> tuple[Dataset, str | None]:
    """Load `data` for a model that takes any one of `kinds`, and also return which of them it is."""
    is_path = isinstance(data, str | os.PathLike)
    if label_column is not None and not is_path:
        raise Error(f"labels must be a list with one label for each example, not the text {label_column!r:.40}.")
    if not is_path and not isinstance(data, Dataset):
        data = Dataset(_LazyExamples(data) if _decodes_on_demand(data) else collect_examples(data, "data"))

    def load(kind: str | None) -> tuple[Dataset, str | None]:
        return load_dataset(read_dataset(data, kind, label_column=label_column) if is_path else data, kind), kind

    try:
        return load(kinds[0])
    except Error:
        for kind in kinds[1:]:
            with suppress(Error):
                return load(kind)
        raise


def _decodes_on_demand(data: Any) -> bool:
    """Whether `data` is indexed by position and gives images or arrays, as a column of a `datasets.Dataset` does."""
    is_other = isinstance(data, list | tuple | Mapping) or any(
        hasattr(data, each) for each in ("shape", "column_names")
    )
    with suppress(Exception):
        if not is_other and 0 < len(data) <= MAX_EXAMPLES:
            return isinstance(first := data[0], Image.Image | np.ndarray | Mapping) and not _is_message(first)
    return False


def read_dataset(
    path: str | os.PathLike[str],
    kind: str | None = None,
    *,
    input_column: str | None = None,
    label_column: str | None = None,
) -> Dataset:
    """Read examples, and their labels if there are any.

    Args:
        path: A text file with an example on each line; a CSV, TSV or JSON Lines file with a column of texts or of
            paths; or a folder of images, recordings or text files. A folder's labels are the names of its
            subfolders, or stand in its `metadata.csv`.
        kind: "text", "image" or "audio", if it is known what the model takes.
        input_column: The table's column of inputs, if its name is not a usual one.
        label_column: Likewise, of labels.
    """
    # Path.exists raises for a long text.
    if not os.path.exists(os.path.expanduser(path)):  # noqa: PTH110, PTH111
        raise Error(f"There is no file or folder {os.fspath(path)!r:.200}. Check the path; pass texts in a list.")
    file = Path(path).expanduser()
    suffix = file.suffix.lower()
    table = _find_metadata(file) if file.is_dir() else file if suffix in TABLE_SUFFIXES else None
    if table is not None:
        named = [each for each in (input_column, label_column) if each]
        return _read_columns(read_table(table, named), kind, input_column, label_column)
    if input_column or label_column:
        raise Error(f"{file} is not a table, so it has no column {input_column or label_column!r}. Pass a CSV file.")
    if file.is_dir():
        return _read_folder(file, kind)
    if suffix in _OTHER_FORMATS:
        raise Error(f"{file} is a {suffix} file. Save it as text or CSV, or load it yourself and pass a list.")
    if _find_file_kind(file) in ("image", "audio"):
        return Dataset([file])
    lines = [stripped for line in read_text(file).split("\n") if (stripped := line.strip())]
    if not lines:
        raise Error(f"{file} is empty. Write one example on each line.")
    if _are_file_names(lines):
        return Dataset([_resolve_path(file, each) for each in lines])
    _refuse_other_kind(file, "text", kind)
    return Dataset(lines)


def _refuse_other_kind(path: Path, found: str, kind: str | None) -> None:
    if kind not in (None, found):
        raise Error(f"{path} holds {_NOUNS[found]}, and this model takes {_NOUNS[kind]}. Pass data of that kind.")


def _find_file_kind(name: str | os.PathLike[str]) -> str | None:
    lowered = os.fspath(name).lower()
    return next((kind for kind in SUFFIXES if lowered.endswith(SUFFIXES[kind])), None)


def _are_file_names(cells: list[str]) -> bool:
    return any(cells) and all(_find_file_kind(cell) in ("image", "audio") for cell in cells if cell)


def _resolve_path(listing: Path, name: str) -> Path:
    """Find a file that `listing` names, from that file's own folder. Windows' backslashes work everywhere."""
    return listing.parent / Path(name.replace("\\", "/")).expanduser()


def _read_columns(table: DataTable, kind: str | None, input_column: str | None, label_column: str | None) -> Dataset:
    if not input_column and (not table.has_header() or any(map(_find_file_kind, table.header))):
        raise Error(f"{table.path} seems to have no header: its first row is {table.header!r:.200}. {_HEADER_ADVICE}")
    labels = table.require_column(label_column) if label_column else table.find_column(LABEL_COLUMNS)
    inputs = table.require_column(input_column) if input_column else _find_inputs(table, kind, labels)
    cells = table.get_column(inputs)
    if "" in cells:
        line = table.rows[cells.index("")][0]
        raise Error(
            f"Line {line} of {table.path} has nothing under {table.header[inputs]!r}. Fill it in, or delete it."
        )
    holds_files = _are_file_names(cells) or (kind in ("image", "audio") and table.find_column(FILE_COLUMNS) == inputs)
    if not holds_files:
        _refuse_other_kind(table.path, "text", kind)
    examples = [_resolve_path(table.path, cell) for cell in cells] if holds_files else cells
    if labels is None or labels == inputs:
        return Dataset(list(examples), _find_labels(table, inputs, holds_files))
    return Dataset(list(examples), table.get_column(labels))


def _find_inputs(table: DataTable, kind: str | None, labels: int | None) -> int:
    others = [index for index in table.list_data_columns() if index != labels]
    files = [index for index in others if _are_file_names(table.get_column(index))]
    if kind != "text" and len(files) == 1:
        return files[0]
    # With a question and a sentence, reading either alone would be wrong.
    texts = {table.find_column([name]) for name in TEXT_COLUMNS if name != "source"} - {None, labels}
    is_clear = len(texts) < 2 or table.find_column(["text"]) is not None
    named = table.find_column(TEXT_COLUMNS if kind == "text" else FILE_COLUMNS + TEXT_COLUMNS)
    if named is not None and is_clear:
        return named
    if len(others) == 1 and labels is not None:
        return others[0]
    # With two unknown names, the labels are the column that repeats a few values.
    classes = [index for index in others if _holds_classes(table, index)]
    if len(others) == 2 and len(classes) == 1:
        return next(index for index in others if index not in classes)
    raise Error(
        f"It is not clear which column of {table.path} holds the inputs: its first row is {table.header!r:.200}. "
        f"{_HEADER_ADVICE}"
    )


def _holds_classes(table: DataTable, index: int) -> bool:
    cells = table.get_column(index)
    return len(set(cells)) <= len(cells) / 2


def _find_labels(table: DataTable, inputs: int, holds_files: bool) -> list[str] | None:
    """Find labels under an unusual name: the text beside a file, or the only other column."""
    if holds_files and (index := table.find_column(("text", "sentence"))) is not None:
        return table.get_column(index)
    others = [index for index in table.list_data_columns() if index != inputs]
    return ClassNames(table.get_column(others[0])) if len(others) == 1 else None


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name in ("__MACOSX", "@eaDir")


def _find_metadata(folder: Path) -> Path | None:
    with explain_errors(f"{folder} cannot be read", "Check its permissions."):
        tables = [each for each in sorted(folder.iterdir()) if each.suffix.lower() in TABLE_SUFFIXES]
    return next((each for each in tables if each.stem.lower() in _METADATA_STEMS), None)


def _list_files(folder: Path) -> list[Path]:
    files, seen = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        progress.report(f"Listing {parent}")
        # A link may lead back to a folder above it.
        seen.add(Path(parent).resolve())
        folders[:] = [each for each in folders if not _is_hidden(each) and Path(parent, each).resolve() not in seen]
        files += [Path(parent, name) for name in names if not _is_hidden(name) and _find_file_kind(name)]
        if len(files) > MAX_EXAMPLES:
            raise Error(f"{folder} has over {MAX_EXAMPLES:,} files, which is the limit. Pass a part of it.")
    return sorted(files)


def _read_folder(folder: Path, kind: str | None) -> Dataset:
    files = _list_files(folder)
    found = [each for each in SUFFIXES if any(_find_file_kind(file) == each for file in files)]
    if not found:
        wanted = "images, recordings or .txt files" if kind is None else f"{', '.join(SUFFIXES[kind][:4])} files"
        raise Error(f"The folder {folder} has no {wanted}. Check the path; for a CSV file, pass that file's own.")
    # A text file beside images or recordings is a readme or a licence.
    chosen = kind if kind in found and kind != "text" else found[0]
    _refuse_other_kind(folder, chosen, kind)
    files = [file for file in files if _find_file_kind(file) == chosen]
    parents = {file.parent for file in files}
    # Files at the top beside subfolders have no label, which the check of the labels then reports.
    labels = (
        ClassNames("" if file.parent == folder else file.parent.name for file in files) if len(parents) > 1 else None
    )
    if chosen != "text":
        return Dataset(list(files), labels)
    texts = [read_text(file).strip() for file in files]
    if "" in texts:
        raise Error(f"{files[texts.index('')]} is empty. Delete it, or write its text.")
    return Dataset(list(texts), labels)


def collect_examples(data: Any, name: str) -> list[Any]:
    """Read `data` into a list, for a caller that does not know yet what kind the model takes."""
    if isinstance(data, str | os.PathLike | Dataset):
        return list((data if isinstance(data, Dataset) else read_dataset(data)).examples)
    if (columns := getattr(data, "column_names", getattr(data, "columns", None))) is not None:
        raise Error(f"{name} is a whole table with the columns {list(columns)!r:.200}. Pass one, as in table['text'].")
    if isinstance(data, Mapping | Image.Image):
        return [data]
    if isinstance(data, set | frozenset):
        raise Error(f"{name} is a set, whose order changes from run to run. Pass a list.")
    if (not isinstance(data, Iterable) and not hasattr(data, "__getitem__")) or isinstance(data, bytes):
        raise Error(f"{name} must be a list of examples, or the path of a file or a folder, not {data!r:.60}.")
    examples: list[Any] = []
    with explain_errors(f"{name} cannot be read", "Pass a list of examples."):
        iterator = iter(data)
    while True:
        with explain_errors(f"Reading {name} failed", "Pass a list of examples."):
            chunk = list(islice(iterator, _EXAMPLES_PER_MEMORY_CHECK))
        if not chunk:
            break
        examples += chunk
        if len(examples) > MAX_EXAMPLES:
            raise Error(f"{name} has over {MAX_EXAMPLES:,} examples, which is the limit. Pass a part of it.")
        if not isinstance(data, list | tuple | np.ndarray) and not isinstance(chunk[0], str):
            progress.report(f"Reading example {len(examples):,}")
            check_memory(_MEMORY_RESERVE, f"Holding over {len(examples):,} examples", "Pass fewer, or their paths.")
    # A list of messages is one chat.
    return [examples] if examples and all(map(_is_message, examples)) else examples


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and "role" in value


def validate_example(example: Any, kind: str | None, which: str) -> Any:
    """Return the example, with NumPy's and Arrow's strings as Python's. `which` starts the error message."""
    example = example.as_py() if hasattr(example, "as_py") else example
    if example is None or (isinstance(example, float) and np.isnan(example)):
        raise Error(f"{which} is {example}. Leave out the missing values.")
    if isinstance(example, str) and not example.strip():
        raise Error(f"{which} is an empty text. Leave out the empty ones.")
    found = _find_example_kind(example, kind)
    if found == "row":
        raise Error(f"{which} is a table's row with {list(example)!r:.200}. Pass one column, as in table['text'].")
    if found not in ("arrays", kind or "arrays"):
        described = {"text": "a text", "image": "an image", "audio": "a recording"}.get(found, "of another kind")
        hint = "Pass data of that kind"
        if found == "text" and kind is not None:
            hint += ", or the paths of its files"
        raise Error(f"{which} is {described} ({example!r:.60}), and this model takes {_NOUNS[kind]}. {hint}.")
    if found in ("image", "audio") and isinstance(example, str | os.PathLike):
        _validate_file(Path(example).expanduser(), found)
    return str(example) if isinstance(example, str) else example


def _find_example_kind(example: Any, kind: str | None) -> str:
    """Return "text", "image", "audio", "arrays", "row" or "other". What could be several is the model's `kind`."""
    if isinstance(example, str | os.PathLike):
        named = _find_file_kind(example)
        if kind in ("image", "audio"):
            return named or (kind if os.path.isfile(example) else "text")  # noqa: PTH113
        if named in ("image", "audio") and (not isinstance(example, str) or os.path.isfile(example)):  # noqa: PTH113
            return named
        return "text" if isinstance(example, str) else "other"
    if isinstance(example, Image.Image):
        return "image"
    if isinstance(example, Mapping):
        if "sampling_rate" in example and example.keys() & {"array", "raw"}:
            return "audio"
        is_row = kind is not None and any(isinstance(each, str | Image.Image | Mapping) for each in example.values())
        return "row" if is_row else "arrays" if example else "other"
    if isinstance(example, list | tuple) and example and all(isinstance(e, str) or _is_message(e) for e in example):
        return "text"
    try:
        array = np.asarray(example.detach().cpu().float() if _is_float_tensor(example) else example)
    except (TypeError, ValueError):
        return "other"
    if array.dtype.kind not in "biuf" or not array.size or array.ndim not in (1, 2, 3) or kind is None:
        return "other"
    if array.ndim == 1:
        return "text" if kind == "text" and array.dtype.kind in "iu" else "audio"
    return "audio" if kind == "audio" and array.ndim == 2 else "image"


def _is_float_tensor(value: Any) -> bool:
    return hasattr(value, "detach") and value.is_floating_point()


def _validate_file(path: Path, kind: str) -> None:
    """Read the file's header, so that a missing or foreign file is reported before the work starts."""
    if not os.path.isfile(path):  # noqa: PTH113
        raise Error(f"There is no file {str(path)!r:.200}. Check the path; a table's paths start from its own folder.")
    formats = "JPEG or PNG" if kind == "image" else "WAV or FLAC"
    with explain_errors(f"{path} cannot be read", f"Convert it to {formats}, or take it out."), path.open("rb") as file:
        if kind == "image":
            open_image_file(file)
        elif not decode_audio(file, max_seconds=0.1)[0].size:
            raise Error(f"The recording {path} is empty. Take it out.")
