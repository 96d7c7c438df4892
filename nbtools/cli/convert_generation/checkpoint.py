"""Loads the checkpoint for `convert-generation`, and turns it into the session that `generation_op` is applied to."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import transformers

from nbtools.base.errors import Error
from nbtools.base.paths import as_path
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.storage.identity import describe_config
from nbtools.bundle.storage.standalone import StandaloneFile
from nbtools.cli.convert_generation.flags import DEFAULT_CACHE
from nbtools.cli.convert_generation.subgraph_files import open_subgraph_files, write_decoder_file
from nbtools.graph.digests import hash_array, hash_items
from nbtools.models.registry import create_task
from nbtools.session.exporting import Stepwise, stepwise
from nbtools.session.session import Session
from nbtools.surgery import fuse_activations, fuse_norms, infer_shapes, to_float16

# What convert_generation leaves in float32 in GPT-2.
_GPT_BLOCK_LIST = ("Add", "LayerNormalization", "SkipLayerNormalization", "FastGelu")


def plan_export(model: str, model_type: str, cache_dir: str) -> Stepwise:
    """Load the model and plan its export, without tracing it, and check it against `--model_type`."""
    reuses_hub_cache = cache_dir == DEFAULT_CACHE and not Path(cache_dir).exists() and _is_in_hub_cache(model)
    export = stepwise(model, cache_dir=None if reuses_hub_cache else cache_dir or None)
    while export.next().name != "plan":
        pass
    task = create_task(Bundle({}, spec=export.plan.spec))
    if not task.generates_text or task.input_kind != "text":
        raise Error(
            f"{model} does not turn text into text. For speech recognition, see S.generation_op in docs/single_file.md."
        )
    # gpt2 stands for any decoder-only model, and the other types for any encoder-decoder.
    if task.has_encoder == (model_type == "gpt2"):
        kind, wanted = ("an encoder-decoder", "t5") if task.has_encoder else ("a decoder", "gpt2")
        raise Error(f"--model_type is {model_type}, and {model} is {kind}. Pass --model_type {wanted}.")
    return export


def _is_in_hub_cache(model: str) -> bool:
    try:
        return transformers.utils.cached_file(model, "config.json", local_files_only=True) is not None
    except (OSError, ValueError):
        return False


def fingerprint_checkpoint(model: transformers.PreTrainedModel) -> str:
    """Hash the PyTorch model's config and weights, to recognise an earlier output for the same model.

    The graphs would not do: they may come from files, and a refusal to overwrite should not wait for the trace.
    """
    weights = ((name, hash_array(tensor.float().numpy())) for name, tensor in sorted(model.state_dict().items()))
    return hash_items([describe_config(model.config.to_json_string().encode()), *weights])


def open_session(flags: Namespace, export: Stepwise, output: StandaloneFile) -> tuple[Session, bool]:
    """Trace the model in the requested precision, or read its graphs from the files that the flags name.

    Returns:
        The session, and whether a given encoder file also runs the decoder's prefill.
    """
    is_decoder_only = flags.model_type == "gpt2"
    is_fp16 = flags.precision == "fp16"
    decoder = as_path(flags.decoder_onnx, "file") if flags.decoder_onnx else None
    if decoder and (decoder.exists() or not is_decoder_only):
        if flags.use_decoder_masked_attention:
            raise Error(
                f"--use_decoder_masked_attention cannot rewrite {decoder}. Leave out --decoder_onnx, or that flag."
            )
        encoder = None if is_decoder_only else as_path(flags.encoder_decoder_init_onnx, "file")
        session, encoder_runs_prefill = open_subgraph_files(export, decoder, encoder, is_fp16)
    else:
        session, encoder_runs_prefill = export.finish(), False
        session.apply(fuse_activations())
        session.apply(fuse_norms())
        if is_fp16:
            block_list = _resolve_block_list(session, flags.op_block_list)
            session.apply(to_float16(op_block_list=block_list, caches=flags.use_gpu))
        if decoder:
            write_decoder_file(session, replace(output, path=decoder), flags.use_external_data_format, is_fp16)
            print(f"Wrote {decoder}")
    if flags.run_shape_inference:
        session.apply(infer_shapes())
    return session, encoder_runs_prefill


def _resolve_block_list(session: Session, requested: Sequence[str]) -> list[str]:
    """List the operators to leave in float32, and print the requested ones that these graphs do not have."""
    present = {node.op_type for model in session.bundle.values() for node in model.graph.all_nodes()}
    if list(requested) == ["auto"]:
        return [] if session.task.has_encoder else [name for name in _GPT_BLOCK_LIST if name in present]
    if absent := [name for name in requested if name not in present]:
        print(f"--op_block_list names {', '.join(absent)}, which these graphs do not have.")
    return [name for name in requested if name in present]
