"""`nbtools convert-generation`: export a model, apply `generation_op`, and write and test the single file.

`checkpoint` and `smoke_test` import torch, so they are imported only after the flags have been validated.
"""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnxruntime as ort

from nbtools.base.errors import Error
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.storage.standalone import StandaloneFile
from nbtools.cli.convert_generation.settings import build_surgery_settings, is_cpu_buffer, list_unused_flags
from nbtools.cli.outputs import validate_output_file
from nbtools.cli.verdict import check_parity, is_acceptable
from nbtools.session.session import Session
from nbtools.surgery import generation_op
from nbtools.surgery.in_graph.assembly import read_generation_config
from nbtools.surgery.in_graph.search_op.plan import OperatorPlan
from nbtools.surgery.in_graph.search_op.settings import KEYWORDS, Variant

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from nbtools.cli.convert_generation.smoke_test import SmokeTest

_CUDA = "CUDAExecutionProvider"
_TEST_DATA = "test_data_set_0"
_TOKEN_IDS = ("eos_token_id", "pad_token_id", "bos_token_id", "decoder_start_token_id")


def run(**options: Any) -> bool:
    """Run the command with the parsed flags, and tell whether the file passed its tests."""
    flags = Namespace(**options)
    settings = build_surgery_settings(flags)
    file = _validate_output(flags)
    for flag in list_unused_flags(flags):
        print(f"{flag} does nothing with these flags.")
    if is_cpu_buffer(flags) and not flags.use_decoder_masked_attention:
        print("On a CPU a shared buffer needs the weights inside the subgraph, so one decoder serves every step.")
    from nbtools.cli.convert_generation import checkpoint, smoke_test

    export = checkpoint.plan_export(flags.model_name_or_path, flags.model_type, flags.cache_dir)
    if flags.verbose:
        print(export.model.config)
    output = StandaloneFile(file, checkpoint.fingerprint_checkpoint(export.model), flags.overwrite)
    output.check()
    if flags.save_test_data and not flags.overwrite:
        smoke_test.check_test_data(file.parent / _TEST_DATA, output.fingerprint)
    session, encoder_runs_prefill = checkpoint.open_session(flags, export, output)
    settings["encoder_decoder_init"] |= encoder_runs_prefill
    if flags.model_type == "gpt2":
        settings = _pad_with_end_token(settings, export.model.generation_config.eos_token_id)
    if ignored := _list_ignored_settings(session.bundle, settings):
        print(f"The flags alone set the search, so the model's own {', '.join(ignored)} is left out.")
    session.apply(generation_op(**settings, **dict.fromkeys(ignored)))
    return _write_and_test(flags, session, export.model, output)


def _validate_output(flags: Namespace) -> Path:
    file = validate_output_file(flags.output, "model.onnx")
    if file.resolve() in (Path(each).resolve() for each in (flags.decoder_onnx, flags.encoder_decoder_init_onnx)):
        raise Error(f"--output would overwrite the subgraph's file {file}. Choose another name.")
    return file


def _pad_with_end_token(settings: dict[str, Any], eos_token_id: int | list[int] | None) -> dict[str, Any]:
    """Default the pad token to the end token, which callers of such files pad with whatever the model's own is."""
    first = eos_token_id[0] if isinstance(eos_token_id, list) else eos_token_id
    return settings if first is None else {"pad_token_id": first, **settings}


def _list_ignored_settings(bundle: Bundle, settings: Mapping[str, Any]) -> list[str]:
    """List the model's own settings to switch off. convert_generation reads only the token ids from its config."""
    return sorted(read_generation_config(bundle).keys() & KEYWORDS - {*Variant.model_fields, *_TOKEN_IDS, *settings})


