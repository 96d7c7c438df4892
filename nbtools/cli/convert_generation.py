"""`nbtools convert-generation`: one file that generates, and its tests."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnxruntime as ort

from nbtools.base.errors import Error
from nbtools.base.paths import as_path
from nbtools.bundle.storage import write_single_file
from nbtools.cli import check, generation_flags
from nbtools.cli.generation_settings import idle, is_cpu_buffer, settings_for
from nbtools.cli.outputs import output_file
from nbtools.session.session import Session
from nbtools.surgery import fuse_activations, fuse_norms, generation_op, infer_shapes, to_float16
from nbtools.surgery.search_op.running import plan_of
from nbtools.surgery.search_op.statement import needs_gpu

if TYPE_CHECKING:
    from nbtools.session.exporting import Stepwise

_CUDA = "CUDAExecutionProvider"


def run(**options: Any) -> bool:
    flags = Namespace(**options)
    settings, file = settings_for(flags), _output(flags)
    for flag in idle(flags):
        print(f"{flag} does nothing with these flags.")
    if is_cpu_buffer(flags) and not flags.use_decoder_masked_attention:
        print("On a CPU a shared buffer needs the weights inside the subgraph, so one decoder serves every step.")
    # These import torch, which the other commands do without.
    from nbtools.session.converting import building

    is_default_cache = flags.cache_dir == generation_flags.DEFAULT_CACHE
    export = building.planned(flags.model_name_or_path, flags.model_type, flags.cache_dir, is_default_cache)
    if flags.verbose:
        print(export.model.config)
    session, is_older = _graphs(flags, export)
    settings["encoder_decoder_init"] |= is_older
    if flags.model_type == "gpt2":
        settings = _with_gpt_tokens(settings, export.model.generation_config.eos_token_id)
    if ignored := building.overruled(session, settings):
        print(f"The flags alone set the search, so the model's own {', '.join(ignored)} is left out.")
    session.apply(generation_op(**settings, **ignored))
    write_single_file(session.bundle, file)
    _describe(flags, session, file)
    return _test(flags, session, export.model, file)


def _describe(flags: Namespace, session: Session, file: Path) -> None:
    search = session.bundle.search
    assert search is not None
    print(*(session.history if flags.verbose else search.notes), sep="\n")
    beside = f", and its weights to {file}.data" if flags.use_external_data_format else ""
    print(f"Wrote {plan_of(session.bundle).operator} to {file}{beside}. This runs it:\n")
    print(search.snippet.replace('"model.onnx"', repr(str(file))), end="\n\n")


def _output(flags: Namespace) -> Path:
    file = output_file(flags.output, "model.onnx")
    if file.resolve() in (Path(each).resolve() for each in (flags.decoder_onnx, flags.encoder_decoder_init_onnx)):
        raise Error(f"--output would overwrite the subgraph's file {file}. Choose another name.")
    return file


def _graphs(flags: Namespace, export: Stepwise) -> tuple[Session, bool]:
    """The model's graphs in the precision asked for, and whether they came with T5's older encoder."""
    from nbtools.session.converting import building, ready_made

    is_decoder, is_half = flags.model_type == "gpt2", flags.precision == "fp16"
    decoder = as_path(flags.decoder_onnx, "file") if flags.decoder_onnx else None
    if decoder and (decoder.exists() or not is_decoder):
        if flags.use_decoder_masked_attention:
            raise Error(
                f"--use_decoder_masked_attention cannot rewrite {decoder}. Leave out --decoder_onnx, or that flag."
            )
        encoder = None if is_decoder else as_path(flags.encoder_decoder_init_onnx, "file")
        session, is_older = ready_made.open_ready_made(export, decoder, encoder, is_half)
    else:
        session, is_older = export.finish(), False
        session.apply(fuse_activations())
        session.apply(fuse_norms())
        if is_half:
            blocked, absent = building.block_list(session, flags.op_block_list)
            if absent:
                print(f"--op_block_list names {', '.join(absent)}, which these graphs do not have.")
            session.apply(to_float16(op_block_list=blocked, caches=flags.use_gpu))
        if decoder:
            ready_made.write_decoder(session, decoder, flags.use_external_data_format, is_half)
            print(f"Wrote {decoder}")
    if flags.run_shape_inference:
        session.apply(infer_shapes())
    return session, is_older


def _with_gpt_tokens(settings: dict[str, Any], ends: int | list[int] | None) -> dict[str, Any]:
    """Callers of such files pad with the model's end token, whatever its own pad token is."""
    first = ends[0] if isinstance(ends, list) else ends
    return settings if first is None else {"pad_token_id": first, **settings}


def _test(flags: Namespace, session: Session, model: Any, file: Path) -> bool:
    from nbtools.session.converting.rehearsal import Rehearsal

    is_on_gpu, reason = flags.use_gpu and _CUDA in ort.get_available_providers(), needs_gpu(plan_of(session.bundle))
    _say_where(flags, is_on_gpu, reason)
    device, strict = "cuda" if is_on_gpu else "cpu", {"enable_skip_layer_norm_strict_mode": flags.use_sln_strict_mode}
    session.configure(device=device)
    rehearsal = Rehearsal(session, model, file, (_CUDA, strict) if is_on_gpu else "CPUExecutionProvider")
    if (longest := rehearsal.settings["max_length"]) < flags.max_length:
        print(f"The model has {longest} positions, so the tests take that for --max_length.")
    if flags.save_test_data:
        rehearsal.save_feeds(file.parent / "test_data_set_0")
        print(f"Wrote {file.parent / 'test_data_set_0'}")
    if reason and not is_on_gpu:
        session.undo()
        return flags.disable_parity or check.passes(session, None, None)
    if not (flags.disable_parity and flags.disable_perf_test):
        print("The file generates:", *(f"  {text!r}" for text in rehearsal.texts()), sep="\n")
    is_right = True
    if not flags.disable_parity:
        parity = session.parity(rehearsal.prompts, **rehearsal.settings)
        print(parity.verdict)
        is_right = check.is_right(session, parity, rehearsal.prompts, **rehearsal.settings)
    if not flags.disable_perf_test:
        print(f"ONNX Runtime latency on the {device}: {rehearsal.latency(flags.total_runs)}")
    if flags.torch_performance:
        print(f"PyTorch latency on the {device}:", rehearsal.pytorch_latency(flags.total_runs, device))
    return is_right


def _say_where(flags: Namespace, is_on_gpu: bool, reason: str | None) -> None:
    if flags.use_gpu and not is_on_gpu:
        print(f"--use_gpu needs a GPU, and this ONNX Runtime has no {_CUDA}.", end=" ")
        untested = f"The file cannot run on a CPU: {reason}. So only the graphs inside it are checked."
        print(untested if reason else "The tests run on the CPU.")
    if flags.precision == "fp16" and not flags.use_gpu:
        print("fp16 is meant for a GPU. Without --use_gpu the caches and logits stay fp32, for a CPU to run it.")
    if flags.use_sln_strict_mode and not is_on_gpu:
        print("--use_sln_strict_mode is a setting for a GPU, and no test runs on one.")
