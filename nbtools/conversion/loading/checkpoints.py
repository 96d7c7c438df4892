"""Find a checkpoint and its files, and explain why one cannot be read.

`find_source_folders` works out which folder a live model came from, since transformers keeps its name but neither
`subfolder=` nor `revision=`.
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
from huggingface_hub import constants
from huggingface_hub import errors as hub
from safetensors import SafetensorError, safe_open

from nbtools.base.errors import Error, describe_missing_path, summarize_error
from nbtools.base.harmless_warnings import hide_harmless_warnings
from nbtools.base.paths import may_be_on_hub
from nbtools.bundle.storage.manifest import MANIFEST
from nbtools.compat.transformers_models import CHECKPOINT_NAME_FIELD, find_checkpoint_file
from nbtools.conversion.options import Options
from nbtools.conversion.source_location import list_causes
from nbtools.graph.io.external import refuse_lfs_pointer

_SETTINGS = ("*config.json", "tokenizer.json", "vocab.json", "special_tokens_map.json", "modules.json", "*.index.json")
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin", "adapter_model.*")
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_COPY_AGAIN = "Download or copy it again."

# The first type that is among an exception's causes gives the explanation.
_EXPLANATIONS: tuple[tuple[type[Exception], str], ...] = (
    (hub.GatedRepoError, "it is gated. Accept its terms on its page of the hub, and log in with `hf auth login`."),
    (hub.RevisionNotFoundError, "the hub has no such revision of it. Check revision= against its page there."),
    (
        hub.RepositoryNotFoundError,
        "{no_folder}, and the hub has no such model. Check the spelling. A private model needs `hf auth login`.",
    ),
    (
        hub.LocalEntryNotFoundError,
        "{no_folder}, it is not in the cache, and the hub cannot be reached. Check the spelling, the network and "
        "HF_HUB_OFFLINE, or pass a folder that holds the checkpoint.",
    ),
    (hub.HfHubHTTPError, "{no_folder}, and the hub refuses the request. {cause} Check the spelling."),
    (
        pickle.UnpicklingError,
        "its weights are a pickle that is damaged or holds more than tensors, and reading that could run code. "
        "Get the checkpoint as safetensors.",
    ),
    (SafetensorError, f"a file of its weights is damaged or cut short. {_COPY_AGAIN}"),
)
_NEEDS_REMOTE_CODE = (
    "it brings Python code of its own, which runs only if you allow it. Read that code, and then export with "
    "trust_remote_code=True. For parity, load the model yourself and pass it as reference=."
)


def resolve_checkpoint(source: str | os.PathLike[str]) -> tuple[str, bool]:
    """Validate a hub id or folder. Return the name for `from_pretrained`, and whether it is a folder."""
    if not os.fspath(source).strip():
        raise Error("The model's name is empty. Give a hub id, such as 'distilbert/distilgpt2', or a folder.")
    path = Path(source).expanduser()
    if path.is_file():
        advice = "Open it with nb.load." if path.suffix == ".onnx" else "Give the folder that holds config.json."
        raise Error(f"{source} is a file, not a checkpoint's folder. {advice}")
    if path.is_dir():
        _check_folder(path)
        return str(path), True
    return validate_hub_id(source), False


def validate_hub_id(source: str | os.PathLike[str]) -> str:
    """Return a name that does not exist here as a hub id. If it cannot be one, say that the path does not exist."""
    if isinstance(source, str) and "://" in source:
        raise Error(f"{source} is a URL. Give the hub id alone, such as 'distilbert/distilgpt2'.")
    if not may_be_on_hub(source):
        raise Error(describe_missing_path(source))
    return str(source)


def _check_folder(folder: Path) -> None:
    """Refuse a folder that is not a whole checkpoint. transformers ignores or misreports some damaged files."""
    if (folder / MANIFEST).exists():
        raise Error(f"{folder} holds an export already. Open it with nb.load.")
    if not any((folder / name).exists() for name in ("config.json", "modules.json", "adapter_config.json")):
        inside = sorted(str(file.parent) for depth in ("*", "*/*") for file in folder.glob(f"{depth}/config.json"))
        advice = f"Did you mean {inside[0]}?" if inside else "Give a folder that save_pretrained wrote."
        raise Error(f"{folder} has no config.json, so it is not a checkpoint. {advice}")
    for file in (file for pattern in (*_SETTINGS, *_WEIGHTS) for file in sorted(folder.glob(pattern))):
        if not file.name.startswith("."):
            _check_file(file)


def _check_file(file: Path) -> None:
    try:
        refuse_lfs_pointer(file)
        if file.suffix == ".json":
            json.loads(file.read_text("utf-8"))
    except (OSError, ValueError) as error:
        raise Error(f"{file} is damaged or cannot be read: {summarize_error(error)} {_COPY_AGAIN}") from error


def find_file(name: str, file: str, options: Options) -> Path | None:
    """Find a file of the checkpoint `name`, downloading it if need be. Return `None` if there is no such file."""
    return find_checkpoint_file(name, file, **options.hub)


def find_weights(name: str, options: Options) -> Path | None:
    """Find the file that transformers would read: the weights themselves, or the index of their shards."""
    return next((found for file in _WEIGHT_FILES if (found := find_file(name, file, options))), None)


def list_weight_names(file: Path) -> set[str]:
    """List the names in a weights file or a shard index, without loading the weights."""
    if file.suffix == ".json":
        return set(json.loads(file.read_bytes())["weight_map"])
    if file.suffix == ".bin":
        return set(torch.load(file, map_location="meta", weights_only=True))
    with safe_open(file, "pt") as weights:
        return set(weights.keys())


def needs_remote_code(error: BaseException) -> bool:
    """Check whether transformers raised `error` because the checkpoint needs `trust_remote_code=True`."""
    return any("trust_remote_code" in str(cause) for cause in list_causes(error) if isinstance(cause, ValueError))


@contextmanager
def explain_load_errors(what: str) -> Iterator[None]:
    """Turn an exception of transformers or the hub's client into an `Error` with the cause and a remedy."""
    try:
        with hide_harmless_warnings():
            yield
    except Error:
        raise
    except Exception as error:
        causes = list_causes(error)
        no_folder = f"it does not exist in the current folder, {Path.cwd()}"
        known = (
            text.format(no_folder=no_folder, cause=summarize_error(cause))
            for kind, text in _EXPLANATIONS
            for cause in causes
            if isinstance(cause, kind)
        )
        other = (
            _NEEDS_REMOTE_CODE
            if needs_remote_code(error)
            else f"{summarize_error(error)} Check its name, and that all its files are there."
        )
        raise Error(f"Cannot load {what}: {next(known, other)}") from error


