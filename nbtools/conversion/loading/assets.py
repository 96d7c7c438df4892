"""What travels with the graphs: the model's processor and its configs."""

from __future__ import annotations

import json
import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import transformers

from nbtools.base.errors import Error, explain_errors
from nbtools.conversion.family import Family
from nbtools.conversion.loading.checkpoints import find_source_folders, reading, wants_trust
from nbtools.conversion.options import Options
from nbtools.data.sentence_processor import SentenceProcessor
from nbtools.generation.configs import CUSTOM_PROCESSOR, LiveAssets, write_generation_config

OWN_PROCESSOR = "nbtools_processor"
"""The attribute under which a tiny model carries its processor."""
_PROCESSOR_PARTS = ("tokenizer", "image_processor", "feature_extractor")


def config_of(model: Any) -> Any:
    """An empty config stands in for a plain module's, so that it reads like any other."""
    config = getattr(model, "config", None)
    return config if isinstance(config, transformers.PreTrainedConfig) else transformers.PreTrainedConfig()


def load_given_processor(source: Any, family: Family, options: Options) -> Any:
    """What `processor=` holds or names, or else what a tiny model carries."""
    given = getattr(source, OWN_PROCESSOR, None) if options.processor is None else options.processor
    if isinstance(given, str | os.PathLike):
        with reading(f"the processor {os.fspath(given)!r}"):
            found = family.load_processor(str(Path(given).expanduser()), **{**options.hub, "revision": None})
        if is_made_up(found):
            raise Error(f"processor={os.fspath(given)!r} holds no tokenizer or processor. Give one that was saved.")
        return found
    if given is not None and not (callable(given) and hasattr(given, "save_pretrained")):
        raise Error(f"processor= takes a tokenizer, a processor, or the name of one; not {type(given).__name__}.")
    return given.tokenizer if isinstance(given, SentenceProcessor) else given


def load_saved_processor(name: str, family: Family, options: Options) -> Any:
    """The checkpoint's own processor, or `None` if it has none."""
    with reading(f"the processor of {name!r}"):
        try:
            found = family.load_processor(name, **options.hub)
        except (OSError, ValueError) as error:
            if wants_trust(error) or _has_tokenizer(name, options.hub):
                raise
            return None
    return None if is_made_up(found) else found


def find_live_processor(model: Any, family: Family, options: Options) -> tuple[Any, list[str]]:
    """The processor of the checkpoint that `model` came from, or a note. A live model never causes a download."""
    advice = "The export has none; pass yours as processor=."
    folders = find_source_folders(model, options.cache_dir)
    if len(folders) > 1:
        doubt = "The model does not say which revision or subfolder it came from, and their tokenizers differ."
        return None, [f"{doubt} {advice}"]
    try:
        found = load_saved_processor(str(folders[0]), family, options) if folders else None
    except Error as error:
        cause = "is custom code, which needs trust_remote_code=True" if wants_trust(error) else "cannot be loaded"
        return None, [f"The tokenizer or processor of the model's checkpoint {cause}. {advice}"]
    return found, [f"No tokenizer or processor was found with the model's checkpoint. {advice}"] * (found is None)


def _has_tokenizer(name: str, where: dict[str, Any]) -> bool:
    quietly = {**where, "local_files_only": True, "_raise_exceptions_for_missing_entries": False}
    return transformers.utils.cached_file(name, "tokenizer_config.json", **quietly) is not None


def is_made_up(tokenizer: Any) -> bool:
    """Where a checkpoint has no tokenizer, transformers makes one up that knows only the special tokens."""
    return hasattr(tokenizer, "get_vocab") and len(tokenizer) <= len(tokenizer.all_special_tokens) + 1


def class_name_of(processor: Any) -> str | None:
    """The nearest class that transformers itself has, under which the saved processor is opened again."""
    return next((kind.__name__ for kind in type(processor).__mro__ if hasattr(transformers, kind.__name__)), None)


def find_custom_class(processor: Any) -> str | None:
    """The name of its class, or of that of one of its parts, if transformers does not have that class."""
    parts = [processor, *(getattr(processor, name, None) for name in _PROCESSOR_PARTS)]
    kinds = [type(each) for each in parts if hasattr(each, "save_pretrained")]
    return next((kind.__name__ for kind in kinds if not kind.__module__.startswith("transformers.")), None)


def assets_of(model: Any, processor: Any, family: Family) -> dict[str, bytes]:
    with TemporaryDirectory() as name, explain_errors("The model's configs cannot be saved", "Check their values."):
        folder = Path(name)
        if (config := config_of(model)).model_type:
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