def _write_and_test(flags: Namespace, session: Session, model: PreTrainedModel, output: StandaloneFile) -> bool:
    """Write the file and test it. One that fails is kept for debugging, but does not replace an earlier file."""
    from nbtools.cli.convert_generation.smoke_test import write_test_data

    bundle, file = session.bundle, output.path
    assert bundle.search is not None
    print(*(session.history if flags.verbose else bundle.search.notes), sep="\n")
    with output.stage(bundle) as staged:
        if not (is_replacing := file.exists()):
            _print_usage(bundle, file, output.commit(staged))
        smoke_test = _create_smoke_test(flags, session, model, staged if is_replacing else file)
        feeds = smoke_test.feeds if flags.save_test_data else None
        has_passed = _run_tests(flags, session, smoke_test)
        if is_replacing and not has_passed:
            print(f"Nothing was written, and {file} is as it was. To look into this file, give it a new name.")
            return False
        if is_replacing:
            _print_usage(bundle, file, output.commit(staged))
    if feeds is not None:
        write_test_data(feeds, file.parent / _TEST_DATA, output.fingerprint)
        print(f"Wrote {file.parent / _TEST_DATA}")
    return has_passed


def _print_usage(bundle: Bundle, file: Path, data_files: list[Path]) -> None:
    """Print what was written, and the code that runs it."""
    assert bundle.search is not None
    weights = "".join(f", and its weights to {each}" for each in data_files)
    print(f"Wrote {OperatorPlan.from_single_file(bundle).operator} to {file}{weights}. This runs it:\n")
    print(bundle.search.snippet.replace('"model.onnx"', repr(str(file))), end="\n\n")


def _create_smoke_test(flags: Namespace, session: Session, model: PreTrainedModel, file: Path) -> SmokeTest:
    from nbtools.cli.convert_generation.smoke_test import SmokeTest

    device = _choose_device(flags)
    _print_device_notes(flags, device, OperatorPlan.from_single_file(session.bundle).explain_gpu_requirement())
    session.configure(device=device)
    cuda = _CUDA, {"enable_skip_layer_norm_strict_mode": flags.use_sln_strict_mode}
    smoke_test = SmokeTest(session, model, file, cuda if device == "cuda" else "CPUExecutionProvider")
    if (max_length := smoke_test.settings["max_length"]) < flags.max_length:
        print(f"The model has {max_length} positions, so the tests take that for --max_length.")
    return smoke_test


def _choose_device(flags: Namespace) -> str:
    return "cuda" if flags.use_gpu and _CUDA in ort.get_available_providers() else "cpu"


def _print_device_notes(flags: Namespace, device: str, gpu_requirement: str | None) -> None:
    if flags.use_gpu and device == "cpu":
        print(f"--use_gpu needs a GPU, and this ONNX Runtime has no {_CUDA}.", end=" ")
        untested = f"The file cannot run on a CPU: {gpu_requirement}. So only the graphs inside it are checked."
        print(untested if gpu_requirement else "The tests run on the CPU.")
    if flags.precision == "fp16" and not flags.use_gpu:
        print("fp16 is meant for a GPU. Without --use_gpu the caches and logits stay fp32, for a CPU to run it.")
    if flags.use_sln_strict_mode and device == "cpu":
        print("--use_sln_strict_mode is a setting for a GPU, and no test runs on one.")


def _run_tests(flags: Namespace, session: Session, smoke_test: SmokeTest) -> bool:
    """Print the generated texts, parity and latency, as far as the flags ask. Tell whether parity passed."""
    device = _choose_device(flags)
    if device == "cpu" and OperatorPlan.from_single_file(session.bundle).explain_gpu_requirement():
        # The file cannot run here, so check the graphs that it was built from.
        session.undo()
        return flags.disable_parity or check_parity(session)
    if not (flags.disable_parity and flags.disable_perf_test):
        print("The file generates:", *(f"  {text!r}" for text in smoke_test.generate_texts()), sep="\n")
    has_passed = True
    if not flags.disable_parity:
        parity = session.parity(smoke_test.prompts, **smoke_test.settings)
        print(parity.verdict)
        has_passed = is_acceptable(session, parity, smoke_test.prompts, **smoke_test.settings)
    if not flags.disable_perf_test:
        print(f"ONNX Runtime latency on the {device}: {smoke_test.measure_latency(flags.total_runs)}")
    if flags.torch_performance:
        print(f"PyTorch latency on the {device}:", smoke_test.measure_pytorch_latency(flags.total_runs, device))
    return has_passed
