"""`nbtools convert-generation`: one file that generates, and its tests."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnxruntime as ort

from nbtools.base.errors import Error
from nbtools.base.paths import as_path
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.storage.standalone import StandaloneFile
from nbtools.cli import check
from nbtools.cli.convert_generation import flags as generation_flags
from nbtools.cli.convert_generation.settings import idle, is_cpu_buffer, settings_for
from nbtools.cli.outputs import output_file
from nbtools.session.session import Session
from nbtools.surgery import fuse_activations, fuse_norms, generation_op, infer_shapes, to_float16
from nbtools.surgery.in_graph.search_op.running import plan_of
from nbtools.surgery.in_graph.search_op.statement import needs_gpu

if TYPE_CHECKING:
    from nbtools.cli.convert_generation.smoke_test import SmokeTest
    from nbtools.session.exporting import Stepwise

_CUDA = "CUDAExecutionProvider"
_TEST_DATA = "test_data_set_0"


def run(**options: Any) -> bool:
    flags = Namespace(**options)
    settings, file = settings_for(flags), _output(flags)
    for flag in idle(flags):
        print(f"{flag} does nothing with these flags.")
    if is_cpu_buffer(flags) and not flags.use_decoder_masked_attention:
        print("On a CPU a shared buffer needs the weights inside the subgraph, so one decoder serves every step.")
    # These import torch, which the other commands do without.
    from nbtools.cli.convert_generation import building, smoke_test

    is_default_cache = flags.cache_dir == generation_flags.DEFAULT_CACHE
    export = building.planned(flags.model_name_or_path, flags.model_type, flags.cache_dir, is_default_cache)
    if flags.verbose:
        print(export.model.config)
    output = StandaloneFile(file, building.fingerprint_checkpoint(export.model), flags.overwrite)
    output.check()
    if flags.save_test_data and not flags.overwrite:
        smoke_test.check_test_data(file.parent / _TEST_DATA, output.fingerprint)
    session, is_older = _graphs(flags, export, output)
    settings["encoder_decoder_init"] |= is_older
    if flags.model_type == "gpt2":
        settings = _with_gpt_tokens(settings, export.model.generation_config.eos_token_id)
    if ignored := building.overruled(session, settings):
        print(f"The flags alone set the search, so the model's own {', '.join(ignored)} is left out.")
    session.apply(generation_op(**settings, **ignored))
    return _write_and_test(flags, session, export.model, output)


def _write_and_test(flags: Namespace, session: Session, model: Any, output: StandaloneFile) -> bool:
    """A file that fails its tests is kept to be looked into, but does not take the place of an earlier one."""
    bundle, file = session.bundle, output.path
    assert bundle.search is not None
    print(*(session.history if flags.verbose else bundle.search.notes), sep="\n")
    with output.stage(bundle) as draft:
        if not (is_replacing := file.exists()):
            _describe(bundle, file, output.commit(draft))
        smoke_test = _rehearse(flags, session, model, draft if is_replacing else file)
        feeds = smoke_test.feeds if flags.save_test_data else None
        is_right = _test(flags, session, smoke_test)
        if is_replacing and not is_right:
            print(f"Nothing was written, and {file} is as it was. To look into this file, give it a new name.")
            return False
        if is_replacing:
            _describe(bundle, file, output.commit(draft))
    if feeds is not None:
        from nbtools.cli.convert_generation.smoke_test import write_test_data

        write_test_data(feeds, file.parent / _TEST_DATA, output.fingerprint)
        print(f"Wrote {file.parent / _TEST_DATA}")
    return is_right


def _describe(bundle: Bundle, file: Path, data: list[Path]) -> None:
    search = bundle.search
    assert search is not None
    beside = "".join(f", and its weights to {each}" for each in data)
    print(f"Wrote {plan_of(bundle).operator} to {file}{beside}. This runs it:\n")
    print(search.snippet.replace('"model.onnx"', repr(str(file))), end="\n\n")


def _output(flags: Namespace) -> Path:
    file = output_file(flags.output, "model.onnx")
    if file.resolve() in (Path(each).resolve() for each in (flags.decoder_onnx, flags.encoder_decoder_init_onnx)):
        raise Error(f"--output would overwrite the subgraph's file {file}. Choose another name.")
    return file


def _graphs(flags: Namespace, export: Stepwise, output: StandaloneFile) -> tuple[Session, bool]:
    """The model's graphs in the precision asked for, and whether they came with T5's older encoder."""
    from nbtools.cli.convert_generation import building, ready_made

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
            ready_made.write_decoder(session, replace(output, path=decoder), flags.use_external_data_format, is_half)
            print(f"Wrote {decoder}")
    if flags.run_shape_inference:
        session.apply(infer_shapes())
    return session, is_older


def _with_gpt_tokens(settings: dict[str, Any], ends: int | list[int] | None) -> dict[str, Any]:
    """Callers of such files pad with the model's end token, whatever its own pad token is."""
    first = ends[0] if isinstance(ends, list) else ends
    return settings if first is None else {"pad_token_id": first, **settings}


def _rehearse(flags: Namespace, session: Session, model: Any, file: Path) -> SmokeTest:
    from nbtools.cli.convert_generation.smoke_test import SmokeTest

    is_on_gpu, reason = _is_on_gpu(flags), needs_gpu(plan_of(session.bundle))
    _say_where(flags, is_on_gpu, reason)
    device, strict = "cuda" if is_on_gpu else "cpu", {"enable_skip_layer_norm_strict_mode": flags.use_sln_strict_mode}
    session.configure(device=device)
    smoke_test = SmokeTest(session, model, file, (_CUDA, strict) if is_on_gpu else "CPUExecutionProvider")
    if (longest := smoke_test.settings["max_length"]) < flags.max_length:
        print(f"The model has {longest} positions, so the tests take that for --max_length.")
    return smoke_test


def _is_on_gpu(flags: Namespace) -> bool:
    return flags.use_gpu and _CUDA in ort.get_available_providers()


def _test(flags: Namespace, session: Session, smoke_test: SmokeTest) -> bool:
    device = "cuda" if _is_on_gpu(flags) else "cpu"
    if device == "cpu" and needs_gpu(plan_of(session.bundle)):
        session.undo()
        return flags.disable_parity or check.passes(session, None, None)
    if not (flags.disable_parity and flags.disable_perf_test):
        print("The file generates:", *(f"  {text!r}" for text in smoke_test.texts()), sep="\n")
    is_right = True
    if not flags.disable_parity:
        parity = session.parity(smoke_test.prompts, **smoke_test.settings)
        print(parity.verdict)
        is_right = check.is_right(session, parity, smoke_test.prompts, **smoke_test.settings)
    if not flags.disable_perf_test:
        print(f"ONNX Runtime latency on the {device}: {smoke_test.latency(flags.total_runs)}")
    if flags.torch_performance:
        print(f"PyTorch latency on the {device}:", smoke_test.pytorch_latency(flags.total_runs, device))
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
