"""Load a model's processor, and serialize it with the configs into the files that are saved beside the graphs."""

from __future__ import annotations

import json
import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers

from nbtools.base.errors import Error, explain_errors
from nbtools.bundle.storage.assets import CUSTOM_PROCESSOR
from nbtools.compat.transformers_models import find_checkpoint_file
from nbtools.conversion.family import Family
from nbtools.conversion.loading.checkpoints import (
    explain_load_errors,
    find_source_folders,
    needs_remote_code,
    validate_hub_id,
)
from nbtools.conversion.options import Options
from nbtools.data.sentence_processor import SentenceProcessor
from nbtools.generation.configs import LiveAssets, write_generation_config

OWN_PROCESSOR = "nbtools_processor"
"""The attribute under which a tiny model carries its processor."""
_PROCESSOR_PARTS = ("tokenizer", "image_processor", "feature_extractor")


def get_config(model: torch.nn.Module) -> transformers.PreTrainedConfig:
    """Return the model's config. A plain `torch.nn.Module` gets an empty one, so that callers need no special case."""
    config = getattr(model, "config", None)
    return config if isinstance(config, transformers.PreTrainedConfig) else transformers.PreTrainedConfig()


def load_given_processor(source: Any, family: Family, options: Options) -> Any:
    """Load the processor that `processor=` holds or names, or else return the one that a tiny model carries."""
    given = getattr(source, OWN_PROCESSOR, None) if options.processor is None else options.processor
    if isinstance(given, str | os.PathLike):
        with explain_load_errors(f"the processor {os.fspath(given)!r}"):
            path = Path(given).expanduser()
            name = str(path) if path.exists() else validate_hub_id(given)
            found = family.load_processor(name, **{**options.hub, "revision": None})
        if is_placeholder_tokenizer(found):
            raise Error(f"processor={os.fspath(given)!r} holds no tokenizer or processor. Give one that was saved.")
        return found
    if given is not None and not (callable(given) and hasattr(given, "save_pretrained")):
        raise Error(f"processor= takes a tokenizer, a processor, or the name of one; not {type(given).__name__}.")
    return given.tokenizer if isinstance(given, SentenceProcessor) else given


def load_saved_processor(name: str, family: Family, options: Options) -> Any:
    """Load the checkpoint's own processor, or return `None` if it has none."""
    with explain_load_errors(f"the processor of {name!r}"):
        try:
            found = family.load_processor(name, **options.hub)
        except (OSError, ValueError) as error:
            if needs_remote_code(error) or find_checkpoint_file(
                name, "tokenizer_config.json", local_files_only=True, **options.hub
            ):
                raise
            return None
    return None if is_placeholder_tokenizer(found) else found


def find_live_processor(model: torch.nn.Module, family: Family, options: Options) -> tuple[Any, list[str]]:
    """Load the processor of the checkpoint that `model` came from, or return a note. This never downloads."""
    advice = "The export has none; pass yours as processor=."
    folders = find_source_folders(model, options.cache_dir)
    if len(folders) > 1:
        doubt = "The model does not say which revision or subfolder it came from, and their tokenizers differ."
        return None, [f"{doubt} {advice}"]
    try:
        found = load_saved_processor(str(folders[0]), family, options) if folders else None
    except Error as error:
        cause = "is custom code, which needs trust_remote_code=True" if needs_remote_code(error) else "cannot be loaded"
        return None, [f"The tokenizer or processor of the model's checkpoint {cause}. {advice}"]
    return found, [f"No tokenizer or processor was found with the model's checkpoint. {advice}"] * (found is None)


def is_placeholder_tokenizer(tokenizer: Any) -> bool:
    """Check for the tokenizer, with only special tokens, that transformers builds for a checkpoint that has none."""
    return hasattr(tokenizer, "get_vocab") and len(tokenizer) <= len(tokenizer.all_special_tokens) + 1


def find_processor_class(processor: Any) -> str | None:
    """Name the processor's nearest class that transformers exports, with which the saved processor is loaded."""
    return next((kind.__name__ for kind in type(processor).__mro__ if hasattr(transformers, kind.__name__)), None)


def find_custom_class(processor: Any) -> str | None:
    """Name the class of the processor, or of one of its components, that is not from transformers."""
    parts = [processor, *(getattr(processor, name, None) for name in _PROCESSOR_PARTS)]
    kinds = [type(each) for each in parts if hasattr(each, "save_pretrained")]
    return next((kind.__name__ for kind in kinds if not kind.__module__.startswith("transformers.")), None)


def collect_assets(model: torch.nn.Module, processor: Any, family: Family) -> dict[str, bytes]:
    """Serialize the configs, the processor and the family's own files. Return their contents by file name."""
    with TemporaryDirectory() as name, explain_errors("The model's configs cannot be saved", "Check their values."):
        folder = Path(name)
        if (config := get_config(model)).model_type:
            config.to_json_file(folder / "config.json")
        if settings := getattr(model, "generation_config", None):
            (folder / "generation_config.json").write_bytes(write_generation_config(settings))
        if processor is not None:
            processor.save_pretrained(folder)
        files = sorted(file for file in folder.rglob("*") if file.is_file())
        assets = {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}
    assets |= family.collect_assets(model, processor)
    if custom := find_custom_class(processor):
        return LiveAssets({**assets, CUSTOM_PROCESSOR: json.dumps({"class": custom}).encode()}, processor)
    return assets
