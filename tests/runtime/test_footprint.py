import threading

import onnx
import onnx_ir as ir
import pytest

from nbtools.runtime.memory import peak_bytes
from nbtools.runtime.runner import Runner
from tests.models import exported


def chain(size):
    text = """<ir_version: 10, opset_import: ["" : 21]> chain (float[n] x) => (float[n] z) { y = Cos(x) z = Cos(y) }"""
    graph = ir.from_proto(onnx.parser.parse_model(text)).graph
    graph[0].outputs[0].type, graph[0].outputs[0].shape = graph.inputs[0].type, ir.Shape([size])
    return graph


@pytest.mark.parametrize(("size", "inner"), [("n", 5000), ("n//2 + 1", 2501), ("m", 0), ("n)(", 0), ("9**9**9**9", 0)])
def test_a_size_is_worked_out_from_the_inputs_or_counts_for_nothing(size, inner):
    assert peak_bytes(chain(size), {"x": (5000,)}) == 2 * 4 * (inner + 5000)


@pytest.mark.parametrize("options", [{}, {"opset": 18}], ids=["fused", "spelled out"])
def test_attention_counts_with_the_square_of_the_length(options):
    graph = exported("llama", **options)[1].bundle["decoder"].graph
    shapes = dict.fromkeys(("input_ids", "attention_mask", "position_ids"), (1, 4096))
    scores = 4 * 4 * 4096**2
    assert 2 * scores < peak_bytes(graph, shapes) < 6 * scores


def test_only_a_long_prompt_is_handed_to_another_thread(monkeypatch):
    run, is_here = Runner._run, []

    def noting(*arguments):
        is_here.append(threading.current_thread() is here)
        return run(*arguments)

    here = threading.current_thread()
    monkeypatch.setattr(Runner, "_run", noting)
    exported("llama")[1].generate("Hello, and welcome. " * 3, min_new_tokens=20, max_new_tokens=20)
    assert not is_here[0] and len(is_here) > 1 and all(is_here[1:])
