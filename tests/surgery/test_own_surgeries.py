import re

import numpy as np
import onnx_ir as ir
import pytest

import nbtools as nb
from nbtools import surgery as S
from nbtools.graph.provenance import module_of, step_of
from tests.models import assert_close, exported

WEIGHT = "transformer.h.1.mlp.c_fc.weight"
PROMPT = {"input_ids": [[5, 6, 7]]}


def define_scale():
    @S.define(promise="lossy")
    def scale(draft, name: str, factor: float = 2.0):
        """Multiply one weight."""
        draft.set_weight(name, draft.weight(name) * factor)

    return scale


def test_one_decorator_gives_preview_diff_undo_and_a_recipe():
    _, session = exported("gpt2")
    before = session.run(**PROMPT)["logits"]
    step = session.apply(define_scale()(WEIGHT, factor=3))
    assert [group.module for group in step.diff.groups] == ["transformer.h.1.mlp.c_fc"]
    assert str(session.recipe.steps[0]) == f"scale(name='{WEIGHT}', factor=3.0)"
    assert np.abs(session.run(**PROMPT)["logits"] - before).max() > 0.01
    session.undo()
    np.testing.assert_array_equal(session.run(**PROMPT)["logits"], before)


def test_plain_onnx_ir_edits_are_tidied_and_get_their_provenance():
    @S.define
    def tanh_times_one(draft):
        for node in draft.nodes("Tanh"):
            one = ir.Value(const_value=ir.tensor(np.float32(1)))
            again = ir.node("Tanh", node.inputs)
            product = ir.node("Mul", [again.outputs[0], one])
            draft.graph.extend([product, again])
            ir.convenience.replace_all_uses_with(node.outputs[0], product.outputs[0])

    step = exported("gpt2")[1].preview(tanh_times_one())
    made = [(module_of(node), node.op_type) for node in step.after["decoder"].graph if step_of(node)]
    assert made == [(f"transformer.h.{index}.mlp.act", op) for index in range(3) for op in ("Tanh", "Mul")]
    assert step.parity().ok


def test_roles_follow_a_renamed_input_or_output():
    @S.define(promise="interface")
    def rename(draft):
        for index, value in enumerate((*draft.graph.inputs, *draft.graph.outputs)):
            value.name = f"port_{index}"

    _, session = exported("llama")
    before = session.generate("Hi", max_new_tokens=4, num_beams=2).sequences.tolist()
    session.apply(rename())
    assert session.generate("Hi", max_new_tokens=4, num_beams=2).sequences.tolist() == before


def writes_into_a_weight(draft):
    draft.graph.initializers[WEIGHT].const_value.numpy()[:] = 0


def raises_half_way(draft):
    draft.graph.initializers[WEIGHT].dtype = ir.DataType.FLOAT16
    draft.graph.initializers[WEIGHT].name = "renamed"
    raise ValueError("half-way")


def drops_an_output(draft):
    draft.graph.outputs.pop()


def leaves_a_loose_end(draft):
    next(draft.nodes("Tanh")).replace_input_with(0, ir.Value(name="nowhere"))


def looks_up_a_wrong_name(draft):
    draft.graph.initializers["wte"].name = "table"


def makes_a_cycle(draft):
    node = next(draft.nodes("Tanh"))
    node.replace_input_with(0, node.outputs[0])


def invents_an_operator(draft):
    next(draft.nodes("Tanh")).op_type = "Sqrt3"


def forgets_an_input(draft):
    next(draft.nodes("Tanh")).op_type = "Add"


def mixes_types(draft):
    node = next(draft.nodes("Tanh"))
    draft.replace(node.outputs[0], draft.add("Mul", [node.inputs[0], draft.constant("two", 2)], beside=node).outputs[0])


def misspells_a_role(draft):
    draft.port("logit")


def lists_the_operators(draft):
    list(draft.nodes(["Add", "Mul"]))


def transposes(draft):
    draft.set_weight(WEIGHT, draft.weight(WEIGHT).T)


def brings_its_own_operator(draft):
    next(draft.nodes("Tanh")).domain = "custom"


