"""The private names of onnxscript's pattern matcher still do what nbtools relies on."""

from unittest import mock

import onnx_ir as ir
import pytest
from onnxscript.rewriter import RewriteRule, RewriteRuleSet

from nbtools.compat.onnxscript_rewriter import match_by_operator_first


@pytest.mark.quick
def test_a_rule_is_tried_only_where_its_pattern_ends_and_still_applies():
    model = ir.from_onnx_text(
        '<ir_version: 10, opset_import: ["": 21]> g (float[2] x) => (float[2] y) {'
        " a = Abs(x) b = Neg(a) c = Relu(b) y = Tanh(c) }"
    )
    rule = RewriteRule(lambda op, x: op.Relu(op.Neg(x)), lambda op, x: op.Sigmoid(x))
    with match_by_operator_first(), mock.patch.object(rule, "match", wraps=rule.match) as match:
        RewriteRuleSet([rule]).apply_to_model(model)
    assert [call.args[2].op_type for call in match.call_args_list] == ["Relu"]
    assert [node.op_type for node in model.graph] == ["Abs", "Sigmoid", "Tanh"]
