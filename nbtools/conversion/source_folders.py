"""Which folder a live model was loaded from. transformers keeps its name, but neither `subfolder=` nor `revision=`."""

from __future__ import annotations

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants
from safetensors import SafetensorError, safe_open

_PROCESSOR_FILES = ("*token*", "vocab*", "merges.txt", "*.model", "*.spm", "*processor_config.json", "chat_template*")
_WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin")
_COMPARED_WEIGHTS = 8
# They are set when a model is saved or loaded, and so say nothing of where it came from.
_PASSING_FIELDS = ("architectures", "dtype", "transformers_version", "_name_or_path")


def find_source_folders(model: Any, cache_dir: str | os.PathLike[str] | None) -> list[Path]:
    """The local folders that `model` may have come from, one for each tokenizer among them."""
    configs = {folder: _read_config(folder) for folder in _list_folders(model.name_or_path, cache_dir)}
    folders = [folder for folder, config in configs.items() if config.get("model_type")]
    tests = (
        lambda folder: any(next(folder.glob(pattern), None) for pattern in _WEIGHT_FILES),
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
