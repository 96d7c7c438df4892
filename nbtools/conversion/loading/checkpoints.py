"""Where a checkpoint is, and what to tell the user when it cannot be read.

Which folder a live model was loaded from. transformers keeps its name, but neither `subfolder=` nor `revision=`.
"""

from __future__ import annotations

import json
import os
import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import constants
from huggingface_hub import errors as hub
from safetensors import SafetensorError, safe_open

from nbtools.base.errors import Error, summarize_error
from nbtools.bundle.storage.manifest import MANIFEST
from nbtools.conversion.options import Options
from nbtools.conversion.quiet import without_harmless_remarks
from nbtools.conversion.source_location import causes_of
from nbtools.graph.io.external import check_is_no_pointer

_SETTINGS = ("*config.json", "tokenizer.json", "vocab.json", "special_tokens_map.json", "modules.json", "*.index.json")
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin", "adapter_model.*")
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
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
        raise Error(f"{file} is damaged or cannot be read: {summarize_error(error)} {_COPY_AGAIN}") from error


def find_file(name: str, file: str, options: Options) -> Path | None:
    """A file of the checkpoint `name`, which is downloaded if need be; `None` if it has no such file."""
    found = transformers.utils.cached_file(
        name,
        file,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
        **options.hub,
    )
    return None if found is None else Path(found)


def find_weights(name: str, options: Options) -> Path | None:
    """The file that transformers would read: the weights themselves, or the index of their shards."""
    return next((found for file in _WEIGHT_FILES if (found := find_file(name, file, options))), None)


def list_weight_names(file: Path) -> set[str]:
    if file.suffix == ".json":
        return set(json.loads(file.read_bytes())["weight_map"])
    if file.suffix == ".bin":
        return set(torch.load(file, map_location="meta", weights_only=True))
    with safe_open(file, "pt") as weights:
        return set(weights.keys())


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
        other = (
            _OWN_CODE
            if wants_trust(error)
            else f"{summarize_error(error)} Check its name, and that all its files are there."
        )
        raise Error(f"Cannot load {what}: {next(known, other)}") from error


_PROCESSOR_FILES = ("*token*", "vocab*", "merges.txt", "*.model", "*.spm", "*processor_config.json", "chat_template*")
_WEIGHT_PATTERNS = ("*.safetensors", "pytorch_model*.bin")
_COMPARED_WEIGHTS = 8
# They are set when a model is saved or loaded, and so say nothing of where it came from.
_PASSING_FIELDS = ("architectures", "dtype", "transformers_version", "_name_or_path")


def find_source_folders(model: Any, cache_dir: str | os.PathLike[str] | None) -> list[Path]:
    """The local folders that `model` may have come from, one for each tokenizer among them."""
    configs = {folder: _read_config(folder) for folder in _list_folders(model.name_or_path, cache_dir)}
    folders = [folder for folder, config in configs.items() if config.get("model_type")]
    tests = (
        lambda folder: any(next(folder.glob(pattern), None) for pattern in _WEIGHT_PATTERNS),
        lambda folder: _holds_weights_of(folder, model),
        lambda folder: _holds_config_of(configs[folder], model),
    )
    for test in tests:
        if len(_pick_one_per_tokenizer(folders)) > 1:
            folders = list(filter(test, folders)) or folders
    return _pick_one_per_tokenizer(folders)


def _list_folders(name: str, cache_dir: str | os.PathLike[str] | None) -> list[Path]:
    snapshots = Path(cache_dir or constants.HF_HUB_CACHE).expanduser() / f"models--{name.replace('/', '--')}/snapshots"
    roots = [Path(name)] if Path(name).is_dir() else sorted(snapshots.glob("*"))
    return [
        file.parent for root in roots for depth in range(4) for file in sorted(root.glob("*/" * depth + "config.json"))
    ]


def _read_config(folder: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / "config.json").read_bytes()))
    return {}


def _pick_one_per_tokenizer(folders: list[Path]) -> list[Path]:
    found: dict[frozenset[tuple[str, bytes]], Path] = {}
    for folder in folders:
        files = {file for pattern in _PROCESSOR_FILES for file in folder.glob(pattern) if file.is_file()}
        # A trainer's checkpoints have the tokenizer of their run, whether or not it was saved with each.
        if files or not (re.fullmatch(r"checkpoint-\d+", folder.name) and folder.parent in folders):
            found.setdefault(frozenset((file.name, file.read_bytes()) for file in files), folder)
    return list(found.values())


def _holds_config_of(saved: dict[str, Any], model: Any) -> bool:
    own = json.loads(model.config.to_json_string(use_diff=False))
    plain = [key for key, value in saved.items() if key not in _PASSING_FIELDS and not isinstance(value, dict)]
    return all(own[key] == saved[key] for key in plain if key in own)


def _holds_weights_of(folder: Path, model: Any) -> bool:
    """By a few weights from each file. No folder holds those of a model that was trained since."""
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    own = {name.removeprefix(prefix): each for name, each in model.named_parameters()}
    matches = []
    with suppress(OSError, SafetensorError):
        for file in folder.glob("model*.safetensors"):
            with safe_open(file, "pt") as saved:
                names = [name for name in sorted(saved.keys()) if name.removeprefix(prefix) in own]
                for name in names[:: len(names) // _COMPARED_WEIGHTS + 1]:
                    matches.append(_is_same(saved.get_tensor(name), own[name.removeprefix(prefix)]))
    return bool(matches) and all(matches)


def _is_same(saved: torch.Tensor, own: torch.Tensor) -> bool:
    """Also if the model was loaded in 16 bits."""
    kinds = saved.dtype, torch.bfloat16, torch.float16
    return any(torch.equal(saved.to(kind).to(own.dtype), own) for kind in kinds)
