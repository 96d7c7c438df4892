"""The attention weights of a node, also of a fused kernel that never returns them.

An attention's output is its weights times its values. So with one-hot vectors for values, the kernel itself returns
the weights, a head's size of keys at a time, with whatever rotary embedding, window, mask or sink it applies.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from nbtools.base import progress
from nbtools.base.errors import Error
from nbtools.base.memory import check_memory
from nbtools.graph.analysis.attention import find_attention_operands
from nbtools.graph.numbers.attention import (
    AttentionSizes,
    get_input,
    has_projection,
    is_fused_attention,
    measure_attention,
)
from nbtools.runtime.recording.graph_run import GraphRun
from nbtools.runtime.recording.segments import UnfusedRunner, build_model

Inputs = dict[int, np.ndarray]

_AFTER_SOFTMAX = 3
_BIAS_INPUTS = {"MultiHeadAttention": 3, "DecoderMaskedMultiHeadAttention": 10}


def is_attention(node: ir.Node) -> bool:
    """Tell whether `node` is a fused attention, or the softmax of a spelled-out one."""
    return is_fused_attention(node) or (node.op_type == "Softmax" and find_attention_operands(node) is not None)


def compute_attention_weights(run: GraphRun, node: ir.Node) -> np.ndarray:
    """Compute the weights as (batch, head, query, key). A softmax gives them in its own shape."""
    if node.op_type == "Softmax":
        return np.asarray(run.fetch(node.outputs[0]))
    if node.op_type == "QAttention" or node.attributes.get_string("v_quant_type", "NONE") != "NONE":
        raise Error(f"This {node.op_type} has quantized values, which hide its weights. Inspect the float model.")
    sizes = measure_attention(node, run)
    needed = 8 * sizes.rows * sizes.heads * sizes.queries * sizes.keys
    check_memory(needed, "Computing these attention weights", "Inspect a shorter input.")
    inputs = {index: run.fetch(value) for index, value in enumerate(node.inputs) if value is not None}
    if not node.domain:
        return _Kernel(run, node, inputs, 4, qk_matmul_output_mode=_AFTER_SOFTMAX).run(inputs)[-1]
    pieces, kernel = [], None
    for start in range(0, sizes.keys, sizes.value_size):
        progress.report("computing attention weights")
        probe = _insert_one_hot_values(node, inputs, sizes, start)
        kernel = kernel or _Kernel(run, node, probe, len(node.outputs))
        pieces.append(kernel.run(probe)[0].reshape(sizes.rows, sizes.queries, sizes.heads, -1))
    return np.concatenate(pieces, axis=-1)[..., : sizes.keys].swapaxes(1, 2)


class _Kernel:
    """One node alone in a session."""

    def __init__(self, run: GraphRun, node: ir.Node, inputs: Inputs, output_count: int, **attributes: Any) -> None:
        fed = {
            index: ir.Value(name=f"input {index}", type=ir.TensorType(ir.DataType.from_numpy(array.dtype)))
            for index, array in inputs.items()
        }
        is_wanted = [*(bool(value.name) for value in node.outputs), *[False] * output_count][:output_count]
        is_wanted[-1] |= bool(attributes)
        outputs = [ir.Value(name=f"output {index}" if wanted else "") for index, wanted in enumerate(is_wanted)]
        arguments = list(map(fed.get, range(len(node.inputs))))
        alone = ir.node(node.op_type, arguments, {**node.attributes, **attributes}, domain=node.domain, outputs=outputs)
        model = build_model(run.model, list(fed.values()), [value for value in outputs if value.name], [alone])
        self._runner = UnfusedRunner(model, run.plan.runtime_options, run.part)

    def run(self, inputs: Inputs) -> list[np.ndarray]:
        return list(self._runner.run({f"input {index}": array for index, array in inputs.items()}).values())


def _insert_one_hot_values(node: ir.Node, inputs: Inputs, sizes: AttentionSizes, start: int) -> Inputs:
    """Replace the new and the cached values, so that key `start + i` has the `i`-th unit vector, and others zeros."""

    def encode(positions: np.ndarray) -> np.ndarray:
        return np.asarray(positions[..., None] - start == np.arange(sizes.value_size), inputs[0].dtype)

    def encode_new(count: int, heads: int) -> np.ndarray:
        return np.tile(encode(sizes.past[:, None] + np.arange(count)), heads)

    probe, width = dict(inputs), sizes.heads * sizes.value_size
    if has_projection(node):
        # The unit vectors join the input as further features, which the projection passes on as the values.
        passing = np.zeros((sizes.value_size, inputs[1].shape[1]), inputs[1].dtype)
        passing[:, -width:] = np.tile(np.eye(sizes.value_size), sizes.heads)
        probe[0] = np.concatenate([inputs[0], encode_new(sizes.queries, 1)], axis=-1)
        probe[1] = np.concatenate([_replace_last(inputs[1], width, 0), passing])
    elif get_input(node, 2) is None:
        heads = node.attributes.get_int("kv_num_heads") or sizes.heads
        probe[0] = _replace_last(inputs[0], heads * sizes.value_size, encode_new(sizes.queries, heads))
    elif inputs[2].ndim == 4:
        probe[2] = np.broadcast_to(encode_new(inputs[2].shape[2], 1)[:, None], inputs[2].shape).copy()
    else:
        probe[2] = encode_new(inputs[2].shape[1], inputs[2].shape[2] // sizes.value_size)
    if (bias := 2 if has_projection(node) else _BIAS_INPUTS.get(node.op_type)) in inputs:
        probe[bias] = _replace_last(inputs[bias], width, 0)
    if sizes.past_input is not None:
        cached = probe[sizes.past_input] = inputs[sizes.past_input].copy()
        # With a projection, the cache stacks the keys on the values.
        (cached[1] if has_projection(node) else cached)[...] = encode(np.arange(cached.shape[-2]))
    return probe


def _replace_last(array: np.ndarray, count: int, new: np.ndarray | int) -> np.ndarray:
    changed = array.copy()
    changed[..., -count:] = new
    return changed
