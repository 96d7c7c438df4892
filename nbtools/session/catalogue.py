"""Group the surgeries by purpose, and find those that apply to a model. A dry run decides, so none declares it."""

from __future__ import annotations

from dataclasses import dataclass

from nbtools.base.errors import Error
from nbtools.base.wording import format_count
from nbtools.bundle.bundle import Bundle
from nbtools.graph.diff import compare
from nbtools.graph.weights import weight_bytes
from nbtools.surgery.definition import SURGERIES, Definition
from nbtools.surgery.perform import Outcome, perform

_MOST_BYTES_TO_CONVERT = 20_000_000

# The commonest purpose comes first, and within each the commonest surgery.
_GROUPS = {
    "Make it faster": (
        "simplify fuse_norms fuse_activations fuse_linear pack_qkv last_token_logits fold_batch_norms fuse_recurrence "
        "pad_vocab remove_padding pooled_token_only separate_norms"
    ),
    "Make it smaller": "quantize_weights quantize_dynamic quantize_static to_float16 share_weights hoist_weights",
    "Attention and the KV cache": (
        "group_query_attention multi_head_attention shared_buffer static_cache split_prefill indirect_cache "
        "absorb_latents"
    ),
    "Fit another runtime": "fix_shapes rename cast_ports convert_opset infer_shapes",
    "Generate in one file": "generation_loop generation_op",
    "Look inside": "expose extract cut output_cross_attention",
    "Edit nodes by hand": "set_attribute set_constant remove_node insert_node rewire",
}


@dataclass(frozen=True)
class CatalogueEntry:
    """Whether one surgery applies to a model."""

    definition: Definition
    fits: bool
    remark: str
    """How much it would rewrite or, if it does not fit, why."""


def group_surgeries() -> dict[str, list[Definition]]:
    """Group every registered surgery under a heading that names its purpose. The user's own come first, by name."""
    own = sorted((each for each in SURGERIES.values() if not each.is_built_in), key=lambda each: each.name)
    built_in = {each.name: each for each in SURGERIES.values() if each.is_built_in}
    groups = {purpose: [built_in.pop(name) for name in names.split()] for purpose, names in _GROUPS.items()}
    groups = {"Your own": own, **groups, "Other": list(built_in.values())}
    return {purpose: definitions for purpose, definitions in groups.items() if definitions}


def list_surgeries() -> list[Definition]:
    """List every registered surgery, in the order of `group_surgeries`."""
    return [definition for group in group_surgeries().values() for definition in group]


def dry_run(definition: Definition, bundle: Bundle) -> CatalogueEntry:
    """Run a surgery with its defaults and discard the result. One with required parameters is assumed to apply."""
    if definition.required:
        return CatalogueEntry(definition, True, f"Needs {', '.join(definition.required)}.")
    if definition.is_built_in and definition.promise == "lossy" and weight_bytes(bundle) > _MOST_BYTES_TO_CONVERT:
        return CatalogueEntry(definition, True, "Converts every weight, so it is not tried until you preview it.")
    try:
        outcome = perform(definition(), bundle)
    except Error as error:
        return CatalogueEntry(definition, False, str(error))
    if outcome.matched:
        return CatalogueEntry(definition, True, f"Rewrites {format_count(outcome.matched, 'place')}.")
    # A user's surgery need not count its work.
    if not definition.is_built_in and compare(bundle, outcome.bundle):
        return CatalogueEntry(definition, True, "Changes the graph.")
    return CatalogueEntry(definition, False, _explain_no_match(outcome))


def _explain_no_match(outcome: Outcome) -> str:
    reasons = list(dict.fromkeys(skip.reason for skip in outcome.skipped))
    if not reasons:
        return "It changes nothing in this model."
    others = f" ({format_count(len(reasons) - 1, 'other reason')})" if reasons[1:] else ""
    return f"Nothing to do: {reasons[0]}{others}."
