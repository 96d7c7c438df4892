"""Write a folder's `README.md`. It holds none of the user's prompts or data, and their names stay text in it."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from nbtools.bundle.bundle import Bundle
from nbtools.bundle.recipe import RecipeStep
from nbtools.bundle.storage.folder_plan import Precisions
from nbtools.bundle.storage.manifest import SavedPrecision
from nbtools.graph.analysis.runtime_version import find_lowest_runtime
from nbtools.graph.provenance import without_indices
from nbtools.graph.values import dims_of, name_of, required_inputs
from nbtools.targets.target import Target
from nbtools.tasks.task import Task

# Those of our tasks that the hub knows as a `pipeline_tag`.
_PIPELINE_TAGS = (
    *("text-generation", "text-classification", "token-classification", "question-answering", "fill-mask"),
    *("feature-extraction", "sentence-similarity", "automatic-speech-recognition", "audio-classification"),
    *("image-classification", "image-to-text", "object-detection", "text-to-speech", "text-to-audio"),
)
_NOT_MEASURED = "Not measured. Run `nbtools check` on this folder."
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")


@dataclass(frozen=True)
class ModelCard:
    """What the card says of the graphs that are being saved."""

    target: Target
    bundle: Bundle
    task: Task
    graph_files: Mapping[str, str]
    edits: tuple[str, ...]
    saved: SavedPrecision

    def write(self, precisions: Precisions) -> str:
        """Write the card. `precisions` are all that the folder holds, if its target keeps several."""
        program = self.target.write_program(self.bundle, self.task)
        fence = "`" * max(3, 1 + max(map(len, re.findall("`+", program)), default=0))
        limits = [
            *self.target.list_limits(self.bundle, self.task),
            *(self.bundle.search.notes if self.bundle.search else ()),
        ]
        sections = [
            self._write_front_matter(),
            *self._describe_model(),
            *self._describe_precisions(precisions),
            "## Running it",
            "Start this program inside the folder.",
            f"{fence}{self.target.language}\n{program}\n{fence}",
            _write_list(limits),
            *([f"## Edits for {self.target.name}", _write_list(self.edits)] if self.edits else []),
            "## Inputs and outputs",
            self._tabulate_interface(),
        ]
        return "\n\n".join(filter(None, sections)) + "\n"

    def _write_front_matter(self) -> str:
        origin = self.bundle.origin
        fields = {
            "library_name": self.target.library,
            "base_model": origin.hub_id,
            "base_model_relation": "quantized" if origin.hub_id and self.bundle.lossy else None,
            "pipeline_tag": origin.task if origin.task in _PIPELINE_TAGS else None,
            "tags": ["onnx", "nbtools"],
        }
        # JSON values are valid YAML.
        return "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in fields.items() if value), "---"])

    def _describe_model(self) -> list[str]:
        origin = self.bundle.origin
        name = _escape(origin.hub_id or origin.model_class or "A model")
        source = f"[{name}](https://huggingface.co/{origin.hub_id})" if origin.hub_id else name
        revision = f", revision {_escape(origin.revision)}" if origin.hub_id and origin.revision else ""
        facts = [
            ("Source model", source + revision if origin.model_class else "An ONNX file"),
            ("Saved for", self.target.name),
            ("Lowest runtime", str(find_lowest_runtime(self.bundle.values()))),
            ("Steps", _write_steps(self.saved.steps)),
            ("Last parity", _write_parity(self.saved.parity)),
        ]
        return [f"# {name} in ONNX", _write_table(("", "Saved by nbtools"), facts)]

    def _describe_precisions(self, precisions: Precisions) -> list[str]:
        if len(precisions) < 2:
            return []
        rows = [
            (_escape(name), _escape(", ".join(each.graphs)), _write_steps(each.steps), _write_parity(each.parity))
            for name, each in precisions.items()
        ]
        return [
            "## Precisions",
            "`dtype` chooses among these, and the first is the default. The rest of this page is about the last saved.",
            _write_table(("dtype", "Files", "Steps", "Last parity"), rows),
        ]

    def _tabulate_interface(self) -> str:
        """The layers of a KV cache share one row."""
        rows = Counter(
            (
                self.graph_files[part],
                side,
                without_indices(name_of(value)),
                _name_type(value.dtype),
                _name_shape(dims_of(value)),
            )
            for part, model in self.bundle.items()
            for side, values in (("input", required_inputs(model.graph)), ("output", model.graph.outputs))
            for value in values
        )
        folded = [
            tuple(map(_escape, (file, side, f"{name} (x{count})" if count > 1 else name, dtype, shape)))
            for (file, side, name, dtype, shape), count in rows.items()
        ]
        return _write_table(("File", "", "Name", "Type", "Shape"), folded)


def describe_step(step: RecipeStep) -> str:
    """Write a step with its numbers and switches. Any other value may be the user's data, such as a prompt."""
    shown = {
        name: repr(value) if isinstance(value, int | float | None) else "..." for name, value in step.parameters.items()
    }
    if step.needs_calibration:
        shown["calibration"] = "..."
    return f"{step.surgery}({', '.join(f'{name}={value}' for name, value in shown.items())})"


def _write_steps(steps: Sequence[str]) -> str:
    return _escape(", ".join(steps)) or "None"


def _write_parity(parity: str | None) -> str:
    return _NOT_MEASURED if parity is None else _escape(parity)


def _name_type(dtype: object) -> str:
    return "?" if dtype is None else {"FLOAT": "float32", "DOUBLE": "float64"}.get(str(dtype), str(dtype).lower())


def _name_shape(dims: Sequence[object] | None) -> str:
    return "?" if dims is None else f"({', '.join('?' if dim is None else str(dim) for dim in dims)})"


def _write_list(items: Iterable[str]) -> str:
    return "\n".join(f"- {_escape(item)}" for item in items)


def _write_table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (heads, ["---"] * len(heads), *rows))


def _escape(text: str) -> str:
    """Keep text on one line, and from being read as Markdown or HTML."""
    return _MARKUP.sub(lambda mark: "&lt;" if mark[0] == "<" else f"\\{mark[0]}", " ".join(text.split()))
