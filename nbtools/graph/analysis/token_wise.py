"""Find the token-wise nodes: those that treat each token of a batch on its own, such as a linear layer or a norm.

Such a node gives the same numbers for any selection of the tokens, in any arrangement.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import onnx_ir as ir

from nbtools.graph.values import constant_of, dims_of, name_of

LINEAR_LAYERS = ("MatMul", "MatMulNBits", "Gemm", "FusedGemm")

_KNOWN_DOMAINS = ("", "com.microsoft")
_ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Sum", "Min", "Max", "Clip", "Where", "Neg", "Abs", "Sqrt", "Reciprocal"),
    *("Exp", "Log", "Erf", "Tanh", "Sigmoid", "Softplus", "Relu", "LeakyRelu", "Elu", "Mish", "HardSigmoid"),
    *("HardSwish", "Gelu", "FastGelu", "QuickGelu", "BiasGelu", "Cast", "Identity"),
    *("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"),
}
# These work along the attribute `axis`, which has this default.
_DEFAULT_AXES = {
    **dict.fromkeys(("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"), -1),
    # This is the default below opset 13, and the more cautious of the two.
    **dict.fromkeys(("Softmax", "LogSoftmax"), 1),
    **dict.fromkeys(("Split", "Concat", "Gather"), 0),
}
# These work along the axes in the input with this index.
_AXES_INPUTS = {
    **dict.fromkeys(("ReduceMean", "ReduceSum", "ReduceMax", "ReduceL2", "Squeeze", "Unsqueeze"), 1),
    "Slice": 3,
}


@dataclass(frozen=True)
class TokenAxes:
    """The two axes that run over tokens, each as the name or the size that the graph declares."""

    batch: int | str
    length: int | str

    @property
    def merged(self) -> tuple[int | str, ...]:
        """The ways to declare one axis with all tokens of the batch, as a `Gemm` reads them."""
        if isinstance(self.batch, int) and isinstance(self.length, int):
            return (self.batch * self.length,)
        return f"{self.batch}*{self.length}", f"{self.length}*{self.batch}"

    def count_leading(self, value: ir.Value | None) -> int:
        """Count the token axes of `value`: 2, or 1 if they are merged. It is 0 unless only fixed sizes follow them."""
        dims = (dims_of(value) if value else None) or [None]
        count = 2 if dims[:2] == [self.batch, self.length] else 1 if dims[0] in self.merged else 0
        return count if all(isinstance(size, int) for size in dims[count:]) else 0

    def get_feature_sizes(self, value: ir.Value) -> list[int]:
        """Return the sizes that follow the token axes."""
        return [size for size in (dims_of(value) or [])[self.count_leading(value) :] if isinstance(size, int)]

    def find_token_inputs(self, node: ir.Node) -> list[int]:
        """Return the indices of the inputs that hold tokens, if `node` is token-wise. Otherwise the list is empty."""
        results = [value for value in node.outputs if name_of(value)]
        leading = self.count_leading(results[0]) if results and node.domain in _KNOWN_DOMAINS else 0
        if not leading or any(self.count_leading(value) != leading for value in results) or not node.inputs:
            return []
        first, rank = node.inputs[0], len(dims_of(results[0]) or [])
        if first is not None and node.op_type == "Reshape" and self.count_leading(first):
            return [0] * (math.prod(self.get_feature_sizes(first)) == math.prod(self.get_feature_sizes(results[0])))
        if node.op_type in _ELEMENTWISE:
            return self._match_operands(node, range(len(node.inputs)), leading, rank)
        if first is None or self.count_leading(first) != leading or not self._spares_token_axes(node, leading):
            return []
        if node.op_type in ("Gemm", "FusedGemm"):
            return self._match_operands(node, range(0, len(node.inputs), 2), leading, rank)
        if node.op_type == "Concat" or node.op_type.endswith("Normalization"):
            return self._match_operands(node, range(len(node.inputs)), leading, rank)
        return [0]

    def _match_operands(self, node: ir.Node, indices: range, leading: int, rank: int) -> list[int]:
        """Each operand of a broadcast has to hold all tokens, or be the same for all of them."""
        found = []
        for index, value in ((index, value) for index in indices if (value := node.inputs[index])):
            tensor = constant_of(value)
            if (dims := dims_of(value) if tensor is None else list(tensor.shape.numpy())) is None:
                return []
            if self.count_leading(value) == leading and len(dims) == rank:
                found.append(index)
            elif any(size != 1 for size in ([1] * (rank - len(dims)) + dims)[:leading]):
                return []
        return found

    def _spares_token_axes(self, node: ir.Node, leading: int) -> bool:
        """Tell whether the node is of a known kind, and works only along axes that follow the token axes."""
        ranked = node.outputs[0] if node.op_type == "Unsqueeze" else node.inputs[0]
        rank = len((dims_of(ranked) if ranked else None) or [])
        if node.op_type in LINEAR_LAYERS:
            weight = node.inputs[1]
            is_matrix = node.op_type != "MatMul" or (weight is not None and len(dims_of(weight) or []) == 2)
            return is_matrix and rank > leading and not node.attributes.get_int("transA", 0)
        if node.op_type == "Transpose":
            return list(node.attributes.get_ints("perm", []))[:leading] == list(range(leading))
        if node.op_type in _DEFAULT_AXES:
            return node.attributes.get_int("axis", _DEFAULT_AXES[node.op_type]) % rank >= leading
        index = _AXES_INPUTS.get(node.op_type, len(node.inputs))
        axes = constant_of(node.inputs[index]) if index < len(node.inputs) else None
        return axes is not None and axes.size > 0 and bool((axes.numpy() % rank >= leading).all())
