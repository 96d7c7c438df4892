"""What holds for every built-in surgery.

Each is run on the representative models of `applicability.py`, and has to do what the table there says. Every other
tiny model, also one that is registered later, gets one check: `optimize()` changes it, and parity holds.
"""

import inspect
import itertools
import random
from collections import Counter

import numpy as np
import onnx_ir as ir
import pytest
import torch

import nbtools as nb
from nbtools import surgery as S
from nbtools.graph.provenance import module_of, step_of
from nbtools.models.registry import create_task
from nbtools.surgery.definition import SURGERIES
from tests.models import FORWARD, TINY, batch, exported, prompts_for, source_for
from tests.surgery.applicability import (
    BUILT_IN,
    EDITS_BY_NAME,
    NOTHING_TO_OPTIMIZE,
    OUTCOMES,
    OWN_MODELS,
    REPRESENTATIVES,
    Outcome,
    export_model,
    get_outcome,
)

OTHER_MODELS = [name for name in (*TINY, *FORWARD, "gpt2@18") if name not in REPRESENTATIVES]
# An export of ours gives these little or nothing to do. test_weights.py and test_shapes.py have files that do.
FOR_OTHER_TOOLS_FILES = (S.hoist_weights, S.share_weights, S.infer_shapes)

each_surgery = pytest.mark.parametrize("definition", BUILT_IN, ids=lambda definition: definition.name)


def call_with_defaults(definition, session):
    """Create the surgery with its defaults. One that needs a module gets the first graph's last one with a product."""
    if not definition.required:
        return definition()
    if definition.required == ["calibration"]:
        return definition(draw_calibration(session))
    assert definition in (S.extract, S.expose), f"Say here what {definition.name} is to be called with."
    graph = next(iter(session.bundle.values())).graph
    modules = [module_of(node) for node in graph if node.op_type in ("MatMul", "Gemm", "Conv")]
    return definition([module for module in modules if module][-1])


def draw_calibration(session):
    if session.task.input_kind == "text":
        return [batch(8, 8)]
    if session.task.input_kind == "audio":
        return [source_for(nb.tiny("whisper"), 4)]
    return [{"pixel_values": torch.randn(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))}]


def assert_refuses(session, surgery):
    """Check that the surgery raises on purpose and with advice, and not because of a bug."""
    with pytest.raises(nb.Error) as raised:
        session.preview(surgery)
    message, cause = str(raised.value), raised.value.__cause__
    assert cause is None or isinstance(cause, nb.Error), message
    assert ". " in message, f"It gives no advice: {message}"


def serialize_graphs(bundle):
    return {part: ir.to_proto(model).SerializeToString() for part, model in bundle.items()}


def interface(bundle):
    return [
        (value.name, value.type, value.shape)
        for model in bundle.values()
        for value in (*model.graph.inputs, *model.graph.outputs)
    ]


def assert_matches_pytorch(step):
    parity = step.parity(**({"max_new_tokens": 3} if create_task(step.before).generates_text else {}))
    if step.after.lossy:
        # Random weights suffer more than trained ones, so this only tells a coarser model from a wrong one.
        assert parity.kl < 0.5 if parity.traces else min(gap.cosine for gap in parity.outputs) > 0.9, parity.verdict
    else:
        assert parity.finding == "rounding", parity.verdict


@pytest.mark.quick
def test_every_registered_surgery_is_public_and_explained():
    public = {*BUILT_IN, *EDITS_BY_NAME}
    assert {each for each in SURGERIES.values() if each.is_built_in and not each.name.startswith("_")} == public
    assert all(len(definition.description.split("\n\n")) > 1 for definition in public)


@pytest.mark.parametrize("definition", [*BUILT_IN, *EDITS_BY_NAME], ids=lambda definition: definition.name)
@pytest.mark.quick
def test_its_docstring_documents_every_parameter_and_the_result(definition):
    assert list(definition.parameter_docs) == list(inspect.signature(definition).parameters)
    assert all(definition.parameter_docs.values())
    assert definition.__doc__.count("\nReturns:\n") == 1


@each_surgery
@pytest.mark.quick
def test_it_has_a_row_in_the_table_and_applies_to_some_model(definition):
    outcomes = {get_outcome(definition.name, name) for name in REPRESENTATIVES}
    assert Outcome.APPLIES in outcomes or definition.name in OWN_MODELS or definition in FOR_OTHER_TOOLS_FILES


@pytest.mark.quick
def test_the_table_has_no_row_for_a_surgery_that_is_gone():
    assert OUTCOMES.keys() <= {definition.name for definition in BUILT_IN}


@each_surgery
@pytest.mark.parametrize("name", REPRESENTATIVES)
@pytest.mark.quick(name=["llama", "t5", "bert"])
def test_does_what_the_table_says_keeps_its_promise_and_leaves_its_input_alone(definition, name):
    expected = get_outcome(definition.name, name)
    model, session = export_model(name)
    surgery, before = call_with_defaults(definition, session), serialize_graphs(session.bundle)
    if expected is Outcome.REFUSED:
        assert_refuses(session, surgery)
    else:
        step = session.preview(surgery)
        assert (Outcome.APPLIES if step.matched else Outcome.FINDS_NOTHING) is expected, str(step)
        if step.matched:
            assert_keeps_its_promise(definition, step, model)
        else:
            assert step.skipped[0].reason in str(step)
            assert not step.diff
    assert serialize_graphs(session.bundle) == before


