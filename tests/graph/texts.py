"""Small graphs written in ONNX's text syntax, as sessions on a plain file."""

import numpy as np
import onnx
import onnxruntime as ort

import nbtools as nb
from nbtools.bundle.bundle import Bundle
from nbtools.graph.io.reading import as_model

_HEADER = '<ir_version: 10, opset_import: ["": %d, "com.microsoft": 1, "ai.onnx.ml": 3]>'


def parse(text, opset=23, **weights):
    model = onnx.parser.parse_model(f"{_HEADER % opset}\n{text}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), name) for name, v in weights.items())
    return model


def open_session(model):
    return nb.Session(Bundle({"model": as_model(model)}))


def run_plainly(model, **feeds):
    """The outputs by name, from ONNX Runtime alone."""
    session = ort.InferenceSession(model.SerializeToString())
    return dict(zip((each.name for each in session.get_outputs()), session.run(None, feeds), strict=True))


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)
