from unittest.mock import Mock

import numpy as np
import onnx_ir as ir
import pytest
from IPython.core.compilerop import CachingCompiler
from IPython.core.interactiveshell import InteractiveShell

from nbtools.graph.exporter_metadata import NAME_SCOPES, STACK_TRACE
from nbtools.graph.provenance import MODULE, SOURCE, common_module, module_of, source_of

pytestmark = pytest.mark.quick


def node(name=None, output="out", weight="onnx::MatMul_7", metadata=None):
    held = ir.val(weight, const_value=ir.tensor(np.ones(2, np.float32)))
    made = ir.node("MatMul", [held], outputs=[ir.val(output)], name=name, metadata_props=metadata)
    ir.Graph([], [], nodes=[made], initializers=[held])
    return made


@pytest.mark.parametrize(
    ("made", "module"),
    [
        (node("/encoder/layer.0/attention/MatMul_1"), "encoder.layer.0.attention"),
        (node("/layer1/layer1.0/downsample/downsample.1/Conv"), "layer1.0.downsample.1"),
        (node("/layers.3/norm/Mul_1/SimplifiedLayerNormFusion/"), "layers.3.norm"),
        (node("Attention_0", output="/layer.2/self/Reshape_3_output_0"), "layer.2.self"),
        (node("model/dense_1/MatMul;model/dense_1/BiasAdd"), "model.dense_1"),
        (node("Gemm_12", weight="classifier.0.weight"), "classifier.0"),
        (node("/Add"), ""),
        (node(), ""),
        (node("/other/Add", metadata={NAME_SCOPES: "['', 'h', 'h.0.mlp', 'add_3']"}), "h.0.mlp"),
        (node(metadata={NAME_SCOPES: "['', 'add_3']"}), ""),
        (node(metadata={NAME_SCOPES: "['_empty_nn_module_stack_from_metadata_hook', 'sym_size']"}), ""),
        (node("/other/Add", metadata={MODULE: "", NAME_SCOPES: "['', 'wrapped', 'add']"}), ""),
    ],
)
def test_the_module_of_a_node(made, module):
    assert module_of(made) == module


TRACE = """File "/home/ada/project/train.py", line 9, in forward
    return self.model(ids)
  File "C:\\Users\\ada\\env\\Lib\\site-packages\\transformers\\models\\bert\\modeling_bert.py", line 412, in forward
    hidden = self.dense(hidden)
  File "/home/ada/env/lib/python3.11/site-packages/torch/nn/modules/linear.py", line 134, in forward
    return F.linear(input, self.weight, self.bias)"""


@pytest.mark.parametrize(
    ("metadata", "source"),
    [
        ({STACK_TRACE: TRACE}, "transformers/models/bert/modeling_bert.py:412: hidden = self.dense(hidden)"),
        ({STACK_TRACE: "\n".join(TRACE.splitlines()[:2])}, "train.py:9: return self.model(ids)"),
        ({STACK_TRACE: 'File "<stdin>", line 3, in forward'}, "<stdin>:3"),
        ({STACK_TRACE: TRACE, SOURCE: "own.py:1: x"}, "own.py:1: x"),
        ({}, ""),
    ],
)
def test_the_source_line_has_no_local_path(metadata, source):
    assert source_of(node(metadata=metadata)) == source


def test_a_line_in_a_notebook_goes_by_its_cell(monkeypatch):
    compiler = CachingCompiler()
    file = compiler.cache("y = x + 1", number=3)
    monkeypatch.setattr(InteractiveShell, "_instance", Mock(InteractiveShell, compile=compiler))
    trace = f'File "{file}", line 1, in forward\n    y = x + 1'
    assert source_of(node(metadata={STACK_TRACE: trace})) == "Cell In[3]:1: y = x + 1"


def test_the_common_module_goes_by_whole_names():
    assert common_module(["h.1.mlp.act", "h.1.mlp"]) == "h.1.mlp"
    assert common_module(["h.1.mlp", "h.11.mlp"]) == "h"
    assert common_module([]) == ""
