"""Load the model and its processor from a hub id, a folder or the user's own objects, and find its family."""

from __future__ import annotations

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
from nbtools.conversion.family import ANY_HEAD, Family, find_family, list_families
from nbtools.conversion.loading.adapters import ADAPTER_CONFIG, SavedAdapter, find_saved_adapter, merge_adapters
from nbtools.conversion.loading.assets import (
    collect_assets,
    find_live_processor,
    get_config,
    load_given_processor,
    load_saved_processor,
)
from nbtools.conversion.loading.checkpoints import explain_load_errors, resolve_checkpoint
from nbtools.conversion.loading.estimate import JobEstimate, estimate_job
from nbtools.conversion.loading.heads import infer_head
from nbtools.conversion.loading.load_report import check_loaded_weights
from nbtools.conversion.loading.memory import build_on_meta_device, detach_from_checkpoint, reading_into_files
from nbtools.conversion.loading.omissions import list_omissions, note_sentence_modules
from nbtools.conversion.loading.unwrapping import unwrap
from nbtools.conversion.mapped_weights import check_room_for_weights, copy_model
from nbtools.conversion.options import Options


@dataclass(frozen=True, repr=False)
class LoadedModel(Displayable):
    """The result of the load stage."""

    model: torch.nn.Module
    """In float32 on the CPU: the user's own object if it was that already and has no adapter, and otherwise a copy."""
    family: Family
    origin: Origin
    assets: dict[str, bytes]
    processor: Any
    notes: tuple[str, ...]
    estimate: JobEstimate
    shared_weights: frozenset[tuple[int, bool]]
    """The weights that may be pointed at the graphs' copies, each as its id and whether that copy is transposed."""


class SourceModel(NamedTuple):
    """A plain float32 model with its family, and where it came from."""

    model: torch.nn.Module
    family: Family
    notes: tuple[str, ...] = ()
    checkpoints: tuple[tuple[str, Options], ...] = ()
    """The checkpoints that were read, each with its options. An adapter comes before its base model."""
    hub_id: str | None = None
    revision: str | None = None


def check_source(source: object, options: Options) -> None:
    """Refuse anything but a hub id, a folder or a module, and a `revision=` for anything but a hub id."""
    if isinstance(source, str | os.PathLike):
        if options.revision and Path(source).expanduser().is_dir():
            raise Error(f"revision= applies to a hub id, and {source} is a folder. Leave it out.")
    elif not isinstance(source, torch.nn.Module):
        kind = f"the class {source.__name__}" if isinstance(source, type) else type(source).__name__
        advice = " Pass its .model." if isinstance(getattr(source, "model", None), torch.nn.Module) else ""
        raise Error(f"Expected a hub id, a folder or a PyTorch model, but got {kind}.{advice}")
    elif options.revision:
        raise Error("revision= applies to a hub id, and this model is loaded already. Leave it out.")


def load(source: Any, options: Options, families: Collection[Family]) -> LoadedModel:
    """Load everything that an export needs: the model, its processor, the files to save, and notes for the record."""
    found = load_model(source, options, families, for_export=True)
    model, family = found.model, found.family
    users = set(source.parameters()) if isinstance(source, torch.nn.Module) else set()
    estimate = estimate_job(model, is_loaded=True, is_users=not users.isdisjoint(model.parameters()))
    estimate.check()
    estimate.warn_if_too_large_to_run()
    processor, processor_notes = _load_processor(source, found, options)
    origin = Origin(family.name, family.task_of(model), type(model).__name__, found.hub_id, found.revision)
    notes = (*found.notes, *processor_notes, *list_omissions(model, family, processor))
    assets = collect_assets(model, processor, family)
    shared = _list_shared_weights(model, users, estimate.shares_matrices)
    return LoadedModel(family.completed(model, options), family, origin, assets, processor, notes, estimate, shared)


def _list_shared_weights(
    model: torch.nn.Module, users: Collection[torch.Tensor], shares_matrices: bool
) -> frozenset[tuple[int, bool]]:
    """List the weights that are not the user's. A transposed one changes the order of PyTorch's sums, and its views."""
    linears = [each.weight for each in model.modules() if type(each) is torch.nn.Linear and shares_matrices]
    pairs = (*((each, False) for each in model.parameters()), *((each, True) for each in linears))
    return frozenset((id(weight), is_transposed) for weight, is_transposed in pairs if weight not in users)


def load_model(source: Any, options: Options, families: Collection[Family], for_export: bool = False) -> SourceModel:
    """Load the plain model in float32 on the CPU, with its adapters merged and no weight mapped from a checkpoint.

    A checkpoint is read only if there is room for its weights, and `for_export` for the whole job.
    """
    if isinstance(source, torch.nn.Module):
        return _prepare_live_model(source, options, families)
    with explain_load_errors(f"the model {os.fspath(source)!r}"):
        name, is_folder = resolve_checkpoint(source)
        adapter = find_saved_adapter(name, options)
        found = (
            _read_base(adapter, options, families, for_export)
            if adapter
            else _read_checkpoint(name, options, families, for_export)
        )
        marker = ADAPTER_CONFIG if adapter else found.family.marker
        hub_id, revision = (None, None) if is_folder else (name, _find_commit(name, marker, options))
        model = adapter.attach_to(found.model) if adapter else found.model
    detach_from_checkpoint(model)
    model, notes = merge_adapters(model, options.sample)
    checkpoints = ((name, options), *found.checkpoints) if adapter else found.checkpoints
    return SourceModel(model, found.family, (*found.notes, *notes), checkpoints, hub_id, revision)


