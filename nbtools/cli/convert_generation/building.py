"""From a checkpoint to the session that `generation_op` is applied to."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import transformers

from nbtools.base.errors import Error
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.storage.identity import describe_config
from nbtools.graph.digests import hash_array, hash_items
from nbtools.models.registry import create_task
from nbtools.session.exporting import Stepwise, stepwise
from nbtools.session.session import Session
from nbtools.surgery.in_graph import saved_settings
from nbtools.surgery.in_graph.search_op.settings import KEYWORDS, Variant

# What convert_generation leaves in float32 in GPT-2.
_GPT_BLOCK_LIST = ("Add", "LayerNormalization", "SkipLayerNormalization", "FastGelu")
_TOKEN_IDS = ("eos_token_id", "pad_token_id", "bos_token_id", "decoder_start_token_id")


def fingerprint_checkpoint(model: Any) -> str:
    """Of the PyTorch model, since the graphs may come ready-made, and a refusal should not wait for the trace."""
    weights = ((name, hash_array(tensor.float().numpy())) for name, tensor in sorted(model.state_dict().items()))
    return hash_items([describe_config(model.config.to_json_string().encode()), *weights])


def planned(model: str, model_type: str, cache_dir: str, is_default_cache: bool) -> Stepwise:
    """An export with its model loaded and nothing traced. `gpt2` stands for any decoder, and `t5` for its like."""
    is_at_hand = is_default_cache and not Path(cache_dir).exists() and _is_in_usual_cache(model)
    export = stepwise(model, cache_dir=None if is_at_hand else cache_dir or None)
    while export.next().name != "plan":
        pass
    task = create_task(Bundle({}, spec=export.plan.spec))
    if not task.generates_text or task.input_kind != "text":
        raise Error(f"{model} does not turn text into text. For Whisper, see S.generation_op in docs/single_file.md.")
    if task.has_encoder == (model_type == "gpt2"):
        kind, wanted = ("a decoder", "gpt2") if not task.has_encoder else ("an encoder-decoder", "t5")
        raise Error(f"--model_type is {model_type}, and {model} is {kind}. Pass --model_type {wanted}.")
    return export


def _is_in_usual_cache(model: str) -> bool:
    try:
        return transformers.utils.cached_file(model, "config.json", local_files_only=True) is not None
    except (OSError, ValueError):
        return False


def block_list(session: Session, asked: Sequence[str]) -> tuple[list[str], list[str]]:
    """The operators to leave in float32, and those asked for that these graphs do not have."""
    present = {node.op_type for model in session.bundle.values() for node in model.graph.all_nodes()}
    if list(asked) == ["auto"]:
        is_decoder = not session.task.has_encoder
        return [name for name in _GPT_BLOCK_LIST if is_decoder and name in present], []
    return [name for name in asked if name in present], [name for name in asked if name not in present]


def overruled(session: Session, settings: Mapping[str, Any]) -> dict[str, None]:
    """Keywords that switch off the rest of the model's `generation_config`, which convert_generation never read."""
    saved = saved_settings(session.bundle).keys() & KEYWORDS - {*Variant.model_fields, *_TOKEN_IDS, *settings}
    return dict.fromkeys(sorted(saved))
