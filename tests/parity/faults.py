"""Faults to plant in a graph, each under a surgery that promises to be exact."""

import numpy as np
import onnx_ir as ir

from nbtools import surgery as S


class Nodes:
    """Builds a condition from a graph's inputs. It compares floats, at which parity aims no test case."""

    def __init__(self, draft):
        self.draft = draft

    def __call__(self, op_type, *inputs, **attributes):
        values = [each if isinstance(each, ir.Value) else self.draft.constant("c", each) for each in inputs]
        return self.draft.add(op_type, values, beside=self.draft.graph[-1], **attributes).outputs[0]

    def input(self, *names):
        return next((value for name in names for value in self.draft.graph.inputs if name in value.name), None)

    def number(self, value):
        return self("Cast", value, to=ir.DataType.FLOAT)

    def size(self, value, axis):
        return self.number(self("Gather", self("Shape", value), np.int64(axis)))

    def least(self, value):
        return self("ReduceMin", self.number(value), keepdims=0)

    def above(self, value, limit):
        return self("Greater", value, np.float32(limit))

    def below(self, value, limit):
        return self("Less", value, np.float32(limit))

    @property
    def main(self):
        return self.input("input_codes", "decoder_input_values") or self.draft.graph.inputs[0]

    @property
    def length(self):
        return self.size(self.main, 2 if self.main.name == "input_codes" else 1)

    @property
    def mask(self):
        return self.input("encoder_attention_mask", "attention_mask")

    def has_padding_at(self, column):
        return self.below(self.least(self("Gather", self.mask, np.int64(column), axis=1)), 0.5)


def on_a_filled_cache(n):
    past = n.input("past_sequence_length")
    filled = n.size(n.input("past_key_values"), 2) if past is None else n.least(past)
    return n("And", n.above(n.length, 1.5), n.above(filled, 0.5))


CONDITIONS = {
    "batch 1": lambda n: n.below(n.size(n.main, 0), 1.5),
    "batch 3": lambda n: n("And", n.above(n.size(n.main, 0), 2.5), n.below(n.size(n.main, 0), 3.5)),
    "large batch": lambda n: n.above(n.size(n.main, 0), 16.5),
    "one token": lambda n: n("And", n.below(n.length, 1.5), n.below(n.size(n.mask, 1), 1.5)),
    "filled cache": on_a_filled_cache,
    "long text": lambda n: n.above(n.length, 250),
    "no padding": lambda n: n("And", n.above(n.least(n.mask), 0.5), n.above(n.size(n.main, 0), 1.5)),
    "left padding": lambda n: n.has_padding_at(0),
    "right padding": lambda n: n.has_padding_at(-1),
}


def negate_if(condition, part=None, output=0):
    """Negate an output of `part` where `condition`, a function of `Nodes` or the name of one, holds."""

    @S.define
    def planted(draft):
        if draft.part == (part or draft.part):
            n, value = Nodes(draft), draft.graph.outputs[output]
            sign = n("Where", CONDITIONS.get(condition, condition)(n), np.float32(-1), np.float32(1))
            negated = n("Mul", value, sign)
            name, value.name = value.name, f"{value.name}_right"
            negated.name, negated.type, negated.shape = name, value.type, value.shape
            draft.graph.outputs[output] = negated

    return planted()


def change_weight(ending, change):
    """Replace each weight whose name has this ending with `change` of a copy of it."""

    @S.define
    def planted(draft):
        for name in [name for name in draft.graph.initializers if name.endswith(ending)]:
            draft.set_weight(name, change(draft.weight(name).copy()))

    return planted()


def zero_rows(ending, rows):
    def change(table):
        table[rows] = 0
        return table

    return change_weight(ending, change)


def rename(names, negate=False):
    """With `negate`, each renamed output is also wrong."""

    @S.define(promise="interface")
    def renaming(draft):
        for value in draft.graph.inputs:
            value.name = names.get(value.name, value.name)
        for index, value in enumerate(draft.graph.outputs):
            if value.name in names and negate:
                wrong = Nodes(draft)("Neg", value)
                wrong.name, wrong.type, wrong.shape = names[value.name], value.type, value.shape
                draft.graph.outputs[index] = wrong
            else:
                value.name = names.get(value.name, value.name)

    return renaming()