def load_reference(
    source: Any, families: Collection[Family], task: str | None, revision: str | None = None
) -> torch.nn.Module:
    """Load a float32 PyTorch model to compare with, from a hub id, a folder or a live model."""
    options = Options(task=task, revision=revision)
    check_source(source, options)
    return load_model(source, options, families).model


def _prepare_live_model(source: torch.nn.Module, options: Options, families: Collection[Family]) -> SourceModel:
    """Unwrap the user's model, cast it and merge its adapters, on a copy wherever that changes it."""
    candidates = list_families(families, options.task)
    detach_from_checkpoint(source)
    plain = unwrap(source)
    in_float32 = _to_float32(plain)
    model, notes = merge_adapters(in_float32, options.sample)
    family = next((each for each in candidates if each.claims(model, options)), None) or find_family(
        families, get_config(model), _list_class_names(model), options.task
    )
    family.validate_options(options, families)
    return SourceModel(model, family, (*(() if in_float32 is plain else _note_copy(plain)), *notes))


def _read_checkpoint(
    name: str, options: Options, families: Collection[Family], for_export: bool, adapter: SavedAdapter | None = None
) -> SourceModel:
    """Read a checkpoint with whole weights. If it is the base model of `adapter`, give it the adapter's head."""
    candidates = list_families(families, options.task)
    claiming_family = None if adapter else next((each for each in candidates if each.claims(name, options)), None)
    config, notes = (None, []) if claiming_family else _read_config(name, options, adapter)
    # A named task overrules the head that the checkpoint says it has.
    classes = [] if options.task else getattr(config, "architectures", None) or []
    family = claiming_family or find_family(families, config, classes, options.task)
    family.validate_options(options, families)
    activity = "reading the weights"
    if config is not None:
        estimate = estimate_job(build_on_meta_device(lambda: family.from_config(config, options)), is_loaded=False)
        if for_export:
            estimate.check()
            activity += f"; it takes {estimate.summarize()}"
        check_room_for_weights(estimate.weights, f"Loading {estimate.model}")
    # The load report is checked below, where a wrong shape is accepted only in a weight that the adapter replaces.
    overrides = {"config": config, "ignore_mismatched_sizes": True} if adapter else {}
    with (
        check_loaded_weights(name, adapter.weight_names if adapter else ()) as weight_notes,
        reading_into_files(activity),
    ):
        model = family.read(name, config, options, **overrides)
    module_notes = [] if claiming_family else note_sentence_modules(name, options)
    return SourceModel(model, family, (*notes, *weight_notes, *module_notes), ((name, options),))


def _read_base(adapter: SavedAdapter, options: Options, families: Collection[Family], for_export: bool) -> SourceModel:
    """Read an adapter's base model, at the revision in the adapter's config. `revision=` is the adapter's own."""
    options = replace(options, revision=adapter.config.revision)
    try:
        with explain_load_errors(repr(adapter.base)):
            return _read_checkpoint(resolve_checkpoint(adapter.base)[0], options, families, for_export, adapter)
    except Error as error:
        raise Error(f"{adapter.name} holds only an adapter, and its base model is {adapter.base}. {error}") from error


def _read_config(name: str, options: Options, adapter: SavedAdapter | None) -> tuple[Any, list[str]]:
    """Read the config. If it names no architecture, infer one from the weights, and return a note that says so."""
    config = transformers.AutoConfig.from_pretrained(name, **options.hub)
    if adapter:
        adapter.fit_config(config)
    if config.architectures or options.task not in (None, ANY_HEAD) or not (head := infer_head(name, config, options)):
        return config, []
    config.architectures = [head]
    return config, [f"The config names no architecture. The checkpoint's weights are those of a {head}."]


def _load_processor(source: Any, found: SourceModel, options: Options) -> tuple[Any, list[str]]:
    """Return the processor that was given, or else the model's or its checkpoint's, with any notes on it."""
    model, family = found.model, found.family
    given = load_given_processor(model if isinstance(source, torch.nn.Module) else None, family, options)
    if given is not None or not getattr(model, "name_or_path", ""):
        return family.processor_of(model) if given is None else given, []
    if not found.checkpoints:
        return find_live_processor(model, family, options)
    processors = (load_saved_processor(name, family, where) for name, where in found.checkpoints)
    return next((each for each in processors if each is not None), None), []


def _list_class_names(model: torch.nn.Module) -> list[str]:
    """List the model's class and its bases, up to but without `PreTrainedModel`."""
    names = [kind.__name__ for kind in type(model).__mro__ if issubclass(kind, transformers.PreTrainedModel)]
    return names[:-1] or [type(model).__name__]


def _to_float32(model: torch.nn.Module) -> torch.nn.Module:
    """Return `model` itself if it is float32 on the CPU, and otherwise such a copy."""
    tensors = [*model.parameters(), *model.buffers()]
    if any(tensor.is_meta for tensor in tensors):
        raise Error("The model has weights on the meta device. Load it whole, without device_map or offloading.")
    if all(each.is_cpu and (each.dtype == torch.float32 or not each.is_floating_point()) for each in tensors):
        return model
    with explain_errors("The model cannot be copied to float32", "Load it unquantized, with dtype=torch.float32."):
        return copy_model(model, torch.float32)


def _note_copy(model: torch.nn.Module) -> tuple[str, ...]:
    first = next(model.parameters(), None)
    return () if first is None else (f"The model is {first.dtype} on {first.device}, so a float32 copy was exported.",)


def _find_commit(hub_id: str, marker: str, options: Options) -> str:
    """Find the commit that was downloaded. The hub's cache keeps each file in a folder named after it."""
    file = transformers.utils.cached_file(hub_id, marker, local_files_only=True, **options.hub)
    return Path(file).parent.name
