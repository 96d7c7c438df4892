"""The model and its processor, from a hub id, a folder or the user's own objects."""

from __future__ import annotations

import copy
import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers

from nbtools.base.display import Displayable
from nbtools.base.errors import Error, explained
from nbtools.bundle.bundle import Origin
from nbtools.bundle.manifest import MANIFEST
from nbtools.conversion.family import Family, family_for
from nbtools.conversion.options import Options

OWN_PROCESSOR = "nbtools_processor"
"""The attribute under which a tiny model carries its tokenizer."""


@dataclass(frozen=True, repr=False)
class Loaded(Displayable):
    model: Any
    """In float32 on the CPU: the user's own object if it was that already, and otherwise a copy."""
    family: Family
    origin: Origin
    assets: dict[str, bytes]
    has_processor: bool
    notes: tuple[str, ...]


def check_source(source: object, options: Options) -> None:
    if isinstance(source, str | os.PathLike):
        if options.revision and Path(source).expanduser().is_dir():
            raise Error(f"revision= applies to a hub id, and {source} is a folder. Leave it out.")
    elif not isinstance(source, transformers.PreTrainedModel):
        raise Error(f"Expected a hub id, a folder or a transformers model, but got {type(source).__name__}.")
    elif options.revision:
        raise Error("revision= applies to a hub id, and this model is loaded already. Leave it out.")


def load(source: Any, options: Options, families: Collection[Family]) -> Loaded:
    model, family, hub_id = load_model(source, options, families)
    processor = _processor(source, model, family, options)
    revision = _commit(hub_id, options) if hub_id else None
    origin = Origin(family.name, family.tasks[0], type(model).__name__, hub_id, revision)
    copied = isinstance(source, transformers.PreTrainedModel) and model is not source
    notes = (f"The model is {source.dtype} on {source.device}, so a float32 copy was exported.",) if copied else ()
    return Loaded(model, family, origin, _assets(model, processor), processor is not None, notes)


def load_model(source: Any, options: Options, families: Collection[Family]) -> tuple[Any, Family, str | None]:
    """The model in float32 on the CPU, its family, and its hub id if it came from there."""
    if isinstance(source, transformers.PreTrainedModel):
        classes = [kind.__name__ for kind in type(source).__mro__ if issubclass(kind, transformers.PreTrainedModel)]
        family = family_for(families, source.config, classes[:-1], options.task)
        return in_float32(source), family, None
    name, is_folder = _location(source)
    where = {"revision": options.revision, "trust_remote_code": options.trust_remote_code}
    advice = "Check the name or path. A gated or private model needs `hf auth login`, and a download a network."
    with explained(f"Cannot load the model {name!r}", advice):
        config = transformers.AutoConfig.from_pretrained(name, **where)
        # A named task overrules the head that the checkpoint says it has.
        classes = [] if options.task else config.architectures or []
        family = family_for(families, config, classes, options.task)
        model, report = family.auto_class.from_pretrained(name, dtype=torch.float32, output_loading_info=True, **where)
    # Many encoders are built with a pooler that neither their checkpoint nor generation has a use for.
    if missing := sorted(key for key in report["missing_keys"] if ".pooler." not in key):
        raise Error(
            f"{name} has no weights for {missing[0]} ({len(missing)} in all), so {type(model).__name__} would run on "
            "random ones. Choose a checkpoint that was trained for this task."
        )
    return model, family, None if is_folder else name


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


def _commit(hub_id: str, options: Options) -> str:
    """The hub's cache keeps each file in a folder named after its commit."""
    config = transformers.utils.cached_file(hub_id, "config.json", revision=options.revision, local_files_only=True)
    return Path(config).parent.name


def _processor(source: Any, model: Any, family: Family, options: Options) -> Any:
    given = getattr(source, OWN_PROCESSOR, None) if options.processor is None else options.processor
    trust = {"trust_remote_code": options.trust_remote_code}
    if isinstance(given, str | os.PathLike):
        with explained(f"Cannot load the processor {os.fspath(given)!r}", "Check its name or path."):
            return family.load_processor(given, **trust)
    if given is not None:
        if not (callable(given) and hasattr(given, "save_pretrained")):
            raise Error(f"processor= takes a tokenizer, a processor, or the name of one; not {type(given).__name__}.")
        return given
    is_live = isinstance(source, transformers.PreTrainedModel)
    try:
        # A live model is never the cause of a download.
        found = family.load_processor(model.name_or_path, revision=options.revision, local_files_only=is_live, **trust)
    except (OSError, ValueError):
        return None
    # Where a checkpoint has no tokenizer, transformers makes one up that knows only the special tokens.
    is_made_up = hasattr(found, "get_vocab") and len(found) <= len(found.all_special_tokens) + 1
    return None if is_made_up else found


def _assets(model: Any, processor: Any) -> dict[str, bytes]:
    with TemporaryDirectory() as name, explained("The model's configs cannot be saved", "Check their values."):
        folder = Path(name)
        model.config.to_json_file(folder / "config.json")
        # Not `save_pretrained`, which refuses settings that `generate` only warns about.
        model.generation_config.to_json_file(folder / "generation_config.json")
        if processor is not None:
            processor.save_pretrained(folder)
        files = sorted(file for file in folder.rglob("*") if file.is_file())
        return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}
