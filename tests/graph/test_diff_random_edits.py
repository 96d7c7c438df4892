"""Hiding a change is the worst fault of a diff, so seeded random edits must each be found, and found alone."""

import copy
import random

import numpy as np
import pytest
from onnx import AttributeProto, helper, numpy_helper

from tests.graph.specimens import bodies, diff_of, disguised, nodes, tangle, transformer

SEEDS = range(15)


def tensors(model):
    """Each stored tensor, with the names of the nodes that read it."""
    stored = [(tensor.name, tensor) for body in bodies(model) for tensor in getattr(body, "initializer", ())]
    stored += [(node.output[0], node.attribute[0].t) for node in nodes(model, "Constant")]
    return [(tensor, {node.name for node in nodes(model) if name in node.input}) for name, tensor in stored]


def set_one_element(model, chance, change, is_float=True):
    fitting = [found for found in tensors(model) if (numpy_helper.to_array(found[0]).dtype.kind == "f") == is_float]
    tensor, readers = chance.choice(fitting)
    array = numpy_helper.to_array(tensor).copy()
    index = chance.randrange(array.size)
    array.flat[index] = change(array.flat[index])
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    return readers


def nudge_last_bit(model, chance):
    return set_one_element(model, chance, lambda value: np.nextafter(value, np.float32("inf")))


def plant_nan(model, chance):
    return set_one_element(model, chance, lambda _: np.nan)


def change_a_size(model, chance):
    return set_one_element(model, chance, lambda value: value + 1, is_float=False)


def change_an_attribute(model, chance):
    numbers = (AttributeProto.INT, AttributeProto.INTS, AttributeProto.FLOAT)
    found = [
        (node, one) for node in nodes(model) for one in node.attribute if one.type in numbers and not one.ref_attr_name
    ]
    node, attribute = chance.choice(found)
    value = helper.get_attribute_value(attribute)
    attribute.CopyFrom(helper.make_attribute(attribute.name, value[::-1] if isinstance(value, list) else value + 1))
    return {node.name}


def change_an_operator(model, chance):
    node = chance.choice([node for node in nodes(model) if node.op_type not in ("Constant", "If", "Loop")])
    node.op_type = "Max"
    return {node.name}


def swap_operands(model, chance):
    node = chance.choice([node for node in nodes(model) if len(set(node.input)) == len(node.input) == 2])
    node.input.reverse()
    return {node.name}


def rewire_to_the_input(model, chance):
    produced = {name for node in model.graph.node for name in node.output}
    node = chance.choice([node for node in model.graph.node if node.input[0] in produced])
    node.input[0] = "x"
    return {node.name}


def insert_a_node(model, chance):
    body = chance.choice(bodies(model))
    node = chance.choice([node for node in body.node if node.input])
    name = f"inserted{chance.getrandbits(32)}"
    source, node.input[0] = node.input[0], name
    body.node.append(helper.make_node("Sin", [source], [name], name))
    return {name}


def remove_a_node(model, chance):
    node = chance.choice([node for node in model.graph.node if node.op_type in ("Tanh", "Softmax", "Transpose", "Pow")])
    for reader in nodes(model):
        reader.input[:] = [node.input[0] if name == node.output[0] else name for name in reader.input]
    model.graph.node.remove(node)
    return {node.name}


EDITS = [
    nudge_last_bit,
    plant_nan,
    change_a_size,
    change_an_attribute,
    change_an_operator,
    swap_operands,
    rewire_to_the_input,
    insert_a_node,
    remove_a_node,
]


def named_in(changes):
    marked = ([*change.removed, *change.added, *(old for old, _ in change.changed)] for change in changes)
    return {node.name for found in marked for node in found}


def shuffled(model, seed):
    for body in bodies(model):
        body.node.sort(key=lambda node: random.Random(f"{seed} {node.name}").random())
    return model


@pytest.mark.parametrize("modules", [True, False], ids=["with modules", "bare"])
@pytest.mark.parametrize("edit", EDITS)
def test_one_edit_is_one_entry_that_marks_only_its_node(edit, modules):
    before = transformer(modules=modules)
    for seed in SEEDS:
        after = copy.deepcopy(before)
        edited = edit(after, random.Random(seed))
        diff = diff_of(before, shuffled(after, seed))
        assert [group.count for group in diff.groups] == [1], f"seed {seed}: {diff}"
        assert named_in(diff.groups[0].changes) == edited, f"seed {seed}: {diff}"


@pytest.mark.parametrize("edit", EDITS)
def test_names_and_order_do_not_change_what_is_said(edit):
    before = transformer()
    for seed in range(5):
        after = copy.deepcopy(before)
        edit(after, random.Random(seed))
        plain, hidden = diff_of(before, after), diff_of(disguised(before, seed), disguised(after, seed + 1))
        assert [group.summary for group in plain.groups] == [group.summary for group in hidden.groups]


@pytest.mark.parametrize("modules", [True, False], ids=["with modules", "bare"])
def test_no_edit_hides_among_others(modules):
    before = transformer(range(6), modules=modules)
    for seed in SEEDS:
        after, chance = copy.deepcopy(before), random.Random(seed)
        edited = set().union(*(edit(after, chance) for edit in chance.sample(EDITS, 5)))
        diff = diff_of(before, shuffled(after, seed))
        assert edited <= named_in(diff.changes), f"seed {seed}: {diff}"
        assert len(diff.changes) <= 7, f"seed {seed}: {diff}"


def test_two_weights_that_trade_places_mark_their_two_readers():
    before = transformer()
    for seed in SEEDS:
        after = copy.deepcopy(before)
        square = [found for found in tensors(after) if len(found[0].dims) == 2]
        (first, first_readers), (second, second_readers) = random.Random(seed).sample(square, 2)
        first.raw_data, second.raw_data = second.raw_data, first.raw_data
        diff = diff_of(before, after)
        assert named_in(diff.changes) == first_readers | second_readers, f"seed {seed}: {diff}"
        assert {change.summary for change in diff.changes} == {"MatMul: weight changed"}


def test_a_graph_full_of_twins_equals_its_disguise():
    for seed in range(150):
        assert not diff_of(tangle(seed), disguised(tangle(seed), seed)), f"seed {seed}"


def formula(model):
    """The output's whole expression as one hash: an independent judge of whether an edit changed anything."""
    terms = {tensor.name: hash(tensor.raw_data) for tensor in model.graph.initializer} | {"x": 0}
    for node in model.graph.node:
        terms[node.output[0]] = hash((node.op_type, *(terms[name] for name in node.input)))
    return terms["y"]


def test_among_twins_every_rewiring_that_changes_the_formula_is_seen():
    changed = 0
    for seed in range(150):
        before, after, chance = tangle(seed), tangle(seed), random.Random(seed)
        index = chance.randrange(1, len(after.graph.node))
        after.graph.node[index].input[0] = after.graph.node[chance.randrange(index)].output[0]
        if formula(before) != formula(after):
            changed += 1
            assert diff_of(before, disguised(after, seed)).groups, f"seed {seed}"
    assert changed > 20
