"""Which runs get a thread of their own, so that Ctrl-C can stop them."""

import threading
import time

import numpy as np
import onnx_ir as ir
import pytest

from nbtools.runtime import memory
from nbtools.runtime.memory import RunGuard

pytestmark = pytest.mark.quick


def gets_a_thread(guard, length, seconds=0):
    def call(options):
        time.sleep(seconds)
        return threading.current_thread()

    return guard.run(call, {"x": np.zeros(length)}) is not threading.current_thread()


def build_guard(*attributes):
    x = ir.val("x", ir.DataType.FLOAT, ["length"])
    node = ir.Node("", "Loop" if attributes else "Relu", [x], attributes)
    return RunGuard(ir.Graph([x], node.outputs, nodes=[node]), "model", "cpu", has_growing_inputs=False)


def test_only_a_run_that_is_known_to_be_short_goes_without_a_thread(monkeypatch):
    guard = build_guard()
    monkeypatch.setattr(memory, "_POLL_SECONDS", 60)
    assert [gets_a_thread(guard, length) for length in (4, 4, 3, 4, 5, 5)] == [True, False, False, False, True, False]
    monkeypatch.setattr(memory, "_POLL_SECONDS", 0.001)
    assert [gets_a_thread(guard, 5, seconds=0.01) for _ in range(3)] == [False, True, True]


def test_a_loop_always_gets_a_thread(monkeypatch):
    monkeypatch.setattr(memory, "_POLL_SECONDS", 60)
    guard = build_guard(ir.AttrGraph("body", ir.Graph([], [], nodes=[])))
    assert [gets_a_thread(guard, 4) for _ in range(2)] == [True, True]
