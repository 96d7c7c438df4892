"""The interface that each target implements."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from nbtools.base.errors import Error, explain_errors
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.storage.assets import CUSTOM_PROCESSOR
from nbtools.bundle.storage.folder_plan import Precisions, choose_file_name
from nbtools.graph.analysis.runtime_version import Release
from nbtools.surgery.perform import BundleEditor
from nbtools.tasks.task import Task

EXAMPLE_TEXT = "The capital of France is"
EXAMPLE_IDS = [5, 6, 7]
EXAMPLE_NEW_TOKENS = 20


class TargetError(Error):
    """A target cannot take a model. `reason` has the cause and the remedy."""

    def __init__(self, target: str, reason: str) -> None:
        super().__init__(target, reason)
        self.target, self.reason = target, reason

    def __str__(self) -> str:
        return f"The target {self.target!r} cannot take this model. {self.reason}"


class Target(ABC):
    """A program that loads a saved folder as it is."""

    name: ClassVar[str]
    """What `target=` takes."""
    library: ClassVar[str]
    """The program's name, as the hub's `library_name` has it."""
    language: ClassVar[str] = "python"
    downloads_by_name: ClassVar[bool] = False
    """Whether it fetches only files of fixed names, so that the graphs cannot share a data file."""
    own_runtime: ClassVar[Release | None] = None
    """The release of ONNX Runtime that comes with it, if its users cannot choose one."""
    reads_all_logits: ClassVar[bool] = False
    """Whether it gets the logits of every position of a prompt."""

    def check(self, bundle: Bundle, task: Task) -> None:
        """Raise an `Error` with the cause and the remedy if the program cannot run this model. It has to be quick."""
        return

    def edit(self, editor: BundleEditor, task: Task) -> None:
        """Give `editor.bundle` the inputs and outputs that the program expects, with a note for each edit."""
        return

    def with_consumer_cache_layout(self, bundle: Bundle) -> Bundle:
        """Give the edited graphs the cache layout that the program uses, for the check against the session."""
        return bundle

    def name_precision(self, bundle: Bundle) -> str | None:
        """Name the precision, if the program can choose among several in one folder."""
        return None

    def name_graph_file(self, part: str, bundle: Bundle) -> str:
        return choose_file_name(part, bundle)

    def write_files(self, bundle: Bundle, task: Task, precisions: Precisions) -> Mapping[str, bytes]:
        """Write the files that the program needs, or needs in another form than transformers gave them."""
        return {}

    def list_limits(self, bundle: Bundle, task: Task) -> list[str]:
        """Say where the program's results differ from transformers' for this model."""
        return []

    @abstractmethod
    def write_program(self, bundle: Bundle, task: Task) -> str:
        """Write a short program that runs the edited model, when it is started inside the folder."""

    def refuse(self, cause: str, remedy: str) -> Error:
        return TargetError(self.name, f"{cause[0].upper()}{cause[1:]}. {remedy}")


def read_config(bundle: Bundle, name: str) -> dict[str, Any]:
    """Parse one of the bundle's JSON files. One that it lacks is empty."""
    with explain_errors(f"{name} cannot be read", "Export the model again."):
        return dict(json.loads(bundle.assets.get(name, b"{}")))


def write_config(fields: Mapping[str, Any]) -> bytes:
    return (json.dumps(fields, indent=2) + "\n").encode()


def list_end_tokens(bundle: Bundle) -> list[int]:
    end_tokens = read_config(bundle, "generation_config.json").get("eos_token_id")
    return [int(token) for token in (end_tokens if isinstance(end_tokens, list) else [end_tokens]) if token is not None]


def has_plain_tokenizer(bundle: Bundle) -> bool:
    """Whether `tokenizer.json` alone makes the model's tokens."""
    return "tokenizer.json" in bundle.assets and CUSTOM_PROCESSOR not in bundle.assets


def has_chat_template(bundle: Bundle) -> bool:
    return "chat_template.jinja" in bundle.assets or bool(
        read_config(bundle, "tokenizer_config.json").get("chat_template")
    )