def returns_the_model(draft):
    return draft.model


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (writes_into_a_weight, "read-only"),
        (raises_half_way, "raises_half_way failed on the decoder: half-way"),
        (drops_an_output, "promise='interface'"),
        (leaves_a_loose_end, r"Tanh in transformer\.h\.0\.mlp\.act reading 'nowhere'"),
        (looks_up_a_wrong_name, r'KeyError comes from line \d+, `draft.graph.initializers\["wte"\]'),
        (makes_a_cycle, "cycle"),
        (invents_an_operator, r"broken graph.* in transformer\.h\.0\.mlp\.act \(transformers/act.*Sqrt3"),
        (forgets_an_input, "broken graph.*input size 1"),
        (mixes_types, "broken graph.*int64"),
        (transposes, r"shapes clash in the decoder, in transformer\.h\.1\.mlp\.c_fc \(transformers/"),
        (brings_its_own_operator, "cannot load the decoder.*custom.*allow_load_failure"),
        (misspells_a_role, "Did you mean 'logits'"),
        (lists_the_operators, "one by one"),
        (returns_the_model, "return nothing"),
    ],
)
def test_a_faulty_surgery_is_named_and_nothing_is_lost(edit, message):
    _, session = exported("gpt2")
    before = ir.to_proto(session.bundle["decoder"])
    with pytest.raises(nb.Error, match=message):
        session.apply(S.define(edit)())
    assert (session.history, ir.to_proto(session.bundle["decoder"])) == ([], before)


@pytest.mark.parametrize(
    ("edit", "message"),
    [(transposes, r", in transformer\.h\.1\.mlp\.c_fc \(transformers/"), (brings_its_own_operator, ".*custom")],
)
def test_a_graph_that_is_left_to_a_later_step_or_another_runtime_is_only_noted(edit, message):
    @S.define
    def on_purpose(draft):
        draft.allow_load_failure()
        edit(draft)

    step = exported("gpt2")[1].preview(on_purpose())
    (note,) = step.notes
    assert re.search(f"cannot load the decoder{message}", note)
    with pytest.raises(nb.Error, match=f"cannot load the decoder{message}"):
        step.parity()


def test_nothing_that_a_surgery_holds_on_to_reaches_the_history():
    mine = np.ones((32, 128), np.float32)

    @S.define(promise="lossy")
    def wire_in(draft, names: list[str]):
        draft.graph.initializers[names.pop()].const_value = ir.tensor(mine, name=WEIGHT)

    _, session = exported("gpt2")
    session.apply(wire_in([WEIGHT]))
    mine[:] = 0
    assert session.bundle["decoder"].graph.initializers[WEIGHT].const_value.numpy().all()
    assert session.recipe.steps[0].parameters == {"names": [WEIGHT]}


def test_a_weight_that_a_built_in_surgery_made_is_read_only_too():
    @S.define
    def zero_the_packed(draft):
        next(value for name, value in draft.graph.initializers.items() if "+" in name).const_value.numpy()[:] = 0

    _, session = exported("llama")
    session.apply(S.pack_qkv())
    with pytest.raises(nb.Error, match="read-only"):
        session.preview(zero_the_packed())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": WEIGHT, "factr": 1}, "Did you mean 'factor'"),
        ({}, "missing a required argument"),
        ({"name": WEIGHT, "factor": "much"}, "factor='much'"),
        ({"name": WEIGHT, "factor": np.ones(2)}, "A recipe can store only"),
    ],
)
def test_bad_parameters_are_refused_at_the_call(arguments, message):
    with pytest.raises(nb.Error, match=message):
        define_scale()(**arguments)


def test_further_keywords_are_checked_and_reach_the_surgery_and_its_recipe():
    seen = []

    @S.define
    def open_ended(draft, first: int = 1, **settings: int):
        seen.append((first, settings))

    _, session = exported("gpt2")
    session.apply(open_ended(2, beams=np.int64(4), settings=5))
    session.replay(session.recipe)
    assert seen == [(2, {"beams": 4, "settings": 5})] * 2
    with pytest.raises(nb.Error, match="beams='many'"):
        open_ended(beams="many")


def test_a_built_in_name_cannot_be_taken():
    def fuse_norms(draft):
        pass

    with pytest.raises(nb.Error, match="built-in"):
        S.define(fuse_norms)


def test_it_replays_only_once_it_is_registered_again(tmp_path):
    from nbtools.surgery.definition import SURGERIES

    _, session = exported("gpt2")
    session.apply(S.fuse_norms())
    session.apply(define_scale()(WEIGHT))
    session.save(tmp_path)
    del SURGERIES["scale"]
    assert_close(nb.load(tmp_path).run(**PROMPT)["logits"], session.run(**PROMPT)["logits"])
    _, other = exported("gpt2")
    with pytest.raises(nb.Error, match=r"@S\.define again"):
        other.replay(tmp_path)
    assert other.history == []
    define_scale()
    other.replay(tmp_path)
    assert not nb.diff(session, other)
