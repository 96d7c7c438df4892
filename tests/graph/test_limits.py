"""Graphs that are too large, too deep or malformed. Each is refused at once, in little memory."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import TensorProto, helper

import nbtools as nb
from nbtools import surgery as S
from nbtools.graph.io import limits
from tests.graph.specimens import parsed

pytest.importorskip("resource", reason="The caps on memory and time need it.")


def port(name, dtype=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, dtype, [1])


def model_of(nodes=(), functions=(), initializers=()):
    graph = helper.make_graph(nodes, "g", [port("x"), port("c", TensorProto.BOOL)], [port("y")], initializers)
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("local", 1)]
    return helper.make_model(graph, opset_imports=opsets, functions=functions, ir_version=10)


def nested(depth):
    """Built in place, since protobuf cannot copy what is this deep."""
    model = model_of()
    graph = model.graph
    for level in range(depth):
        node = graph.node.add(op_type="If", input=["c"], output=[graph.output[0].name])
        other = helper.make_graph([helper.make_node("Relu", ["x"], [f"e{level}"])], "e", [], [port(f"e{level}")])
        node.attribute.append(helper.make_attribute("else_branch", other))
        graph = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.name = "t"
        graph.output.append(port(f"t{level}"))
    graph.node.add(op_type="Neg", input=["x"], output=[graph.output[0].name])
    return model


def calling(callees):
    """Function `f<n>` calls `callees[n]` twice."""

    def call(name, source, result):
        return helper.make_node(name, [source], [result], domain="" if name == "Neg" else "local")

    opsets = model_of().opset_import
    bodies = [[call(callee, "a", "b"), call(callee, "b", "r")] for callee in callees]
    functions = [helper.make_function("local", f"f{n}", ["a"], ["r"], body, opsets) for n, body in enumerate(bodies)]
    return model_of([call("f0", "x", "y")], functions)


def many_nodes():
    one = onnx.ModelProto(graph=onnx.GraphProto(node=[helper.make_node("Neg", ["x"], ["y"])]))
    # Protobuf merges messages that follow each other.
    return model_of().SerializeToString() + one.SerializeToString() * (limits.MAX_NODES + 1)


def with_weights(*tensors):
    return model_of([helper.make_node("Neg", ["x"], ["y"])], initializers=tensors)


def external(name, offset, size):
    tensor = TensorProto(name=name, data_type=TensorProto.UINT8, dims=[size], data_location=TensorProto.EXTERNAL)
    for key, value in (("location", "data"), ("offset", offset)):
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def with_axis(name):
    model = with_weights()
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
    return model


REFUSED = {
    "more than 500,000 nodes": [many_nodes, lambda: calling([*(f"f{n}" for n in range(1, 28)), "Neg"])],
    "more than 30 deep": [lambda: nested(31), lambda: nested(300), lambda: calling(["f1", "f0"])],
    "cycle": [lambda: parsed("{ a = Add(x, y) y = Neg(a) }"), lambda: parsed("{ y = Add(x, y) }")],
    "no values": [lambda: with_weights(TensorProto(name="w", data_type=1, dims=[10**6, 10**6]))],
    "negative": [lambda: with_weights(external("w", 0, -1))],
    "too short": [lambda: with_weights(external("w", 0, 10**12))],
    "overlap": [lambda: with_weights(*(external(f"w{n}", n, 10**7) for n in range(1000)))],
    "powers are too large": [lambda: with_axis("9**9**9**9"), lambda: with_axis("(" * 12 + "9" + "**9)" * 12)],
    "one output": [lambda: model_of([helper.make_node("Constant", [], [], value_int=1)])],
    "wrong type": [lambda: model_of([helper.make_node("Constant", [], ["y"], value=1)])],
}

CAPPED = """
import pathlib, resource, sys
import nbtools as nb
load, used = nb.load, resource.getrusage(resource.RUSAGE_SELF)
resource.setrlimit(resource.RLIMIT_CPU, (int(used.ru_utime + used.ru_stime) + 10,) * 2)
if (status := pathlib.Path("/proc/self/statm")).exists():
    resource.setrlimit(resource.RLIMIT_AS, (int(status.read_text().split()[0]) * resource.getpagesize() + 10**9,) * 2)
for file in sys.argv[1:]:
    try:
        print("opened", load(file).sizes().total_bytes)
    except nb.Error as error:
        print(str(error).replace(file, ""))
"""


def test_each_is_refused_under_a_cap_on_memory_and_time(tmp_path):
    (tmp_path / "data").write_bytes(bytes(10**7 + 1000))
    cases = {Path("/dev/zero"): "a device"}
    for message, makers in REFUSED.items():
        for make in makers:
            file, made = tmp_path / f"{len(cases)}.onnx", make()
            file.write_bytes(made if isinstance(made, bytes) else made.SerializeToString())
            cases[file] = message
    for start, message in ((b"GGUF", "a GGUF model"), (b"\x08\x0a\x12", "larger than the 2 GiB")):
        with (file := tmp_path / f"{len(cases)}.onnx").open("wb") as stream:
            stream.write(start)
            stream.truncate(2**31)
        cases[file] = message
    run = subprocess.run([sys.executable, "-c", CAPPED, *cases], capture_output=True, text=True, check=True)
    for message, line in zip(cases.values(), run.stdout.splitlines(), strict=True):
        assert message in line


def test_the_deepest_graph_allowed_works_throughout(tmp_path):
    onnx.save(nested(limits.MAX_NESTING), tmp_path / "deep.onnx")
    session = nb.load(tmp_path / "deep.onnx")
    session.apply(S.share_weights())
    loaded = nb.load(session.save(tmp_path / "saved"))
    assert nb.diff(loaded, nested(limits.MAX_NESTING - 1))
    assert "If" in str(loaded.view())
    assert loaded.run(x=np.ones(1, np.float32), c=np.array([True]))["y"].tolist() == [-1]


@pytest.mark.parametrize("convert", [lambda proto: proto, ir.from_proto], ids=["proto", "ir"])
def test_the_limits_hold_for_objects_too(convert, monkeypatch):
    with pytest.raises(nb.Error, match="more than 30 deep"):
        nb.view(convert(nested(31)))
    monkeypatch.setattr(limits, "MAX_NODES", 2)
    assert "Neg" in str(nb.view(convert(parsed("{ a = Relu(x) y = Neg(a) }"))))
    with pytest.raises(nb.Error, match="more than 2 nodes"):
        nb.view(convert(parsed("{ a = Relu(x) b = Relu(a) y = Neg(b) }")))


def test_modules_may_nest_beyond_the_depth_of_pythons_stack():
    proto = parsed("{ y = Neg(x) }")
    proto.graph.node[0].name = "/a" * 1100 + "/Neg"
    assert "Neg" in str(nb.view(proto))


def test_a_square_in_the_name_of_an_axis_is_fine():
    assert "Neg" in str(nb.view(with_axis("height**2 + 1")))


def test_a_value_from_nowhere_can_be_viewed_and_is_named_by_all_else(tmp_path):
    onnx.save(parsed("{ y = Add(x, lost) }"), tmp_path / "m.onnx")
    session = nb.load(tmp_path / "m.onnx")
    assert "Add" in str(session.view())
    for call in (lambda: session.save(tmp_path / "out"), lambda: session.preview(S.simplify())):
        with pytest.raises(nb.Error, match="reads 'lost', which nothing in it computes"):
            call()
