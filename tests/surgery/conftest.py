import onnx
import onnx_ir as ir
import pytest

import nbtools as nb
from nbtools.graph.snapshot import snapshot


@pytest.fixture
def load(tmp_path):
    """Open a file from another tool, given in ONNX's text format."""

    def from_text(signature, body, opset=18):
        header = f'<ir_version: 8, opset_import: ["": {opset}, "com.microsoft": 1, "custom": 1]>'
        ir.save(ir.from_onnx_text(f"{header} g {signature} {{ {body} }}"), tmp_path / "g.onnx")
        return nb.load(tmp_path / "g.onnx")

    return from_text


@pytest.fixture
def bare(tmp_path):
    """Open one of an export's graphs as a plain ONNX file, without the types and shapes of its inner values."""

    def stripped(session, part="decoder"):
        model = snapshot(session.bundle[part])
        for value in (value for node in model.graph for value in node.outputs if not value.is_graph_output()):
            value.type = value.shape = None
        ir.save(model, tmp_path / "bare.onnx")
        return nb.load(tmp_path / "bare.onnx")

    return stripped


@pytest.fixture
def open_text(tmp_path):
    """Open a whole graph in the text format, saved as `file.onnx`, after `change` has edited its proto."""

    def from_text(text, opset=18, ir_version=8, change=None):
        model = onnx.parser.parse_model(f'<ir_version: {ir_version}, opset_import: ["": {opset}]> g {text}')
        if change:
            change(model)
        onnx.save(model, tmp_path / "file.onnx")
        return nb.load(tmp_path / "file.onnx")

    return from_text
