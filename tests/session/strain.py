"""Calls that could take a process down, to be run in one of their own. Prints what came of each, as JSON."""

import json
import os
import resource
import signal
import threading
import time
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import onnx
import onnx_ir as ir
import psutil
import torch

import nbtools as nb
from nbtools import surgery as S
from nbtools.base import progress
from nbtools.bundle.bundle import Bundle
from nbtools.runtime import chunks
from nbtools.runtime.runner import Runner
from nbtools.session.workspace import Workspace
from tests.models import exported, fingerprint

SPARE_BYTES = 1_500_000_000
SECONDS_FOR_A_REFUSAL = 10
ENDLESS = """
<ir_version: 10, opset_import: ["" : 21]>
endless (int64 trips, float start) => (float end) {
    end = Loop(trips, "", start) <body = step (int64 trip, bool on, float x) => (bool still, float y) {
        still = Identity(on)
        y = Cos(x)
    }>
}
"""


def ids(rows, length):
    return np.full((rows, length), 5)


def plain_file(model):
    bundle = Bundle({"model": model})
    return nb.Session(bundle, Workspace(bundle))


def looped(session):
    session.apply(S.generation_loop())
    return session


def optimized(session):
    session.optimize()
    return session


def too_large(session):
    return {
        "beams": lambda: session("llama").generate("a", num_beams=257),
        "batch": lambda: session("llama").generate(input_ids=ids(70_000, 1)),
        "batch times beams": lambda: session("llama").generate(input_ids=ids(1000, 1), num_beams=100),
        "length": lambda: session("llama").generate("a", max_new_tokens=10**9),
        "characters": lambda: session("llama").generate("a" * 20_000_000),
        "padding": lambda: session("llama").generate(["a" * 30_000, *"a" * 5000]),
        "cache": lambda: session("llama").generate(input_ids=ids(40, 1), num_beams=50, max_new_tokens=30_000),
        "scores": lambda: session("gpt2").generate(
            input_ids=ids(500, 1), num_beams=20, max_new_tokens=200, output_scores=True
        ),
        "prompt": lambda: session("llama").generate(input_ids=ids(32, 30_000)),
        "prompt, optimized": lambda: optimized(session("llama")).generate(input_ids=ids(32, 30_000)),
        "prompt, single file": lambda: looped(session("llama")).generate(input_ids=ids(1, 30_000)),
        "source": lambda: session("t5").generate(input_ids=ids(4, 8000)),
        "music": lambda: session("musicgen").generate(input_ids=ids(60_000, 1), max_new_tokens=30),
        "recordings": lambda: session("whisper").generate([np.zeros(1_000_000)] + [np.zeros(100)] * 500),
        "run": lambda: session("llama").run(input_ids=ids(32, 30_000)),
        "recording": lambda: session("wav2vec2").run(input_values=np.zeros((1, 16_000 * 160), np.float32)),
        "plain file": lambda: plain_file(session("resnet").bundle["model"]).run(
            pixel_values=np.zeros((1, 3, 8000, 8000), np.float32)
        ),
        "parity": lambda: session("llama").parity(input_ids=ids(1, 30_000)),
        "parity of a recording": lambda: session("wav2vec2").parity(np.zeros(16_000 * 160, np.float32)),
        "benchmark": lambda: session("llama").benchmark(input_ids=ids(32, 30_000)),
    }


def refusal(call):
    """The time is the processor's, so that a busy machine does not count."""
    start = time.process_time()
    try:
        call()
    except nb.Error as error:
        return str(error) if time.process_time() - start < SECONDS_FOR_A_REFUSAL else "too late"
    return "not refused"


def interrupt(*_):
    os.kill(os.getpid(), signal.SIGINT)


@contextmanager
def inside_onnx_runtime():
    """Interrupts the first pass once it is under way, and holds that it did not get to its end."""
    run, ended = Runner._run, []

    def interrupted(*arguments):
        threading.Timer(0.02, interrupt).start()
        ended.append(run(*arguments))

    # A chunk of a tiny model would be over too soon.
    with patch.object(Runner, "_run", interrupted), patch.object(chunks, "CHUNK_SIZE", 10**6):
        try:
            yield
        finally:
            assert not ended


def inside_pytorch():
    def on_a_norm(module, _):
        if "Norm" in type(module).__name__:
            interrupt()

    return torch.nn.modules.module.register_module_forward_pre_hook(on_a_norm)


def at_report(words):
    return progress.listening(lambda doing: words in doing and interrupt())


def interrupts():
    """For each, whether it was raised and left all as it was."""
    model, session = exported("llama")
    t5, endless = exported("t5")[1], plain_file(ir.from_proto(onnx.parser.parse_model(ENDLESS)))
    parity, step, long = session.parity(), session.preview(S.quantize_dynamic()), {"input_ids": ids(1, 4000)}
    cases = {
        "a prompt": (inside_onnx_runtime, lambda: session.generate(**long, max_new_tokens=2)),
        "a chunk": (lambda: at_report("prefilling token 512"), lambda: session.generate(**long, max_new_tokens=2)),
        "an encoder": (inside_onnx_runtime, lambda: t5.generate(**long, max_new_tokens=2)),
        "run": (inside_onnx_runtime, lambda: session.run(**long)),
        "a plain file": (inside_onnx_runtime, lambda: endless.run(trips=2**62, start=1.0)),
        "a token": (lambda: at_report("token 9"), lambda: session.generate("a", min_new_tokens=15, num_beams=2)),
        "parity in the graph": (inside_onnx_runtime, lambda: session.parity(**long)),
        "parity in PyTorch": (inside_pytorch, session.parity),
        "locate": (inside_pytorch, parity.locate),
        "benchmark": (inside_pytorch, lambda: session.benchmark(repeats=1, max_new_tokens=2)),
        "blame": (lambda: at_report("(2 of"), lambda: step.blame("Hello")),
    }

    def state():
        texts = [each.generate("Hello", max_new_tokens=4).sequences.tolist() for each in (session, t5)]
        hooks = torch.nn.modules.module._global_forward_hooks
        return texts, fingerprint(model), len(hooks), torch.is_grad_enabled(), torch.get_num_threads()

    model.train()
    before = state()
    for name, (moment, call) in cases.items():
        try:
            with moment():
                call()
        except KeyboardInterrupt:
            yield name, state() == before


if __name__ == "__main__":
    # A process started in the background inherits an ignored SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    resource.setrlimit(resource.RLIMIT_CPU, (300, 300))
    interrupted = dict(interrupts())
    cap = psutil.Process().memory_info().vms + SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    refusals = {name: refusal(call) for name, call in too_large(lambda name: exported(name)[1]).items()}
    fitting = exported("llama")[1].generate(input_ids=ids(1, 3000), max_new_tokens=2).sequences.shape
    print(json.dumps({"interrupted": interrupted, "refusals": refusals, "fitting": fitting}))
