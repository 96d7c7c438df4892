"""The model and its processor, from a hub id, a folder or the user's own objects."""

from __future__ import annotations

import copy
import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from nbtools.base.display import Displayable
from nbtools.base.errors import Error, explain_errors
from nbtools.bundle.bundle import Origin
from nbtools.conversion.family import ANY_HEAD, Family, families_for, family_for
from nbtools.conversion.loading.adapters import ADAPTER_CONFIG, SavedAdapter, find_saved_adapter, merge_adapters
from nbtools.conversion.loading.assets import (
    assets_of,
    config_of,
    find_live_processor,
    load_given_processor,
    load_saved_processor,
)
from nbtools.conversion.loading.checkpoints import location, reading
from nbtools.conversion.loading.heads import infer_head
from nbtools.conversion.loading.load_report import checked_weights
from nbtools.conversion.loading.memory import check_room, outline, unmap_weights
from nbtools.conversion.loading.omissions import list_omissions, note_sentence_modules
from nbtools.conversion.loading.unwrapping import unwrap
from nbtools.conversion.options import Options


@dataclass(frozen=True, repr=False)
class Loaded(Displayable):
    model: Any
    """In float32 on the CPU: the user's own object if it was that already and has no adapter, and otherwise a copy."""
    family: Family
    origin: Origin
    assets: dict[str, bytes]
    processor: Any
    notes: tuple[str, ...]


class Found(NamedTuple):
    model: Any
    family: Family
    notes: tuple[str, ...] = ()
    checkpoints: tuple[tuple[str, Options], ...] = ()
    """What it was read from, and how: an adapter comes before its base model."""
    hub_id: str | None = None
    revision: str | None = None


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
    found = load_model(source, options, families, copies=2)
    model, family = found.model, found.family
    check_room(model, 1, "Exporting")
    processor, on_processor = _load_processor(source, found, options)
    origin = Origin(family.name, family.task_of(model), type(model).__name__, found.hub_id, found.revision)
    notes = (*found.notes, *on_processor, *list_omissions(model, family, processor))
    assets = assets_of(model, processor, family)
    return Loaded(family.completed(model, options), family, origin, assets, processor, notes)


def load_model(source: Any, options: Options, families: Collection[Family], copies: int = 1) -> Found:
    """The plain model in float32 on the CPU, with its adapters merged, and with weights that depend on no file.

    A checkpoint is read only if there is room for `copies` of its weights.
    """
    if isinstance(source, torch.nn.Module):
        return _prepare_live_model(source, options, families)
    with reading(f"the model {os.fspath(source)!r}"):
        name, is_folder = location(source)
        adapter = find_saved_adapter(name, options)
        found = _read_base(adapter, options, families, copies) if adapter else _read(name, options, families, copies)
        marker = ADAPTER_CONFIG if adapter else found.family.marker
        hub_id, revision = (None, None) if is_folder else (name, _commit(name, marker, options))
        model = adapter.put_on(found.model) if adapter else found.model
    unmap_weights(model)
    model, notes = merge_adapters(model, options.sample)
    checkpoints = ((name, options), *found.checkpoints) if adapter else found.checkpoints
    return Found(model, found.family, (*found.notes, *notes), checkpoints, hub_id, revision)


def load_reference(source: Any, families: Collection[Family], task: str | None, revision: str | None = None) -> Any:
    """A PyTorch model to compare with, in float32, from a hub id, a folder or a live model."""
    options = Options(task=task, revision=revision)
    check_source(source, options)
    return load_model(source, options, families).model


def _prepare_live_model(source: Any, options: Options, families: Collection[Family]) -> Found:
    candidates = families_for(families, options.task)
    unmap_weights(source)
    plain = unwrap(source)
    in_float32 = _in_float32(plain)
    model, notes = merge_adapters(in_float32, options.sample)
    family = next((each for each in candidates if each.claims(model, options)), None) or family_for(
        families, config_of(model), _class_names(model), options.task
    )
    family.validate_options(options, families)
    return Found(model, family, (*(() if in_float32 is plain else _on_copying(plain)), *notes))


def _read(
    name: str, options: Options, families: Collection[Family], copies: int, adapter: SavedAdapter | None = None
) -> Found:
    candidates = families_for(families, options.task)
    claimant = None if adapter else next((each for each in candidates if each.claims(name, options)), None)
    config, notes = (None, []) if claimant else _read_config(name, options, adapter)
    # A named task overrules the head that the checkpoint says it has.
    classes = [] if options.task else getattr(config, "architectures", None) or []
    family = claimant or family_for(families, config, classes, options.task)
    family.validate_options(options, families)
    if config is not None:
        check_room(outline(lambda: family.from_config(config, options)), copies, "Loading")
    # Weights that do not fit are judged below, where those that the adapter replaces are excused.
    overrides = {"config": config, "ignore_mismatched_sizes": True} if adapter else {}
    with checked_weights(name, adapter.weight_names if adapter else ()) as on_weights:
        model = family.read(name, config, options, **overrides)
    on_modules = [] if claimant else note_sentence_modules(name, options)
    return Found(model, family, (*notes, *on_weights, *on_modules), ((name, options),))


def _read_base(adapter: SavedAdapter, options: Options, families: Collection[Family], copies: int) -> Found:
    """`revision=` is the adapter's. That of the base model is in the adapter's config."""
    options = replace(options, revision=adapter.config.revision)
    try:
        with reading(repr(adapter.base)):
            return _read(location(adapter.base)[0], options, families, copies, adapter)
    except Error as error:
        raise Error(f"{adapter.name} holds only an adapter, and its base model is {adapter.base}. {error}") from error


def _read_config(name: str, options: Options, adapter: SavedAdapter | None) -> tuple[Any, list[str]]:
    config = transformers.AutoConfig.from_pretrained(name, **options.hub)
    if adapter:
        adapter.fit_config(config)
    if config.architectures or options.task not in (None, ANY_HEAD) or not (head := infer_head(name, config, options)):
        return config, []
    config.architectures = [head]
    return config, [f"The config names no architecture. The checkpoint's weights are those of a {head}."]


def _load_processor(source: Any, found: Found, options: Options) -> tuple[Any, list[str]]:
    model, family = found.model, found.family
    given = load_given_processor(model if isinstance(source, torch.nn.Module) else None, family, options)
    if given is not None or not getattr(model, "name_or_path", ""):
        return family.processor_of(model) if given is None else given, []
    if not found.checkpoints:
        return find_live_processor(model, family, options)
    processors = (load_saved_processor(name, family, where) for name, where in found.checkpoints)
    return next((each for each in processors if each is not None), None), []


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
    with explain_errors("The model cannot be copied to float32", "Load it unquantized, with dtype=torch.float32."):
        return copy.deepcopy(model).to("cpu", torch.float32)


def _on_copying(model: Any) -> tuple[str, ...]:
    first = next(model.parameters(), None)
    return () if first is None else (f"The model is {first.dtype} on {first.device}, so a float32 copy was exported.",)


def _commit(hub_id: str, marker: str, options: Options) -> str:
    """The hub's cache keeps each file in a folder named after its commit."""
    file = transformers.utils.cached_file(hub_id, marker, local_files_only=True, **options.hub)
    return Path(file).parent.name
