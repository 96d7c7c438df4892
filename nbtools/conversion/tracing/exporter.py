"""`torch.onnx.export`, spared the work that it repeats. All contact with the exporter's private parts is here and in
`lowering.py`. The result is the same graph, and wherever a shortcut fails, the exporter takes its usual way.
"""

from __future__ import annotations

from contextlib import suppress
from functools import cache
from types import SimpleNamespace
from typing import Any

import onnx_ir as ir
import torch

from nbtools.conversion.quiet import quiet
from nbtools.patching import Patch, apply_patches


def to_onnx(program: Any, opset: int) -> ir.Model:
    with suppress(Exception), apply_patches(_shortcuts()):
        return _exported(program, opset)
    return _exported(program, opset)


def _exported(program: Any, opset: int) -> ir.Model:
    # With gradients on, attention with a learnt bias (T5's) gets another memory layout than it was traced with.
    with quiet("torch.onnx"), quiet("onnx_ir"), torch.no_grad():
        model: ir.Model = torch.onnx.export(program, opset_version=opset, optimize=False, verbose=False).model
    return model


def _translations() -> list[Any]:
    from onnxscript.function_libs.torch_lib import ops, registration  # noqa: F401  (importing `ops` registers them)

    return [
        SimpleNamespace(qualified_name=name, function=function, is_complex=is_complex)
        for name, forms in registration.default_registry.items()
        if not name.startswith("internal::")
        for is_complex, functions in ((False, forms.overloads), (True, forms.complex))
        for function in functions
    ]


@cache
def _shortcuts() -> list[Patch]:
    from torch.onnx._internal.exporter import _decomp, _fx_passes, _registration
    from torch.onnx._internal.fx.passes import type_promotion

    from nbtools.conversion.tracing.lowering import lowered

    registry_for, decompose_whole = cache(_registration.ONNXRegistry.from_torchlib), _fx_passes.decompose_with_registry

    @cache
    def decompositions(registry: Any) -> Any:
        return _decomp.create_onnx_friendly_decomposition_table(set(_decomp.get_onnx_implemented_overloads(registry)))

    def decompose(program: Any, registry: Any) -> Any:
        with suppress(Exception):
            return lowered(program, registry.is_registered, decompositions(registry))
        return decompose_whole(program, registry)

    def promote(self: Any, node: Any) -> Any:
        with self._set_current_node(node):
            if rule := type_promotion.get_type_promotion_rule(node, self.type_promotion_table):
                self._maybe_promote_node(node, rule)
        is_known = node.op == "call_function" and node.meta.get("val") is not None
        return node.meta["val"] if is_known else torch.fx.Interpreter.run_node(self, node)

    return [
        Patch((_registration.onnxscript_apis, "get_torchlib_ops"), _translations, "It parses each one for its domain."),
        Patch((_registration.ONNXRegistry, "from_torchlib"), registry_for, "The table of translations never changes."),
        Patch((_fx_passes, "decompose_with_registry"), decompose, "Most nodes need no decomposing."),
        Patch((type_promotion._TypePromotionInterpreter, "run_node"), promote, "Each node knows its result already."),
    ]
