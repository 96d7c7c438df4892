"""The model and its processor, from a hub id, a folder or the user's own objects."""

from __future__ import annotations

import copy
import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from nbtools.base.display import Displayable
from nbtools.base.errors import Error, explained
from nbtools.bundle.bundle import Origin
from nbtools.conversion.assets import assets_of, config_of, processor_for
from nbtools.conversion.checkpoints import location, reading
from nbtools.conversion.family import Family, families_for, family_for
from nbtools.conversion.load_report import checked_weights
from nbtools.conversion.options import Options
from nbtools.conversion.room import check_room, outline


@dataclass(frozen=True, repr=False)
class Loaded(Displayable):
    model: Any
    """In float32 on the CPU: the user's own object if it was that already, and otherwise a copy."""
    family: Family
    origin: Origin
    assets: dict[str, bytes]
    processor: Any
    notes: tuple[str, ...]


class Found(NamedTuple):
    model: Any
    family: Family
    hub_id: str | None = None
    notes: tuple[str, ...] = ()


def check_source(source: object, options: Options) -> None:
    if isinstance(source, str | os.PathLike):
        if options.revision and Path(source).expanduser().is_dir():
            raise Error(f"revision= applies to a hub id, and {source} is a folder. Leave it out.")
    elif not isinstance(source, torch.nn.Module):
        kind = f"the class {source.__name__}" if isinstance(source, type) else type(source).__name__
        advice = " Pass its .model." if isinstance(getattr(source, "model", None), torch.nn.Module) else ""
        raise Error(f"Expected a hub id, a folder or a PyTorch model, but got {kind}.{advice}")
    elif options.revision:
        raise Error("revision= applies to a hub id, and this model is loaded already. Leave it out.")


def load(source: Any, options: Options, families: Collection[Family]) -> Loaded:
    # The graphs get weights of their own.
    model, family, hub_id, notes = load_model(source, options, families, copies=2)
    check_room(model, 1, "Exporting")
    processor = processor_for(source, model, family, options)
    revision = _commit(hub_id, family, options) if hub_id else None
    origin = Origin(family.name, family.task_of(model), type(model).__name__, hub_id, revision)
    return Loaded(family.completed(model, options), family, origin, assets_of(model, processor), processor, notes)


def load_model(source: Any, options: Options, families: Collection[Family], copies: int = 1) -> Found:
    """The model in float32 on the CPU. A checkpoint is read only if there is room for `copies` of its weights."""
    candidates = families_for(families, options.task)
    if isinstance(source, torch.nn.Module):
        family = next((each for each in candidates if each.claims(source, options)), None) or family_for(
            families, config_of(source), _class_names(source), options.task
        )
        family.check(options)
        model = _in_float32(source)
        return Found(model, family, notes=() if model is source else _on_copying(source))
    with reading(f"the model {os.fspath(source)!r}"):
        name, is_folder = location(source)
        config, claimant = None, next((each for each in candidates if each.claims(name, options)), None)
        if claimant is None:
            config = transformers.AutoConfig.from_pretrained(name, **options.hub)
        # A named task overrules the head that the checkpoint says it has.
        classes = [] if options.task else getattr(config, "architectures", None) or []
        family = claimant or family_for(families, config, classes, options.task)
        family.check(options)
        if config is not None:
            check_room(outline(lambda: family.from_config(config, options)), copies, "Loading")
        with checked_weights(name) as notes:
            model = family.read(name, config, options)
    return Found(model, family, None if is_folder else name, tuple(notes))


def _class_names(model: Any) -> list[str]:
    names = [kind.__name__ for kind in type(model).__mro__ if issubclass(kind, transformers.PreTrainedModel)]
    return names[:-1] or [type(model).__name__]


def _in_float32(model: Any) -> Any:
    """`model` itself if it is float32 on the CPU, and otherwise such a copy."""
    tensors = [*model.parameters(), *model.buffers()]
    if any(tensor.is_meta for tensor in tensors):
        raise Error("The model has weights on the meta device. Load it whole, without device_map or offloading.")
    if all(each.is_cpu and (each.dtype == torch.float32 or not each.is_floating_point()) for each in tensors):
        return model
    check_room(model, 1, "Copying")
    with explained("The model cannot be copied to float32", "Load it unquantized, with dtype=torch.float32."):
        return copy.deepcopy(model).to("cpu", torch.float32)


def _on_copying(model: Any) -> tuple[str, ...]:
    first = next(model.parameters(), None)
    return () if first is None else (f"The model is {first.dtype} on {first.device}, so a float32 copy was exported.",)


def _commit(hub_id: str, family: Family, options: Options) -> str:
    """The hub's cache keeps each file in a folder named after its commit."""
    file = transformers.utils.cached_file(hub_id, family.marker, local_files_only=True, **options.hub)
    return Path(file).parent.name
