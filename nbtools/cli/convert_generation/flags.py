"""The flags of ONNX Runtime's `convert_generation`, with its names and defaults."""

from __future__ import annotations

import argparse
import math
from typing import Any

DEFAULT_CACHE = "./cache_models"

# Each flag's spellings, default and help. The default gives the type: False makes a switch, and None a required flag.
_GROUPS: dict[str, list[tuple[str, Any, str]]] = {
    "input": [
        ("-m --model_name_or_path", None, "a hub id, or a checkpoint's folder"),
        ("--model_type", "gpt2", "gpt2 stands for any decoder-only model"),
        ("--cache_dir", DEFAULT_CACHE, "where a download goes"),
        ("--decoder_onnx", "", "an existing decoder subgraph; for gpt2, where to write it if it does not exist"),
        ("--encoder_decoder_init_onnx", "", "the existing T5 encoder subgraph that goes with it"),
        ("--verbose", False, "also print the model's config and each step's diff"),
    ],
    "output": [
        ("--output", None, "the .onnx file to write"),
        ("-p --precision", "fp32", "fp16 is meant for a GPU"),
        ("-b --op_block_list", ["auto"], "operators to keep in fp32; auto is GPT-2's adds, norms and FastGelu"),
        ("-e --use_external_data_format", False, "write the weights to OUTPUT.data, as is done anyway past 2 GB"),
        ("-s --run_shape_inference", False, "fill in the shapes that the graphs lack"),
        ("-dpvs --disable_pad_vocab_size", False, "do not pad an fp16 decoder's vocabulary to a multiple of 8"),
        ("-dsgd --disable_separate_gpt2_decoder_for_init_run", False, "use one subgraph for the prompt and the rest"),
        ("-i --disable_shared_initializers", False, "give each subgraph its own copy of the weights"),
        ("--encoder_decoder_init", False, "T5's older form, whose encoder also runs the decoder's prefill"),
    ],
    "fixed in the file": [
        ("--output_sequences_scores", False, "add the output sequences_scores (beams only)"),
        ("--output_token_scores", False, "add the output scores too"),
        ("--early_stopping", False, "stop as soon as num_beams sequences have ended"),
        ("--no_repeat_ngram_size", 0, "never repeat an n-gram of this size"),
        ("--vocab_mask", False, "add the input vocab_mask, whose zeros ban tokens"),
        ("--prefix_vocab_mask", False, "add the input prefix_vocab_mask, which does that for the first new token"),
        ("--custom_attention_mask", False, "add the input attention_mask; without it, pad tokens are masked"),
        ("--presence_mask", False, "with --custom, add the input presence_mask (sampling only)"),
        ("--seed", False, "add the input seed (sampling only)"),
        ("--past_present_share_buffer", False, "keep the KV cache in one buffer; with beams, this needs a GPU"),
        ("--use_decoder_masked_attention", False, "use DecoderMaskedMultiHeadAttention on that buffer"),
        ("--vocab_size", -1, "the size of the vocabulary, if it is not the model's"),
        ("--eos_token_id", -1, "the end token, if it is not the model's"),
        ("--pad_token_id", -1, "the pad token, if it is not the model's (for gpt2, its end token)"),
    ],
    "sampling, fixed in the file": [
        ("--top_p", 1.0, "between 0 and 1, and with --num_beams 1, this makes a Sampling file"),
        ("--temperature", 1.0, "divides the logits"),
        ("--filter_value", -math.inf, "the score of a token outside top_p"),
        ("--min_tokens_to_keep", 1, "how many tokens top_p always leaves"),
        ("--presence_penalty", 0.0, "taken off the score of each token that presence_mask marks"),
        ("--custom", 0, "1 has top_p count from the most likely token, and allows --presence_mask"),
    ],
    "inputs of the file, as the tests feed them": [
        ("--min_length", 1, "the fewest tokens of a sequence, prompt included"),
        ("--max_length", 50, "the most tokens of a sequence, prompt included"),
        ("--num_beams", 4, "for gpt2, 1 makes a GreedySearch or Sampling file"),
        ("--num_return_sequences", 1, "at most num_beams"),
        ("--length_penalty", 1.0, "a beam's score is divided by its length to this power"),
        ("--repetition_penalty", 1.0, "above 1, tokens that have occurred become less likely"),
    ],
    "tests": [
        ("--use_gpu", False, "build the file for CUDA, and test it there"),
        ("--use_sln_strict_mode", False, "time it with CUDA's strict SkipLayerNormalization"),
        ("--disable_parity", False, "do not compare with PyTorch"),
        ("--disable_perf_test", False, "do not measure the latency"),
        ("--torch_performance", False, "measure PyTorch's latency too"),
        ("--total_runs", 1, "how many runs are timed"),
        ("--save_test_data", False, "write the test's inputs to test_data_set_0, for onnxruntime_perf_test"),
    ],
}
_CHOICES = {"--model_type": ["gpt2", "t5", "mt5"], "--precision": ["fp32", "fp16"]}

DEFAULTS = {names.split()[-1][2:]: default for flags in _GROUPS.values() for names, default, _ in flags}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for title, flags in _GROUPS.items():
        group = parser.add_argument_group(title)
        for names, default, help_text in flags:
            shown = f"{help_text} (default: {default})" if default and not isinstance(default, list) else help_text
            group.add_argument(*names.split(), help=shown, **_derive_argument_options(names.split()[-1], default))


def _derive_argument_options(flag: str, default: Any) -> dict[str, Any]:
    """Derive the keywords of `add_argument` from a flag's default."""
    if default is None:
        return {"required": True}
    if default is False:
        return {"action": "store_true"}
    if isinstance(default, list):
        return {"nargs": "*", "default": default}
    return {"type": type(default), "default": default, "choices": _CHOICES.get(flag)}
