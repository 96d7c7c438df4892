"""Small files from other tools, in ONNX's text format, and a way to run a session's graph without nbtools."""

import numpy as np
import onnx
import onnxruntime as ort

from nbtools.graph.io.protos import to_proto

X = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)
W = np.arange(12, dtype=np.float32).reshape(4, 3) / 10 - 0.5
MLP = f"""(float[N, 4] x) => (float[N, 3] y)
    <float[4, 3] w = {{{", ".join(map(str, W.flat))}}}, float[3] b = {{1, -1, 0}}> {{
    [product] p = MatMul(x, w)
    [bias] h = Add(p, b)
    [act] a = LeakyRelu<alpha = 0.1>(h)
    [last] y = Softmax<axis = -1>(a)
}}"""
BRANCHES = """(float[N, 4] x, bool flag) => (float[N, 4] y) {
    h = Relu(x)
    n = Neg(x)
    r = If(flag) <then_branch = one () => (float[N, 4] t) { e = Exp(h) t = Abs(e) },
                  else_branch = other () => (float[N, 4] u) { u = Sigmoid(h) }>
    y = Add(r, n)
}"""


def serialize(session):
    (model,) = session.bundle.values()
    return to_proto(model).SerializeToString()


def run_plain(session, **feeds):
    """Check the graph, and run it without nbtools."""
    onnx.checker.check_model(serialize(session), full_check=True)
    plain = ort.InferenceSession(serialize(session))
    return dict(zip((each.name for each in plain.get_outputs()), plain.run(None, feeds), strict=True))
