"""What travels with the graphs: the model's processor and its configs."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers

from nbtools.base.errors import Error, explained
from nbtools.conversion.checkpoints import reading, wants_trust
from nbtools.conversion.family import Family
from nbtools.conversion.options import Options

OWN_PROCESSOR = "nbtools_processor"
"""The attribute under which a tiny model carries its processor."""


def config_of(model: Any) -> Any:
    """An empty config stands in for a plain module's, so that it reads like any other."""
    config = getattr(model, "config", None)
    return config if isinstance(config, transformers.PreTrainedConfig) else transformers.PreTrainedConfig()


def processor_for(source: Any, model: Any, family: Family, options: Options) -> Any:
    given = getattr(source, OWN_PROCESSOR, None) if options.processor is None else options.processor
    if isinstance(given, str | os.PathLike):
        with reading(f"the processor {os.fspath(given)!r}"):
            found = family.load_processor(str(Path(given).expanduser()), **{**options.hub, "revision": None})
        if is_made_up(found):
            raise Error(f"processor={os.fspath(given)!r} holds no tokenizer or processor. Give one that was saved.")
        return found
    if given is not None:
        if not (callable(given) and hasattr(given, "save_pretrained")):
            raise Error(f"processor= takes a tokenizer, a processor, or the name of one; not {type(given).__name__}.")
        return given
    if not getattr(model, "name_or_path", ""):
        return family.processor_of(model)
    if isinstance(source, torch.nn.Module):
        # A live model needs no processor, and is never the cause of a download.
        with suppress(Exception):
            return _saved_with(model, family, local_files_only=True, **options.hub)
        return None
    with reading(f"the processor of {model.name_or_path!r}"):
        return _saved_with(model, family, **options.hub)


def _saved_with(model: Any, family: Family, **where: Any) -> Any:
    """The checkpoint's own processor, or `None` if it has none."""
    try:
        found = family.load_processor(model.name_or_path, **where)
    except (OSError, ValueError) as error:
        if wants_trust(error) or _has_tokenizer(model.name_or_path, where):
            raise
        return None
    return None if is_made_up(found) else found


def _has_tokenizer(name: str, where: dict[str, Any]) -> bool:
    quietly = {**where, "local_files_only": True, "_raise_exceptions_for_missing_entries": False}
    return transformers.utils.cached_file(name, "tokenizer_config.json", **quietly) is not None


def is_made_up(tokenizer: Any) -> bool:
    """Where a checkpoint has no tokenizer, transformers makes one up that knows only the special tokens."""
    return hasattr(tokenizer, "get_vocab") and len(tokenizer) <= len(tokenizer.all_special_tokens) + 1


def class_name_of(processor: Any) -> str | None:
    """The nearest class that transformers itself has, under which the saved processor is opened again."""
    return next((kind.__name__ for kind in type(processor).__mro__ if hasattr(transformers, kind.__name__)), None)


def assets_of(model: Any, processor: Any) -> dict[str, bytes]:
    with TemporaryDirectory() as name, explained("The model's configs cannot be saved", "Check their values."):
        folder = Path(name)
        if (config := config_of(model)).model_type:
            config.to_json_file(folder / "config.json")
        if settings := getattr(model, "generation_config", None):
            # Not `save_pretrained`, which refuses settings that `generate` only warns about.
            settings.to_json_file(folder / "generation_config.json")
        if processor is not None:
            processor.save_pretrained(folder)
        files = sorted(file for file in folder.rglob("*") if file.is_file())
        return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}
