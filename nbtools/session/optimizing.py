"""The surgeries of `Session.optimize`, chosen from the graphs and the device."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Role
from nbtools.bundle.state import CacheLayout
from nbtools.session.step import Step
from nbtools.surgery import Surgery, fuse_activations, fuse_norms, fuse_recurrence, last_token_logits, pack_qkv
from nbtools.surgery.attention.multi_head_attention import multi_head_attention
from nbtools.surgery.fusions.fold_batch_norms import CONVOLUTIONS, fold_batch_norms
from nbtools.surgery.fusions.separate_norms import separate_norms
from nbtools.surgery.kv_cache.absorb_latents import absorb_latents
from nbtools.surgery.kv_cache.common import Refusal, has_group_query_cache, is_fused
from nbtools.surgery.kv_cache.group_query_attention import group_query_attention
from nbtools.surgery.kv_cache.shared_buffer import shared_buffer
from nbtools.surgery.one_pass.pooled_token_only import pooled_token_only
from nbtools.surgery.one_pass.remove_padding import remove_padding
from nbtools.tasks.task import Task

Condition = Callable[[Bundle], bool]


def choose_optimizations(
    bundle: Bundle, task: Task, device: str, preview: Callable[[Surgery, Bundle], Step]
) -> list[Step]:
    """Preview the recipe in order, and return the steps that matched something."""
    steps: list[Step] = []
    for surgery, applies in _build_recipe(task, device):
        with suppress(Refusal):
            if applies(bundle) and (step := preview(surgery, bundle)).matched:
                steps.append(step)
                bundle = step.after
    return steps


def _build_recipe(task: Task, device: str) -> list[tuple[Surgery, Condition]]:
    """List the surgeries, each with its condition. An attention kernel or cache layout that the user chose stays."""
    attention: list[tuple[Surgery, Condition]]
    if device == "cpu":
        attention = [(group_query_attention(), _has_unfused_dynamic_cache), (shared_buffer(), _can_share)]
    else:
        # CUDA's GroupQueryAttention is for half precision, and an exact recipe stays in float32.
        attention = [(multi_head_attention(), lambda bundle: _is_exported(bundle) and not _is_static(bundle))]
    # On a CPU, a pass over many tokens takes longer with SkipLayerNormalization than with its two parts.
    is_cpu_pass = task.is_single_pass and device == "cpu"
    return [
        (fold_batch_norms(), _may_have_batch_norms),
        (fuse_activations(), lambda bundle: True),
        (fuse_norms(), lambda bundle: not (is_cpu_pass and _has_layer_norms(bundle))),
        (fuse_recurrence(), lambda bundle: not bundle.inside.cache.is_attention_only),
        # In one long pass on the CPU, splitting the packed result costs what the wider product gains.
        (pack_qkv(), lambda bundle: _is_exported(bundle) and (device != "cpu" or task.can_generate)),
        (absorb_latents(), _has_unfused_dynamic_cache),
        *attention,
        (last_token_logits(optional=True), lambda bundle: task.generates_text and bundle.search is None),
        (pooled_token_only(), lambda bundle: task.is_single_pass),
        (separate_norms(), lambda bundle: is_cpu_pass),
        # Last, so that one undo brings back the numbers at the padded positions.
        (remove_padding(), lambda bundle: is_cpu_pass),
    ]


def _is_exported(bundle: Bundle) -> bool:
    """A file from another tool has no PyTorch model to be checked against, and gets only the small fusions."""
    return bundle.origin.family is not None


def _may_have_batch_norms(bundle: Bundle) -> bool:
    """A preview copies and checks every graph, which most transformers can be spared."""
    nodes = (node for model in bundle.inside.values() for node in model.graph.all_nodes())
    return any(node.op_type in (*CONVOLUTIONS, "BatchNormalization") for node in nodes)


def _has_layer_norms(bundle: Bundle) -> bool:
    return any(node.op_type == "LayerNormalization" for model in bundle.values() for node in model.graph)


def _is_static(bundle: Bundle) -> bool:
    return bundle.cache.layout == CacheLayout.STATIC


def _has_dynamic_cache(bundle: Bundle) -> bool:
    return bundle.cache.layout == CacheLayout.DYNAMIC and any(bundle.named(part, Role.PAST) for part in bundle)


def _has_unfused_dynamic_cache(bundle: Bundle) -> bool:
    graphs = bundle.inside
    return _has_dynamic_cache(graphs) and not is_fused(graphs, graphs.decoder)


def _can_share(bundle: Bundle) -> bool:
    """Whether a shared buffer keeps the model portable.

    Only `GroupQueryAttention` shares one in older ONNX Runtimes. A merged decoder is made for other programs, which
    drive its cache in their own way.
    """
    if not _has_dynamic_cache(bundle) or bundle.named(bundle.decoder, Role.BRANCH):
        return False
    return has_group_query_cache(bundle.inside)