_PROCESSOR_FILES = ("*token*", "vocab*", "merges.txt", "*.model", "*.spm", "*processor_config.json", "chat_template*")
_WEIGHT_PATTERNS = ("*.safetensors", "pytorch_model*.bin")
_COMPARED_WEIGHTS = 8
# These config fields change when a model is saved or loaded, so they cannot identify its folder.
_VOLATILE_FIELDS = ("architectures", "dtype", "transformers_version", CHECKPOINT_NAME_FIELD)


def find_source_folders(model: torch.nn.Module, cache_dir: str | os.PathLike[str] | None) -> list[Path]:
    """List the local folders that `model` may have come from, one for each distinct tokenizer among them."""
    configs = {folder: _read_config(folder) for folder in _list_folders(model.name_or_path, cache_dir)}
    folders = [folder for folder, config in configs.items() if config.get("model_type")]
    filters = (
        lambda folder: any(next(folder.glob(pattern), None) for pattern in _WEIGHT_PATTERNS),
        lambda folder: _holds_weights_of(folder, model),
        lambda folder: _holds_config_of(configs[folder], model),
    )
    for keep in filters:
        if len(_pick_one_per_tokenizer(folders)) > 1:
            folders = list(filter(keep, folders)) or folders
    return _pick_one_per_tokenizer(folders)


def _list_folders(name: str, cache_dir: str | os.PathLike[str] | None) -> list[Path]:
    """List the folders with a config under the folder `name`, or under every cached snapshot of the hub id `name`."""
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


def _holds_config_of(saved: dict[str, Any], model: torch.nn.Module) -> bool:
    own = json.loads(model.config.to_json_string(use_diff=False))
    plain = [key for key, value in saved.items() if key not in _VOLATILE_FIELDS and not isinstance(value, dict)]
    return all(own[key] == saved[key] for key in plain if key in own)


def _holds_weights_of(folder: Path, model: torch.nn.Module) -> bool:
    """Compare a few weights from each file with the model's. No folder matches a model that was trained since."""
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
    """Compare two weights, allowing for a model that was loaded in 16 bits."""
    kinds = saved.dtype, torch.bfloat16, torch.float16
    return any(torch.equal(saved.to(kind).to(own.dtype), own) for kind in kinds)
