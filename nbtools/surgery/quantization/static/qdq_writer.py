"""Rewrite node units in QDQ form: each input comes from a `DequantizeLinear`, each output goes to a `QuantizeLinear`.

The output of a quantized unit keeps its name, on the `DequantizeLinear` after it, where blame and locate find it.
"""

from __future__ import annotations

from collections.abc import Container, Hashable, Mapping
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from nbtools.graph.analysis.linear_layers import get_array
from nbtools.graph.provenance import MODULE, home_of
from nbtools.graph.values import constant_of, dims_of, name_of
from nbtools.surgery.builder import FLOAT, annotate_value
from nbtools.surgery.draft import Draft
from nbtools.surgery.fusions.fold_batch_norms import get_output_axis
from nbtools.surgery.quantization.static.histograms import LEVELS, Grid
from nbtools.surgery.quantization.static.int8_weights import (
    Int8Weight,
    find_smallest_scales,
    measure_output_shift,
    quantize_bias,
    quantize_weight,
)
from nbtools.surgery.quantization.static.node_units import NodeUnit

_FIRST_OPSET_WITH_ALLOWZERO = 14


class QdqWriter:
    """Rewrites the units of one draft, which have to come in the graph's order.

    `grids` holds every activation that is to be quantized, by name, and `input_means` the mean of each input channel
    of the layers whose biases can be corrected.
    """

    def __init__(self, draft: Draft, grids: Mapping[str, Grid], input_means: Mapping[ir.Node, np.ndarray]) -> None:
        self._input_means = input_means
        self._draft = draft
        self._grids = grids
        self._dequantized: dict[str, ir.Value] = {}
        self._parameters: dict[Grid, tuple[ir.Value, ir.Value]] = {}
        self._weights: dict[Hashable, tuple[ir.Value, ir.Value, ir.Value]] = {}

    def write_unit(self, unit: NodeUnit) -> None:
        """Quantize the unit's inputs, its parameters, and those of its outputs that have a grid."""
        node = unit.node
        inputs = list(filter(None, node.inputs[: len(unit.inputs)]))
        for index, value in enumerate(inputs):
            node.replace_input_with(index, self._dequantize_input(value, node))
        result = self._write_layer(unit, inputs[0]) if unit.weight else None
        for index, output in enumerate(unit.outputs):
            if output.name in self._grids:
                self._quantize_output(unit, output, result or node.outputs[index])
            elif result is not None and unit.bias_add:
                self._draft.replace(unit.bias_add.outputs[0], result)

    def write_weights_only(self, unit: NodeUnit) -> None:
        """Have a layer read an int8 weight, and compute in floating point."""
        node, (_, shift) = unit.node, self._write_weight(unit)
        if node not in self._input_means:
            return
        bias = self._draft.constant(f"{_name_bias(unit)}_corrected", _read_bias(unit) - shift)
        if unit.bias_add:
            unit.bias_add.replace_input_with(unit.bias_add.inputs.index(unit.bias), bias)
        elif node.op_type == "MatMul":
            product = node.outputs[0]
            corrected = self._draft.builder.op("Add", product, bias, at=node)
            self._take_over(product, annotate_value(corrected, FLOAT, dims_of(product)), [corrected.producer()])
        else:
            node.resize_inputs(3)
            node.replace_input_with(2, bias)

    def _write_weight(self, unit: NodeUnit, smallest_scales: np.ndarray | float = 0.0) -> tuple[np.ndarray, np.ndarray]:
        """Have the layer read its weight in int8. Return the scales, and how far that moves each output channel."""
        assert unit.weight is not None
        node, array, op = unit.node, get_array(unit.weight.value), partial(self._draft.builder.op, at=unit.node)
        axis = get_output_axis(node)
        is_depthwise = node.op_type == "Conv" and array.shape[:2] == (node.attributes.get_int("group", 1), 1)
        weight = quantize_weight(array, axis ^ unit.weight.is_transposed, smallest_scales, is_depthwise)
        integers, scales, zero_points = self._store_weight(unit.weight.value, weight)
        if unit.weight.is_transposed:
            # Runtimes fold this on loading, and the file holds a tied weight once.
            integers = op("Transpose", integers, perm=[1, 0])
        dequantized = op("DequantizeLinear", integers, scales, zero_points, axis=axis)
        node.replace_input_with(
            1, annotate_value(dequantized, FLOAT, array.shape[:: 1 - 2 * unit.weight.is_transposed])
        )
        means = self._input_means.get(node)
        return weight.scales, np.zeros((), np.float32) if means is None else measure_output_shift(array, weight, means)

    def write_lookup(self, gather: ir.Node, table: ir.Value) -> None:
        """Gather int8 rows and scale only those. A `DequantizeLinear` before it would expand the table on every run."""
        op = partial(self._draft.builder.op, at=gather)
        integers, scales, _ = self._store_weight(table, quantize_weight(get_array(table), axis=0))
        indices = gather.inputs[1]
        rows = op("Cast", op("Gather", integers, indices), to=FLOAT)
        row_scales = op("Gather", op("Reshape", scales, np.array([-1, 1])), indices)
        self._draft.replace(gather.outputs[0], op("Mul", rows, row_scales))

    def guard_float_layer(self, node: ir.Node) -> None:
        """Keep ONNX Runtime from quantizing the weight of a float layer, as it does between a DQ and a Q node."""
        x = node.inputs[0]
        if x is not None and x.name in self._grids:
            copy = self._draft.builder.op("Sum", x, at=node)
            node.replace_input_with(0, annotate_value(copy, FLOAT, dims_of(x)))

    def _write_layer(self, unit: NodeUnit, x: ir.Value) -> ir.Value:
        """Quantize the weight and the bias of a layer that read `x`, and return its result before its activation."""
        node, input_grid = unit.node, self._grids[name_of(x)]
        if unit.bias is None and (node.op_type == "MatMul" or node not in self._input_means):
            self._write_weight(unit)
            return node.outputs[0]
        groups = node.attributes.get_int("group", 1) if node.op_type == "ConvTranspose" else 1
        # The groups of a transposed convolution share their scales, since its weight has no axis for them.
        smallest = find_smallest_scales(_read_bias(unit), input_grid.scale).reshape(groups, -1).max(axis=0)
        weight_scales, shift = self._write_weight(unit, smallest)
        integers, scales = quantize_bias(_read_bias(unit) - shift, input_grid.scale, np.tile(weight_scales, groups))
        stem = _name_bias(unit)
        stored = self._draft.constant(f"{stem}_int32", integers), self._draft.constant(f"{stem}_scales", scales)
        dequantized = self._draft.builder.op("DequantizeLinear", *stored, at=node, axis=0)
        annotate_value(dequantized, FLOAT, integers.shape)
        if unit.bias_add:
            return self._write_gemm(unit, x, dequantized)
        node.resize_inputs(3)
        node.replace_input_with(2, dequantized)
        return node.outputs[0]

    def _write_gemm(self, unit: NodeUnit, x: ir.Value, bias: ir.Value) -> ir.Value:
        """Replace a `MatMul` and its `Add` with a `Gemm`, which alone takes an int32 bias, and only matrices."""
        matmul, op = unit.node, partial(self._draft.builder.op, at=unit.node)
        rounded, weight = matmul.inputs
        if len(dims_of(x) or []) == 2:
            return self._take_name(op("Gemm", rounded, weight, bias), matmul)
        assert weight is not None
        assert weight.shape is not None
        depth, width = weight.shape.numpy()
        rows = self._round_trip(op("Reshape", rounded, np.array([-1, depth])), self._grids[name_of(x)], matmul)
        product = self._take_name(op("Gemm", rows, weight, bias), matmul)
        if output_grid := self._grids.get(name_of(unit.outputs[0])):
            product = self._round_trip(product, output_grid, matmul)
        leading = op("Slice", op("Shape", x), np.array([0]), np.array([-1]))
        attributes: dict[str, Any] = {"allowzero": 1} if self._draft.opset >= _FIRST_OPSET_WITH_ALLOWZERO else {}
        return op("Reshape", product, op("Concat", leading, np.array([width]), axis=0), **attributes)

    def _take_name(self, result: ir.Value, replaced: ir.Node) -> ir.Value:
        """Name the node of `result` after `replaced`. In a file without modules, users know a layer by that name."""
        if (node := result.producer()) is not None and replaced.name:
            node.name, replaced.name = replaced.name, node.name
        return result

    def _dequantize_input(self, value: ir.Value, node: ir.Node) -> ir.Value:
        if constant_of(value) is not None:
            return self._dequantize_constant(value, node)
        if (name := name_of(value)) not in self._dequantized:
            # Other readers keep the float value.
            self._dequantized[name] = self._round_trip(value, self._grids[name], node)
        return self._dequantized[name]

    def _dequantize_constant(self, value: ir.Value, at: ir.Node) -> ir.Value:
        array = get_array(value)
        grid = Grid.covering(float(array.min(initial=0)), float(array.max(initial=0)))
        integers = np.clip(np.rint(array / grid.scale) + grid.zero_point, 0, LEVELS).astype(np.uint8)
        stored = self._draft.builder.constant(integers, f"{name_of(value)}_uint8")
        dequantized = self._draft.builder.op("DequantizeLinear", stored, *self._store_grid(grid, value), at=at)
        return annotate_value(dequantized, FLOAT, array.shape)

    def _quantize_output(self, unit: NodeUnit, output: ir.Value, result: ir.Value) -> None:
        """Give the readers of `output` the rounded `result`, which is that output or what precedes its activation."""
        name = name_of(output)
        result.type, result.shape = output.type, output.shape
        rounded = self._dequantized[name] = self._round_trip(result, self._grids[name], unit.node)
        if result is not output:
            # Under its old name, blame would take it for a place where the layer can be cut in two.
            result.name = self._draft.builder.fresh(f"{name}_float")
        dequantize = rounded.producer()
        self._take_over(output, rounded, dequantize.predecessors() if dequantize else ())

    def _take_over(self, old: ir.Value, new: ir.Value, new_nodes: Container[ir.Node | None]) -> None:
        """Give `new` the name and the readers of `old`, but for the `new_nodes` that compute it from `old`."""
        name, new.metadata_props[MODULE] = name_of(old), home_of(old)
        old.name = self._draft.builder.fresh(f"{name}_float")
        new.name = name
        for reader, index in list(old.uses()):
            if reader not in new_nodes:
                reader.replace_input_with(index, new)
        for index, each in enumerate(self._draft.graph.outputs):
            if each is old:
                self._draft.graph.outputs[index] = new

    def _round_trip(self, value: ir.Value, grid: Grid, at: ir.Node) -> ir.Value:
        """Quantize `value` and dequantize it again."""
        op, parameters = partial(self._draft.builder.op, at=at), self._store_grid(grid, value)
        integers = annotate_value(op("QuantizeLinear", value, *parameters), ir.DataType.UINT8, dims_of(value))
        return annotate_value(op("DequantizeLinear", integers, *parameters), FLOAT, dims_of(value))

    def _store_grid(self, grid: Grid, value: ir.Value) -> tuple[ir.Value, ir.Value]:
        if grid not in self._parameters:
            scale = self._draft.constant(f"{name_of(value)}_scale", np.float32(grid.scale))
            zero_point = self._draft.constant(f"{name_of(value)}_zero_point", np.uint8(grid.zero_point))
            self._parameters[grid] = scale, zero_point
        return self._parameters[grid]

    def _store_weight(self, original: ir.Value, weight: Int8Weight) -> tuple[ir.Value, ir.Value, ir.Value]:
        """Store the integers, scales and zero points, once for all readers that round the weight in the same way."""
        key = original, weight.axis, weight.scales.tobytes()
        if key not in self._weights:
            stem, constant = name_of(original), self._draft.constant
            self._weights[key] = (
                constant(f"{stem}_int8", ir.Tensor(weight.integers)),
                constant(f"{stem}_scales", weight.scales),
                self._draft.builder.constant(np.zeros(len(weight.scales), np.int8), "zero_points"),
            )
        return self._weights[key]


def _read_bias(unit: NodeUnit) -> np.ndarray:
    return np.zeros((), np.float32) if unit.bias is None else get_array(unit.bias).reshape(-1)


def _name_bias(unit: NodeUnit) -> str:
    assert unit.weight is not None
    return name_of(unit.bias) if unit.bias else f"{name_of(unit.weight.value).removesuffix('.weight')}.bias"
