"""Translate the flags of `convert-generation` into the keywords of `generation_op`."""

from __future__ import annotations

import math
from argparse import Namespace
from typing import Any

from nbtools.base.errors import Error
from nbtools.cli.convert_generation.flags import DEFAULTS
from nbtools.surgery.in_graph.search_op.settings import Variant, validate_settings

# Flags that have the name of their keyword, grouped by when they are passed on.
_ALWAYS = (
    *("max_length", "min_length", "num_beams", "num_return_sequences", "repetition_penalty", "no_repeat_ngram_size"),
    *("vocab_mask", "prefix_vocab_mask", "custom_attention_mask", "output_sequences_scores", "output_token_scores"),
)
_WITH_BEAMS = ("length_penalty", "early_stopping")
_WITH_SAMPLING = ("temperature", "top_p", "min_tokens_to_keep", "custom", "seed")
_WITH_PRESENCE = ("presence_mask", "presence_penalty")
_UNLESS_DEFAULT = ("vocab_size", "eos_token_id", "pad_token_id")


def build_surgery_settings(flags: Namespace) -> dict[str, Any]:
    """Build the keywords of `generation_op`, refusing what can be refused without the model before a long export."""
    _validate_flags(flags)
    is_decoder = flags.model_type == "gpt2"
    do_sample = _uses_sampling(flags)
    has_two_subgraphs = not (is_decoder and flags.disable_separate_gpt2_decoder_for_init_run)
    names = [*_ALWAYS, *(name for name in _UNLESS_DEFAULT if getattr(flags, name) != DEFAULTS[name])]
    if flags.num_beams > 1:
        names += _WITH_BEAMS
    if do_sample:
        names += _WITH_SAMPLING
    if _uses_presence_mask(flags):
        names += _WITH_PRESENCE
    settings = {name: getattr(flags, name) for name in names} | {
        "do_sample": do_sample,
        "init_decoder": is_decoder and has_two_subgraphs,
        "encoder_decoder_init": flags.encoder_decoder_init and not is_decoder,
        "weights": "separate" if has_two_subgraphs and flags.disable_shared_initializers else "hoisted",
        "pad_vocab": is_decoder and flags.precision == "fp16" and not flags.disable_pad_vocab_size,
        "shared_buffer": flags.past_present_share_buffer,
        "masked_attention": flags.use_decoder_masked_attention,
        "device": "cuda" if flags.use_gpu else "cpu",
        "external_data": flags.use_external_data_format,
    }
    if is_cpu_buffer(flags):
        settings |= {"weights": "separate", "init_decoder": False}
    if flags.num_beams == 1 and not is_decoder:
        settings["early_stopping"] = flags.early_stopping
    if do_sample:
        settings |= {
            "top_k": 0,
            "custom": flags.custom == 1,
            "filter_value": None if flags.filter_value == -math.inf else flags.filter_value,
        }
    validate_settings(settings, {})
    Variant.of(settings)
    return settings


def list_unused_flags(flags: Namespace) -> list[str]:
    """List the given flags that have no effect in this combination, as in ONNX Runtime's convert_generation."""
    is_decoder = flags.model_type == "gpt2"
    is_fp16 = flags.precision == "fp16"
    applies = {
        **dict.fromkeys((*_WITH_SAMPLING, "filter_value"), _uses_sampling(flags)),
        **dict.fromkeys(_WITH_PRESENCE, _uses_presence_mask(flags)),
        "length_penalty": flags.num_beams > 1,
        "early_stopping": flags.num_beams > 1 or not is_decoder,
        "op_block_list": is_fp16,
        "disable_pad_vocab_size": is_fp16 and is_decoder,
        "disable_separate_gpt2_decoder_for_init_run": is_decoder and not flags.use_decoder_masked_attention,
        **dict.fromkeys(("encoder_decoder_init", "encoder_decoder_init_onnx"), not is_decoder),
    }
    return [f"--{name}" for name in applies if not applies[name] and getattr(flags, name) != DEFAULTS[name]]


def is_cpu_buffer(flags: Namespace) -> bool:
    """Tell whether the flags ask for a shared KV buffer on a CPU.

    The operators then take no weights from the main graph, so a second subgraph would double the file.
    """
    return bool(flags.past_present_share_buffer and not flags.use_gpu)


def _uses_sampling(flags: Namespace) -> bool:
    return bool(flags.model_type == "gpt2" and flags.num_beams == 1 and 0 < flags.top_p < 1)


def _uses_presence_mask(flags: Namespace) -> bool:
    return bool(_uses_sampling(flags) and flags.custom and flags.presence_mask)


def _validate_flags(flags: Namespace) -> None:
    """Refuse flags that do not go together, in the command's own words. `validate_settings` checks the ranges."""
    has_beams = flags.model_type != "gpt2" or flags.num_beams > 1
    is_masked = flags.use_decoder_masked_attention
    is_shared = flags.past_present_share_buffer
    faults = {
        "--output_token_scores needs --output_sequences_scores too.": (
            flags.output_token_scores and not flags.output_sequences_scores
        ),
        "Only BeamSearch gives scores. Leave --output_sequences_scores out, or raise --num_beams.": (
            flags.output_sequences_scores and not has_beams
        ),
        "--use_decoder_masked_attention needs --past_present_share_buffer too.": is_masked and not is_shared,
        "With beams, --past_present_share_buffer needs a GPU, so pass --use_gpu and --use_decoder_masked_attention "
        "with it, or leave it out. On a CPU, BeamSearch would silently return wrong tokens.": (
            is_shared and has_beams and not (is_masked and flags.use_gpu)
        ),
        "--decoder_onnx and --encoder_decoder_init_onnx go together for T5. Pass both, or neither.": (
            flags.model_type != "gpt2" and bool(flags.decoder_onnx) != bool(flags.encoder_decoder_init_onnx)
        ),
        "--top_p must be from 0 to 1.": not 0 <= flags.top_p <= 1,
        "--max_length must be 2 or more, and not below --min_length.": flags.max_length < max(2, flags.min_length),
        "--total_runs must be 1 or more.": flags.total_runs < 1,
    }
    for message, applies in faults.items():
        if applies:
            raise Error(message)
