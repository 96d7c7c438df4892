"""The model and its processor, from a hub id, a folder or the user's own objects."""

from __future__ import annotations

import copy
import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from nbtools.base.display import Displayable
from nbtools.base.errors import Error, explained
from nbtools.bundle.bundle import Origin
from nbtools.bundle.manifest import MANIFEST
from nbtools.conversion.assets import assets_of, config_of, processor_for
from nbtools.conversion.family import Family, families_for, family_for
from nbtools.conversion.options import Options


@dataclass(frozen=True, repr=False)
class Loaded(Displayable):
    model: Any
    """In float32 on the CPU: the user's own object if it was that already, and otherwise a copy."""
    family: Family
    origin: Origin
    assets: dict[str, bytes]
    processor: Any
    notes: tuple[str, ...]


def check_source(source: object, options: Options) -> None:
    if isinstance(source, str | os.PathLike):
        if options.revision and Path(source).expanduser().is_dir():
            raise Error(f"revision= applies to a hub id, and {source} is a folder. Leave it out.")
    elif not isinstance(source, torch.nn.Module):
        raise Error(f"Expected a hub id, a folder or a PyTorch model, but got {type(source).__name__}.")
    elif options.revision:
        raise Error("revision= applies to a hub id, and this model is loaded already. Leave it out.")


def load(source: Any, options: Options, families: Collection[Family]) -> Loaded:
    model, family, hub_id = load_model(source, options, families)
    processor = processor_for(source, model, family, options)
    revision = _commit(hub_id, family, options) if hub_id else None
    origin = Origin(family.name, family.task_of(model), type(model).__name__, hub_id, revision)
    copied = isinstance(source, torch.nn.Module) and model is not source
    first = next(source.parameters(), None) if copied else None
    notes = () if first is None else (f"The model is {first.dtype} on {first.device}, so a float32 copy was exported.",)
    return Loaded(family.completed(model, options), family, origin, assets_of(model, processor), processor, notes)


def load_model(source: Any, options: Options, families: Collection[Family]) -> tuple[Any, Family, str | None]:
    """The model in float32 on the CPU, its family, and its hub id if it came from there."""
    candidates = families_for(families, options.task)
    if isinstance(source, torch.nn.Module):
        family = next((each for each in candidates if each.claims(source, options)), None) or family_for(
            families, config_of(source), _class_names(source), options.task
        )
        family.check(options)
        return in_float32(source), family, None
    name, is_folder = _location(source)
    advice = "Check the name or path. A gated or private model needs `hf auth login`, and a download a network."
    with explained(f"Cannot load the model {name!r}", advice):
        config, claimant = None, next((each for each in candidates if each.claims(name, options)), None)
        if claimant is None:
            config = transformers.AutoConfig.from_pretrained(name, **options.hub)
        # A named task overrules the head that the checkpoint says it has.
        classes = [] if options.task else getattr(config, "architectures", None) or []
        family = claimant or family_for(families, config, classes, options.task)
        family.check(options)
        return family.read(name, config, options), family, None if is_folder else name


def _class_names(model: Any) -> list[str]:
    names = [kind.__name__ for kind in type(model).__mro__ if issubclass(kind, transformers.PreTrainedModel)]
    return names[:-1] or [type(model).__name__]


def in_float32(model: Any) -> Any:
    """`model` itself if it is float32 on the CPU, and otherwise such a copy."""
    tensors = [*model.parameters(), *model.buffers()]
    if any(tensor.is_meta for tensor in tensors):
        raise Error("The model has weights on the meta device. Load it whole, without device_map or offloading.")
    if all(each.is_cpu and (each.dtype == torch.float32 or not each.is_floating_point()) for each in tensors):
        return model
    with explained("The model cannot be copied to float32", "Load it unquantized, with dtype=torch.float32."):
        return copy.deepcopy(model).to("cpu", torch.float32)


def _location(source: str | os.PathLike[str]) -> tuple[str, bool]:
    path = Path(source).expanduser()
    if not os.fspath(source).strip():
        raise Error("The model's name is empty. Give a hub id, such as 'distilbert/distilgpt2', or a folder.")
    if path.is_file():
        advice = "Open it with nb.load." if path.suffix == ".onnx" else "Give the folder that holds config.json."
        raise Error(f"{source} is a file, not a checkpoint's folder. {advice}")
    if path.is_dir():
        if (path / MANIFEST).exists():
            raise Error(f"{source} holds an export already. Open it with nb.load.")
        return str(path), True
    if not isinstance(source, str) or path.is_absolute() or source.startswith("."):
        raise Error(f"The folder {source} does not exist. Check the path; the current folder is {Path.cwd()}.")
    return source, False


def _commit(hub_id: str, family: Family, options: Options) -> str:
    """The hub's cache keeps each file in a folder named after its commit."""
    file = transformers.utils.cached_file(hub_id, family.marker, local_files_only=True, **options.hub)
    return Path(file).parent.name
