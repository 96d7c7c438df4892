"""What holds for every built-in surgery, on every family. A new one is tested by being in the registry."""

import onnx_ir as ir
import pytest

import nbtools as nb
from nbtools.graph.provenance import module_of, step_of
from nbtools.surgery.definition import SURGERIES
from tests.models import TINY, exported

BUILT_IN = [definition for definition in SURGERIES.values() if definition.is_built_in]
pytestmark = pytest.mark.parametrize("definition", BUILT_IN, ids=lambda definition: definition.name)


def serialized(bundle):
    return {part: ir.to_proto(model).SerializeToString() for part, model in bundle.items()}


def interface(bundle):
    return [
        (value.name, value.type, value.shape)
        for model in bundle.values()
        for value in (*model.graph.inputs, *model.graph.outputs)
    ]


@pytest.mark.parametrize(
    ("name", "options"), [*((name, {}) for name in TINY), ("gpt2", {"opset": 18}), ("llama", {"opset": 18})], ids=str
)
def test_keeps_its_promise_and_leaves_its_input_alone(definition, name, options):
    model, session = exported(name, **options)
    before = serialized(session.bundle)
    step = session.preview(definition())
    assert serialized(session.bundle) == before
    assert step.matched or step.skipped
    assert step.parity(max_new_tokens=4).finding == "rounding"
    if definition.promise == "exact":
        assert interface(step.after) == interface(step.before)
    made = [node for graph in step.after.values() for node in graph.graph.all_nodes() if step_of(node)]
    assert {step_of(node) for node in made} <= {definition.name}
    assert {module_of(node) for node in made} <= {path for path, _ in model.named_modules(remove_duplicate=False)}


def test_a_second_time_it_changes_nothing_and_says_why(definition):
    _, session = exported("t5")
    session.apply(definition())
    step = session.preview(definition())
    assert (step.matched, bool(step.diff)) == (0, False)
    assert step.skipped[0].reason in str(step)


def test_explains_zero_matches_in_a_foreign_file(definition, tmp_path):
    text = '<ir_version: 10, opset_import: ["": 18]> g (float[2] x) => (float[2] y) { y = Relu(x) }'
    ir.save(ir.from_onnx_text(text), tmp_path / "relu.onnx")
    step = nb.load(tmp_path / "relu.onnx").preview(definition())
    assert not step.diff
    assert "0 of 1" in str(step)
    assert step.skipped[0].reason
