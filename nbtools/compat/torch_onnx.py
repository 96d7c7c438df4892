"""The internals of `torch.onnx.export` and `torch.fx` that the export's fast path uses.

Importing this file fails if torch drops one of the imported names. The export then runs without its fast path.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._export.utils import _detect_fake_mode_from_gm, _is_cia_op, _is_preservable_cia_op
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.onnx._internal.exporter import _decomp, _fx_passes, _registration
from torch.onnx._internal.fx.passes import type_promotion
from torch.utils._pytree import tree_leaves

# The exporter's steps that the fast path replaces, as patch targets.
LIST_TRANSLATIONS = (_registration.onnxscript_apis, "get_torchlib_ops")
BUILD_REGISTRY = (_registration.ONNXRegistry, "from_torchlib")
DECOMPOSE_PROGRAM = (_fx_passes, "decompose_with_registry")
PROMOTE_NODE = (type_promotion._TypePromotionInterpreter, "run_node")

get_registry = cache(_registration.ONNXRegistry.from_torchlib)
"""Return the exporter's registry of ONNX translations, which is built only once."""


def list_translations() -> list[SimpleNamespace]:
    """List onnxscript's translations as `LIST_TRANSLATIONS` does, without parsing each one's source for its domain."""
    from onnxscript.function_libs.torch_lib import ops, registration  # noqa: F401  (importing `ops` registers them)

    return [
        SimpleNamespace(qualified_name=name, function=function, is_complex=is_complex)
        for name, forms in registration.default_registry.items()
        if not name.startswith("internal::")
        for is_complex, functions in ((False, forms.overloads), (True, forms.complex))
        for function in functions
    ]


@cache
def get_decompositions(registry: Any) -> Mapping[OpOverload, Any]:
    """Return torch's decomposition for each operator that `registry` cannot translate."""
    translated = set(_decomp.get_onnx_implemented_overloads(registry))
    table: Mapping[OpOverload, Any] = _decomp.create_onnx_friendly_decomposition_table(translated)
    return table


def decompose_by_retracing(program: ExportedProgram, registry: Any) -> ExportedProgram:
    """Run the exporter's own decomposition, which traces the whole program again."""
    return _fx_passes.decompose_with_registry(program, registry)


def promote_node(interpreter: Any, node: Node) -> Any:
    """Insert the casts that one node needs, as `PROMOTE_NODE` does, but without running the node again."""
    with interpreter._set_current_node(node):
        if rule := type_promotion.get_type_promotion_rule(node, interpreter.type_promotion_table):
            interpreter._maybe_promote_node(node, rule)
    is_known = node.op == "call_function" and node.meta.get("val") is not None
    return node.meta["val"] if is_known else torch.fx.Interpreter.run_node(interpreter, node)


def copy_without_assertions(program: ExportedProgram) -> GraphModule:
    """Copy the program's graph, without the nodes that check sizes and metadata at run time."""
    return _fx_passes.remove_assertion_nodes(GraphModule(program.graph_module, copy.deepcopy(program.graph)))


def replace_graph(program: ExportedProgram, module: GraphModule) -> ExportedProgram:
    """Return a shallow copy of `program` that runs `module`, which must have the same inputs and outputs."""
    signature = copy.deepcopy(program.graph_signature)
    # The signature refers to each output by the name of its node.
    for spec, node in zip(signature.output_specs, tree_leaves(module.graph.output_node().args), strict=True):
        spec.arg = type(spec.arg)(node.name)
    result = copy.copy(program)
    result._graph_module, result._graph_signature = module, signature
    return result


@contextmanager
def use_fake_tensors(module: GraphModule) -> Iterator[None]:
    """Let operators run on the fake tensors, with symbolic shapes, that the module's nodes were traced with."""
    with _detect_fake_mode_from_gm(module), enable_python_dispatcher():
        yield


def list_storage_ids(node: Node) -> list[int]:
    """Identify the storage of each tensor that the node returns. A view has the id of its base."""
    values = tree_leaves(node.meta.get("val"))
    return [value.untyped_storage()._cdata for value in values if isinstance(value, torch.Tensor)]


def is_in_place(target: object) -> bool:
    """Check whether a node's target is an operator that writes into one of its arguments."""
    return isinstance(target, OpOverload) and target._schema.is_mutable


def may_alias(target: object) -> bool:
    """Check whether an operator is in-place, or a composite that may return its input, as `reshape` does."""
    is_composite = isinstance(target, OpOverload) and _is_cia_op(target)
    return is_in_place(target) or (is_composite and not _is_preservable_cia_op(target))


def find_out_of_place_operator(operator: OpOverload) -> OpOverload | None:
    """Find `add` for `add_`. There is none unless `operator` writes into its first argument and no other."""
    first, *others = operator._schema.arguments
    plain = getattr(getattr(torch.ops.aten, operator._opname.removesuffix("_"), None), operator._overloadname, None)
    if plain is None or is_in_place(plain) or not first.is_write or any(each.is_write for each in others):
        return None
    return plain
