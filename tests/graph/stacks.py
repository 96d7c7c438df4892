"""Small graphs in the shape of a decoder, for the tests of views."""

import numpy as np
import onnx_ir as ir

from nbtools.graph import provenance

WIDTH = 16


def stack(blocks=3, *, fused=False, modules=True):
    """An embedding, `blocks` blocks that each read the mask and a cache, and a head. `fused` has one-node GELUs."""
    tape, random = ir.tape.Tape(), np.random.default_rng(0)
    inputs, outputs = [], []

    def typed(value):
        value.type, value.shape = ir.TensorType(ir.DataType.FLOAT), ir.Shape(["batch", WIDTH])
        return value

    def given(name):
        inputs.append(typed(ir.Value(name=name)))
        return inputs[-1]

    def weight(name):
        return tape.initializer(ir.tensor(random.normal(size=(WIDTH, WIDTH)).astype(np.float32), name=name))

    def op(name, op_type, *operands, **spec):
        module = name.rpartition(":")[0]
        metadata = {provenance.MODULE: module, provenance.SOURCE: f"toy/modeling.py:7: {op_type.lower()}(x)", **spec}
        value = tape.op(op_type, operands, name=name, metadata_props=metadata if modules else None)
        value.name = f"{name}_out"
        return typed(value)

    hidden, mask = op("embed:project", "MatMul", given("x"), weight("embed.weight")), op(":mask", "Neg", given("mask"))
    for index in range(blocks):
        block = f"model.h.{index}"
        keys = op(f"{block}.attn:keys", "Add", hidden, given(f"past.{index}"))
        outputs.append(keys := op(f"{block}.attn:present", "Identity", keys))
        outputs[-1].name = f"present.{index}"
        scores = op(f"{block}.attn:softmax", "Softmax", op(f"{block}.attn:masked", "Add", keys, mask))
        up = op(f"{block}.mlp.fc:up", "MatMul", scores, weight(f"{block}.mlp.fc.weight"))
        if fused:
            active = op(f"{block}.mlp.act:gelu", "Gelu", up, **{provenance.STEP: "fuse_activations"})
        else:
            curve = op(f"{block}.mlp.act:tanh", "Tanh", op(f"{block}.mlp.act:erf", "Erf", up))
            active = op(f"{block}.mlp.act:gate", "Mul", up, curve)
        hidden = op(f"{block}:residual", "Sum", hidden, active)
    outputs.insert(0, op("head:project", "MatMul", hidden, weight("head.weight")))
    graph = ir.Graph(inputs, outputs, nodes=tape.nodes, initializers=tape.initializers, opset_imports={"": 23})
    return ir.Model(graph, ir_version=10)


def node_named(model, name):
    return next(node for node in model.graph.all_nodes() if node.name == name)


def marked_up(text):
    """`stack(2)` with `text` wherever a file can carry text: names, modules, source lines and doc strings."""
    model = stack(2)
    model.doc_string = model.graph.doc_string = model.producer_name = model.graph.name = text
    model.graph.inputs[0].name = text
    head = node_named(model, "head:project")
    head.name = head.doc_string = head.op_type = text
    head.attributes[text] = ir.AttrString(text, text)
    head.metadata_props.update({provenance.MODULE: text, provenance.SOURCE: text, provenance.STEP: text})
    return model


def branching():
    """An `If` whose branches read an outer value, and one of which calls a function."""
    return ir.from_onnx_text("""
        <ir_version: 10, opset_import: ["": 23, "local": 1]>
        branching (bool flag, float[4] x) => (float[4] y) {
            [outer] positive = Abs(x)
            [choice] y = If(flag) <
                then_branch = yes () => (float[4] a) { [root] r = Sqrt(positive) [call] a = local.Twice(r) },
                else_branch = no () => (float[4] b) { [negate] b = Neg(positive) }
            >
        }
        <domain: "local", opset_import: ["": 23]>
        Twice (v) => (w) { [double] w = Add(v, v) }
    """)
