"""The node builder, as drafts, the attention surgeries and the formulas use it."""

import onnx_ir as ir
import pytest

from nbtools.graph.provenance import MODULE, PURPOSE, module_of
from nbtools.surgery.attention.nodes import AttentionBuilder
from nbtools.surgery.builder import FLOAT, branch, building, graph_input, graph_output, op, section
from nbtools.surgery.draft import Draft

pytestmark = pytest.mark.quick


@pytest.fixture
def draft(load):
    bundle = load("(float[2] x) => (float[2] y)", "a = Neg(x) y = Abs(a)").bundle
    draft = Draft(bundle, next(iter(bundle)))
    draft.graph[0].metadata_props[MODULE] = "mlp"
    return draft


def test_the_builders_of_a_draft_share_names_and_place_nodes_alike(draft):
    first, x = draft.graph[0], draft.graph.inputs[0]
    added = [
        draft.add("Relu", [x], beside=first),
        draft.builder.op("Relu", x, at=first).producer(),
        AttentionBuilder(draft).op("Relu", x, at=first).producer(),
    ]
    assert [node.name for node in added] == ["mlp/Relu", "mlp/Relu_1", "mlp/Relu_2"]
    assert {module_of(node) for node in added} == {"mlp"}
    assert module_of(draft.builder.op("Relu", x).producer()) == ""


def test_equal_constants_are_stored_once_and_only_the_attention_builder_reuses_nodes(draft):
    x, attention = draft.graph.inputs[0], AttentionBuilder(draft)
    one, other = (draft.builder.op("Unsqueeze", x, [0]).producer() for _ in range(2))
    assert one is not other
    assert one.inputs[1] is other.inputs[1]
    assert attention.op("Unsqueeze", x, [0]) is attention.op("Unsqueeze", x, [0])


def test_formulas_are_typed_and_named_uniquely_across_subgraphs():
    with building("main") as graph, section("penalty"):
        x = graph_input("x", FLOAT, [])
        graph_output(branch(x < 0, lambda: x * 2, op.Abs(x) * 2), "y", [])
    nodes = list(graph.all_nodes())
    assert len({node.name for node in nodes}) == len(nodes)
    assert {node.metadata_props[PURPOSE] for node in nodes} == {"penalty"}
    assert {value.dtype for value in graph.initializers.values()} == {ir.DataType.FLOAT}