@pytest.mark.parametrize("name", OTHER_MODELS)
def test_any_other_model_is_optimized_and_keeps_parity(name):
    _, session = export_model(name)
    assert bool(session.optimize()) == (name not in NOTHING_TO_OPTIMIZE)
    if name in NOTHING_TO_OPTIMIZE:
        session.apply(S.multi_head_attention())
    assert session.history[-1].matched
    assert_matches_pytorch(session.history[-1])
    assert count_large_copies(session.bundle) == 0


def assert_keeps_its_promise(definition, step, model):
    assert_matches_pytorch(step)
    if definition.promise != "interface":
        assert interface(step.after) == interface(step.before)
    assert count_large_copies(step.after) <= count_large_copies(step.before)
    made = [node for graph in step.after.values() for node in graph.graph.all_nodes() if step_of(node)]
    assert {step_of(node) for node in made} <= SURGERIES.keys()
    known = {module_of(node) for graph in step.before.values() for node in graph.graph.all_nodes()}
    assert {module_of(node) for node in made} <= known | dict(model.named_modules(remove_duplicate=False)).keys()


def count_large_copies(bundle):
    """Count the weights that are stored twice and are at least as large as a tiny model's projection."""
    return sum(each.copies[0].nbytes >= 4096 for each in nb.Session(bundle, None).sizes().duplicates)


@each_surgery
def test_a_second_time_changes_nothing(definition):
    names = [name for name in REPRESENTATIVES if get_outcome(definition.name, name) is Outcome.APPLIES]
    _, session = export_model(names[0] if names else OWN_MODELS.get(definition.name, "gpt2"))
    surgery = call_with_defaults(definition, session)
    assert session.apply(surgery).matched or definition in FOR_OTHER_TOOLS_FILES
    again = session.preview(surgery)
    assert (again.matched, bool(again.diff)) == (0, False)
    assert again.skipped[0].reason in str(again)


@each_surgery
@pytest.mark.quick
def test_explains_zero_matches_in_a_file_from_another_tool(definition, tmp_path):
    text = '<ir_version: 10, opset_import: ["": 18]> g (int32[2] x) => (int32[2] y) { y = Neg(x) }'
    ir.save(ir.from_onnx_text(text), tmp_path / "neg.onnx")
    session = nb.load(tmp_path / "neg.onnx")
    if definition.required and definition is not S.quantize_static:
        with pytest.raises(nb.Error, match="module"):
            session.preview(definition("encoder"))
        return
    step = session.preview(definition([{"x": [1, 2]}] * 4) if definition.required else definition())
    assert not step.diff
    assert "0 of 1" in str(step)
    assert step.skipped[0].reason


FUSIONS = [
    *(S.fuse_activations(), S.fuse_norms(), S.fuse_linear(), S.pack_qkv(), S.pad_vocab()),
    *(S.last_token_logits(), S.simplify(), S.infer_shapes()),
]
OTHERS = [
    definition()
    for definition in BUILT_IN
    if not definition.required and definition not in (*FOR_OTHER_TOOLS_FILES, *(each.definition for each in FUSIONS))
    # It is the opposite of `fuse_norms`, and finds nothing after it.
    if definition is not S.separate_norms
]


# A surgery with no row fails a test of its own, and must not stop the collection of these.
COMBINATIONS = [
    pytest.param(name, other, id=f"{other.name}-{name}")
    for other in OTHERS
    for name in ("gpt2", "llama", "opt", "t5")
    if other.name in OUTCOMES and OUTCOMES[other.name][name] is Outcome.APPLIES
]


@pytest.mark.parametrize(("name", "other"), COMBINATIONS)
def test_it_works_before_and_after_the_fusions_in_any_order(name, other):
    order = random.Random(f"{name} {other.name}").sample(FUSIONS, len(FUSIONS))
    for surgeries in ([*order, other], [other, *order[::-1]]):
        _, session = exported(name)
        steps = {surgery.name: session.apply(surgery) for surgery in surgeries}
        assert steps[other.name].matched, steps[other.name]
        assert_matches_pytorch(session.history[-1])
        assert count_large_copies(session.bundle) == 0


def test_no_fusion_blocks_another():
    """Apart from the residual adds, for which two of them compete."""
    model, session = exported("opt")
    inputs = {**prompts_for(model, 2), "max_new_tokens": 3}
    expected, counts = model.generate(**inputs), Counter()
    for first, second in itertools.permutations(FUSIONS[1:-1], 2):
        _, session = exported("opt")
        counts[second.name] = counts[second.name] or session.preview(second).matched
        session.apply(first)
        assert bool(session.apply(second).matched) == bool(counts[second.name]), session.history
        np.testing.assert_array_equal(session.generate(**inputs).sequences, expected)
    assert {name for name, count in counts.items() if count} == {
        each.name for each in FUSIONS[1:-1] if get_outcome(each.name, "opt") is Outcome.APPLIES
    }
