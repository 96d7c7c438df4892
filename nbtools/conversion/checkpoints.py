"""Where a checkpoint is, and what to tell the user when it cannot be read."""

from __future__ import annotations

import json
import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import errors as hub
from safetensors import SafetensorError

from nbtools.base.errors import Error, gist
from nbtools.bundle.manifest import MANIFEST
from nbtools.conversion.quiet import without_harmless_remarks
from nbtools.conversion.whereabouts import causes_of
from nbtools.graph.external import check_is_no_pointer

_SETTINGS = ("*config.json", "tokenizer.json", "vocab.json", "special_tokens_map.json", "modules.json", "*.index.json")
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
_COPY_AGAIN = "Download or copy it again."

# The first that is among an exception's causes explains it.
_EXPLANATIONS: tuple[tuple[type[Exception], str], ...] = (
    (hub.GatedRepoError, "it is gated. Accept its terms on its page of the hub, and log in with `hf auth login`."),
    (hub.RevisionNotFoundError, "the hub has no such revision of it. Check revision= against its page there."),
    (
        hub.RepositoryNotFoundError,
        "there is no such folder, and the hub has no such model. Check the spelling. A private model needs "
        "`hf auth login`.",
    ),
    (
        hub.LocalEntryNotFoundError,
        "there is no such folder, it is not in the cache, and the hub cannot be reached. Check the spelling, the "
        "network and HF_HUB_OFFLINE, or pass a folder that holds the checkpoint.",
    ),
    (
        pickle.UnpicklingError,
        "its weights are a pickle that is damaged or holds more than tensors, and reading that could run code. "
        "Get the checkpoint as safetensors.",
    ),
    (SafetensorError, f"a file of its weights is damaged or cut short. {_COPY_AGAIN}"),
)
_OWN_CODE = (
    "it brings Python code of its own, which runs only if you allow it. Read that code, and then export with "
    "trust_remote_code=True. For parity, load the model yourself and pass it as reference=."
)


def location(source: str | os.PathLike[str]) -> tuple[str, bool]:
    """The name for `from_pretrained`, and whether it is a folder."""
    if not os.fspath(source).strip():
        raise Error("The model's name is empty. Give a hub id, such as 'distilbert/distilgpt2', or a folder.")
    path = Path(source).expanduser()
    if path.is_file():
        advice = "Open it with nb.load." if path.suffix == ".onnx" else "Give the folder that holds config.json."
        raise Error(f"{source} is a file, not a checkpoint's folder. {advice}")
    if path.is_dir():
        _check_folder(path)
        return str(path), True
    if not isinstance(source, str) or path.is_absolute() or source.startswith("."):
        raise Error(f"The folder {source} does not exist. Check the path; the current folder is {Path.cwd()}.")
    if "://" in source:
        raise Error(f"{source} is an address. Give the hub id alone, such as 'distilbert/distilgpt2'.")
    return source, False


def _check_folder(folder: Path) -> None:
    """transformers passes over some damaged files, such as the generation settings, and misnames others."""
    if (folder / MANIFEST).exists():
        raise Error(f"{folder} holds an export already. Open it with nb.load.")
    if not any((folder / name).exists() for name in ("config.json", "modules.json", "adapter_config.json")):
        inside = sorted(str(file.parent) for depth in ("*", "*/*") for file in folder.glob(f"{depth}/config.json"))
        advice = f"Did you mean {inside[0]}?" if inside else "Give a folder that save_pretrained wrote."
        raise Error(f"{folder} has no config.json, so it is no checkpoint. {advice}")
    for file in (file for pattern in (*_SETTINGS, *_WEIGHTS) for file in sorted(folder.glob(pattern))):
        if not file.name.startswith("."):
            _check_file(file)


def _check_file(file: Path) -> None:
    try:
        check_is_no_pointer(file)
        if file.suffix == ".json":
            json.loads(file.read_text("utf-8"))
    except (OSError, ValueError) as error:
        raise Error(f"{file} is damaged or cannot be read: {gist(error)} {_COPY_AGAIN}") from error


def wants_trust(error: BaseException) -> bool:
    return any("trust_remote_code" in str(cause) for cause in causes_of(error) if isinstance(cause, ValueError))


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Turn an exception of transformers or of the hub's client into its cause, and the next thing to try."""
    try:
        with without_harmless_remarks():
            yield
    except Error:
        raise
    except Exception as error:
        causes = causes_of(error)
        known = (text for kind, text in _EXPLANATIONS if any(isinstance(cause, kind) for cause in causes))
        other = _OWN_CODE if wants_trust(error) else f"{gist(error)} Check its name, and that all its files are there."
        raise Error(f"Cannot load {what}: {next(known, other)}") from error
