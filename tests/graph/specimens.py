"""Graphs to compare, built as protos so that a test can edit them without the code under test."""

import copy
import random

import numpy as np
import onnx
import onnx_ir as ir
from onnx import TensorProto, helper, numpy_helper

from nbtools.graph.diff import compare
from nbtools.graph.provenance import MODULE

WIDTH = 24


class Builder:
    """Appends nodes to one graph. An array among the inputs becomes an initializer, or a `Constant` if `inline`."""

    def __init__(self, prefix="v", *, inline=False):
        self.prefix, self.inline, self.module = prefix, inline, None
        self.nodes, self.initializers = [], []

    def __call__(self, op, *inputs, **attributes):
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        name = f"{self.prefix}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, names, [name], f"node_{name}", **attributes))
        if self.module is not None:
            helper.set_metadata_props(self.nodes[-1], {MODULE: self.module})
        return name

    def constant(self, array):
        tensor = numpy_helper.from_array(np.asarray(array), f"{self.prefix}_weight{len(self.initializers)}")
        if self.inline:
            return self("Constant", value=tensor)
        self.initializers.append(tensor)
        return tensor.name

    def graph(self, inputs, outputs):
        ports = (
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", WIDTH]) for name in names]
            for names in (inputs, outputs)
        )
        return helper.make_graph(self.nodes, self.prefix, *ports, self.initializers)

    def model(self, result, inputs=("x",), functions=()):
        next(node for node in self.nodes if node.output[0] == result).output[0] = "y"
        opsets = [helper.make_opsetid("", 20), helper.make_opsetid("local", 1)]
        return helper.make_model(self.graph(inputs, ["y"]), opset_imports=opsets, functions=functions, ir_version=10)


def gelu(op, x):
    cubic = op("Mul", op("Pow", x, np.float32(3)), np.float32(0.044715))
    inner = op("Tanh", op("Mul", op("Add", x, cubic), np.float32(0.79788)))
    return op("Mul", op("Mul", x, np.float32(0.5)), op("Add", inner, np.float32(1)))


def fast_gelu(op, x):
    return op("FastGelu", x, domain="com.microsoft")


def transformer(blocks=range(4), *, activation=gelu, modules=True, fuse_norms=False):
    """Residual blocks with shape computations, then a function call and an `If` with a `Loop` in it."""
    op, x = Builder(), "x"
    rows = op("Gather", op("Shape", x), np.int64(0))
    update = op("Relu", x)
    for block in blocks:
        x, update = _block(op, x, update, rows, block, activation, modules, fuse_norms)
    op.module = None
    x = op("Gate", op("Sub", x, update), domain="local", slope=0.3)
    return op.model(_branches(op, x), functions=[_gate()])


def _block(op, x, update, rows, index, activation, modules, fuse_norms):
    generator = np.random.default_rng(index)

    def weight(*shape):
        return generator.normal(size=shape).astype(np.float32)

    def enter(module):
        op.module = f"h.{index}.{module}" if modules else None

    enter("norm")
    if fuse_norms:
        normed = op("SkipLayerNormalization", x, update, weight(WIDTH), domain="com.microsoft")
        op.nodes[-1].output.extend(["", "", x := f"sum{index}"])
    else:
        op.module = "h" if modules else None
        x = op("Add", x, update)
        enter("norm")
        normed = op("LayerNormalization", x, weight(WIDTH), epsilon=1e-6)
    enter("attn.query")
    query = op("MatMul", normed, weight(WIDTH, WIDTH))
    enter("attn.key")
    key = op("MatMul", normed, weight(WIDTH, WIDTH))
    enter("attn")
    scores = op("Softmax", op("MatMul", query, op("Transpose", key, perm=[1, 0])), axis=1)
    shape = op("Concat", op("Unsqueeze", rows, np.array([0])), np.array([WIDTH]), axis=0)
    mixed = op("Reshape", op("MatMul", scores, normed), shape)
    enter("act")
    active = activation(op, mixed)
    enter("out")
    return x, op("MatMul", active, weight(WIDTH, WIDTH))


def _gate():
    op = Builder("f", inline=True)
    leaky = op("LeakyRelu", "given")
    op.nodes[-1].attribute.append(helper.make_attribute_ref("alpha", onnx.AttributeProto.FLOAT, ref_attr_name="slope"))
    result = op("Div", op("Mul", leaky, np.float32(1.5)), op("Exp", op("Elu", "given", alpha=0.7)))
    return helper.make_function(
        "local", "Gate", ["given"], [result], op.nodes, [helper.make_opsetid("", 20)], ["slope"]
    )


def _branches(op, x):
    body, then, otherwise = Builder("b"), Builder("t"), Builder("e")
    step = body("Sub", body("MatMul", "carried", np.eye(WIDTH, dtype=np.float32)), x)
    loop = body.graph(["turn", "going", "carried"], [body("Identity", "going"), step])
    looped = then("Loop", np.int64(3), "", then("Selu", x, gamma=1.2), body=loop)
    other = otherwise("Div", otherwise("Softplus", x), np.float32(4))
    positive = op("Greater", op("ReduceMax", x, keepdims=0), np.float32(0))
    return op("If", positive, then_branch=then.graph([], [looped]), else_branch=otherwise.graph([], [other]))


def tangle(seed, size=60):
    """A random graph of so few operators and constants that it is full of twins, and of nodes that nothing reads."""
    chance, op, values = random.Random(seed), Builder(), ["x"]
    for _ in range(size):
        first, second = chance.choices(values[-6:], k=2)
        forms = [("Relu", first), ("Neg", first), ("Sub", first, second), ("Mul", first, np.float32(2))]
        values.append(op(*chance.choice(forms)))
    return op.model(values[-1])


def bodies(model):
    """The main graph, the functions and all subgraphs."""
    found = [model.graph, *model.functions]
    for body in found:
        found += [attribute.g for node in body.node for attribute in node.attribute if attribute.HasField("g")]
    return found


def nodes(model, op_type=None):
    return [node for body in bodies(model) for node in body.node if op_type in (None, node.op_type)]


def disguised(model, seed=0):
    """The same model in another node order, with other names for everything but its inputs and outputs."""
    model, chance = copy.deepcopy(model), random.Random(seed)
    names = {"": ""} | {port.name: port.name for port in (*model.graph.input, *model.graph.output)}

    def rename(name):
        return names.setdefault(name, f"n{chance.getrandbits(64)}")

    for body in bodies(model):
        for holder in (*body.node, body) if isinstance(body, onnx.FunctionProto) else body.node:
            holder.input[:], holder.output[:] = list(map(rename, holder.input)), list(map(rename, holder.output))
        ports = () if isinstance(body, onnx.FunctionProto) else (*body.input, *body.output, *body.initializer)
        for named in (*body.node, *ports):
            named.name = rename(named.name)
        body.node.sort(key=lambda node: node.name)
    return model


def diff_of(before, after):
    return compare({"model": ir.from_proto(before)}, {"model": ir.from_proto(after)})


def story(before, after):
    return [str(group) for group in diff_of(before, after).groups]


def parsed(body, signature="(float[2] x) => (float[2] y)", opset=20):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]> main {signature} {body}')
