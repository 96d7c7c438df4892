"""Checks that run after a surgery: that its graphs are as valid as before, and that nobody can mutate its weights.

There are three checks: `onnx.checker`, the strict shape inference of its `full_check`, and loading in ONNX Runtime.
A graph is held to each one that it passed before the surgery, so a file that was never quite valid can still be edited.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable
from enum import StrEnum

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from nbtools.base import progress
from nbtools.base.errors import Error, explain_errors
from nbtools.base.mapped_arrays import is_mapped
from nbtools.base.wording import format_count
from nbtools.bundle.bundle import Bundle
from nbtools.graph.analysis.dtypes import fill_in_dtypes
from nbtools.graph.io.protos import drop_stale_training_info
from nbtools.graph.io.weightless import serialize_without_weights
from nbtools.graph.provenance import module_of, source_of
from nbtools.graph.snapshot import values_of
from nbtools.graph.weights import graphs_of
from nbtools.runtime.runner import Runner, RuntimeOptions
from nbtools.surgery.definition import Surgery
from nbtools.surgery.draft import Draft
from nbtools.surgery.shaping import declare_from_a_run, infer_model_shapes, lacks_declaration

_ONLY_FATAL_LOGS = 4
# A surgery writes this only when asked for it by name, for a GPU.
_GPU_ONLY_OPERATOR = "Could not find an implementation for DecoderMaskedSelfAttention"
_STALE_DECLARATION = re.compile(r"node name: (.*?)\): \[\w+\] Inferred (?:shape and existing|elem type differs)")
_ERROR_PREFIX = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : |\[\w+InferenceError\] |Inference error\(s\): ")
_MAX_REMEMBERED = 4096
_MAX_REASON_LENGTH = 500


class _Check(StrEnum):
    """A check, as the start of a sentence on its failure."""

    CHECKER = "onnx.checker rejects"
    INFERENCE = "Types or shapes clash in"
    RUNTIME = "ONNX Runtime cannot load"


# By the digest of a serialized graph. Many surgeries change nothing, or only the values of weights.
_known_faults: dict[tuple[bytes, _Check], str] = {}


def copy_new_weights(draft: Draft) -> None:
    """Copy each array that the surgery added and that its author could still write into."""
    stored = (value.const_value for model in draft.bundle.values() for value in values_of(model))
    known = {id(getattr(tensor, "raw", tensor)) for tensor in stored}
    for value in (value for graph in graphs_of(draft.model) for value in graph.initializers.values()):
        tensor = value.const_value
        raw = getattr(tensor, "raw", tensor)
        is_frozen = isinstance(raw, np.ndarray) and (raw.base is None or is_mapped(raw)) and not raw.flags.writeable
        if tensor is not None and id(raw) not in known and not is_frozen and tensor.dtype != ir.DataType.STRING:
            value.const_value = ir.Tensor(np.array(tensor.numpy(), order="C"), tensor.dtype, name=value.name)


def validate_result(surgery: Surgery, before: Bundle, after: Bundle, may_fail_to_load: bool) -> list[str]:
    """Raise if a graph of `after` fails a check that `before` passes, and return notes for the step.

    On the way this completes the types and shapes that the new graphs declare, and removes those that no longer hold.
    """
    unchanged, notes = {*map(id, before.values()), *map(id, before.inside.values())}, []
    checks = [_Check.CHECKER, _Check.RUNTIME] if may_fail_to_load else list(_Check)
    for part, model in ((part, model) for part, model in after.items() if id(model) not in unchanged):
        progress.report(f"checking the {part}")
        if lost := drop_stale_training_info(model):
            notes.append(f"The {part}'s training_info is dropped: it refers to {lost!r}, which this step removed.")
        is_same_graph = part in before and (before.search is None) == (after.search is None)
        earlier = [before[part]] if is_same_graph else list(before.inside.values())
        declared = _count_declarations(model)
        with explain_errors(f"{surgery.name} leaves a {part} that is no ONNX graph", "The session is unchanged."):
            check, fault = _find_new_fault(model, earlier, checks, mends=not may_fail_to_load)
        if (removed := declared - _count_declarations(model)) > 0:
            stale = format_count(removed, "declared shape")
            notes.append(f"The {part} loses {stale} that may no longer hold. S.infer_shapes() infers them anew.")
        failure = f"{check} the {part}{_locate_error(model, fault)}: {_summarize_fault(fault)}" if fault else ""
        if check is _Check.RUNTIME and (may_fail_to_load or _GPU_ONLY_OPERATOR in fault):
            notes.append(f"After this step, {failure}")
        elif fault and (check is not _Check.RUNTIME or not _loads_with_weights(model, part)):
            can_allow = check is not _Check.CHECKER and not surgery.definition.is_built_in
            advice = " If a later step or another runtime mends this, call draft.allow_load_failure()." * can_allow
            raise Error(f"{surgery.name} leaves a broken graph. {failure} The session is unchanged.{advice}")
    return notes


def _find_new_fault(
    model: ir.Model, earlier: list[ir.Model], checks: list[_Check], mends: bool
) -> tuple[_Check | None, str]:
    """Find the first check that `model` fails and all `earlier` graphs pass, with its error message."""
    graph = serialize_without_weights(model)
    earlier_graphs: list[bytes] = []
    for check in checks:
        if not (fault := _find_fault(check, graph)):
            continue
        earlier_graphs = earlier_graphs or list(map(serialize_without_weights, earlier))
        if any(_find_fault(check, each) for each in earlier_graphs):
            continue
        while fault and mends and _mend_declarations(check, model, fault):
            graph = serialize_without_weights(model)
            fault = _find_fault(check, graph)
        if fault:
            return check, fault
    return None, ""


def _find_fault(check: _Check, graph: bytes) -> str:
    """Return the error message of one check, or "" if the graph passes."""
    key = hashlib.sha256(graph).digest(), check
    if (fault := _known_faults.get(key)) is None:
        try:
            _run_check(check, graph)
            fault = ""
        except Exception as error:
            fault = str(error) or type(error).__name__
        if len(_known_faults) >= _MAX_REMEMBERED:
            _known_faults.clear()
        _known_faults[key] = fault
    return fault


def _run_check(check: _Check, graph: bytes) -> None:
    if check is _Check.CHECKER:
        onnx.checker.check_model(graph)
    elif check is _Check.INFERENCE:
        onnx.shape_inference.infer_shapes(graph, check_type=True, strict_mode=True)
    else:
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads, options.log_severity_level = 1, _ONLY_FATAL_LOGS
        ort.InferenceSession(graph, options, providers=["CPUExecutionProvider"], enable_fallback=False)


def _loads_with_weights(model: ir.Model, part: str) -> bool:
    """Load the real graph before refusing it, since a kernel may insist that a weight be constant."""
    try:
        Runner(model, RuntimeOptions(threads=1, packs_weights=False), part)
    except Error:
        return False
    return True


def _mend_declarations(check: _Check, model: ir.Model, fault: str) -> bool:
    """Correct the declared types and shapes that `fault` is about. Return whether any changed."""
    if check is _Check.CHECKER:
        return _complete_outputs(model)
    names = set(_STALE_DECLARATION.findall(fault))
    return _forget_declarations(model, (node for node in model.graph.all_nodes() if node.name in names))


def _complete_outputs(model: ir.Model) -> bool:
    """Give each output the type and the rank that `onnx.checker` demands: by inference, or else from a run."""
    if not (incomplete := list(filter(lacks_declaration, model.graph.outputs))):
        return False
    infer_model_shapes(model)
    fill_in_dtypes(model)
    declare_from_a_run(model, incomplete)
    return not all(map(lacks_declaration, incomplete))


def _forget_declarations(model: ir.Model, nodes: Iterable[ir.Node]) -> bool:
    """Remove the type and shape of every inner value that depends on `nodes`. Return whether any had one."""
    reached, has_changed = dict.fromkeys(nodes), False
    waiting = list(reached)
    while waiting:
        node = waiting.pop()
        for value in node.outputs:
            if not value.is_graph_output() and value.type is not None:
                value.type, value.shape, has_changed = None, None, True
        waiting += (new := [each for each in node.successors() if each not in reached])
        reached |= dict.fromkeys(new)
    return has_changed


def _count_declarations(model: ir.Model) -> int:
    return sum(value.type is not None for node in model.graph.all_nodes() for value in node.outputs)


def _summarize_fault(fault: str) -> str:
    """Shorten a message to its first error. The checker names the node on a later line."""
    first, *rest = _ERROR_PREFIX.sub("", fault).strip().splitlines()
    context = [line.removeprefix("==> Context: ") for line in rest if line.startswith("==> Context: ")]
    return ". ".join(each.strip().rstrip(".") for each in (first, *context[:1]))[:_MAX_REASON_LENGTH] + "."


def _locate_error(model: ir.Model, fault: str) -> str:
    """Name the module and source location of the first node that an error message mentions."""
    nodes = {node.name: node for node in model.graph.all_nodes() if node.name and module_of(node)}
    node = next((nodes[word] for word in re.split(r"""[\s'"(),:]+""", fault) if word in nodes), None)
    return "" if node is None else f", in {module_of(node)} ({source_of(node) or node.op_type})"
