"""What a bundle's declared cache allows: how much fits into it, which graph runs a prefill, and speculation."""

from __future__ import annotations

from dataclasses import dataclass

from nbtools.base.errors import Error
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Role
from nbtools.bundle.specs import ModelSpec
from nbtools.bundle.state import CacheLayout

# Through these operators the tokens of one step affect each other: dynamic RoPE reads the largest position, M2M-100
# counts the tokens that are not padding, and experts of a fixed capacity count theirs.
_ACROSS_TOKENS = ("ReduceMax", "CumSum")
_ONE_TOKEN_LAYOUTS = {CacheLayout.STATIC: "static_cache()", CacheLayout.INDIRECT: "indirect_cache()"}
# Where a query may see no key at all, PyTorch's attention gives zeros, and these give the mean of the values.
_AVERAGE_WHEN_ALL_IS_MASKED = ("Softmax", "MultiHeadAttention", "DecoderMaskedMultiHeadAttention")


@dataclass(frozen=True)
class Capacity:
    """The rows, tokens and encoder positions that a cache holds, with checks against them. `None` is no limit."""

    slots: int | None = None
    length: int | None = None
    source_length: int | None = None

    def longest(self, declared: int | None) -> int | None:
        """Return the most tokens that fit both the cache and the model's own `declared` positions."""
        return min(filter(None, (self.length, declared)), default=None)

    def check_length(self, tokens: int, asked: str) -> None:
        """Refuse a sequence that overflows the cache. `asked` is the subject of the message."""
        if self.length is not None and tokens > self.length:
            raise Error(
                f"{asked} needs room for {tokens} tokens, and the cache was made with max_length={self.length}. "
                "Shorten the prompt or lower max_new_tokens, or make the cache anew with a larger max_length."
            )

    def check_source(self, tokens: int) -> None:
        """Refuse an encoder input that overflows a static cross-attention cache."""
        if self.source_length is not None and tokens > self.source_length:
            raise Error(
                f"The input has {tokens} tokens, and the cache was made with max_input_length={self.source_length}. "
                "Shorten it, or make the cache anew with a larger max_input_length."
            )

    def check_rows(self, rows: int) -> None:
        """Refuse more rows than a static cache has slots."""
        if self.slots is not None and rows > self.slots:
            raise Error(
                f"This call needs {rows} slots, one for each beam of each prompt, and the cache was made with "
                f"slots={self.slots}. Make it anew with more, or use generate_many(), which lets prompts take turns."
            )


def check_verified_limits(spec: ModelSpec, **sizes: int) -> None:
    """Refuse a size at which the model may take a branch that its graph lacks."""
    for name, limit in spec.length_rules.verified_limits.items():
        if sizes.get(name, 0) > limit:
            what = {"rows": "rows", "length": "tokens", "source_length": "positions of input"}[name]
            raise Error(
                f"This needs {sizes[name]:,} {what}, and the graph is known to be right only up to {limit:,}: the "
                "model branches on that size, and s.record says where. Pass less, or export with a patch for that line."
            )


def get_capacity(bundle: Bundle) -> Capacity:
    """Return the sizes that the bundle's cache is declared with."""
    return Capacity(bundle.cache.slots, bundle.cache.max_length, bundle.cache.encoder_max_length)


def takes_one_token(bundle: Bundle, part: str) -> bool:
    """Whether the graph `part` takes exactly one token per row."""
    return bundle.find_fixed_size(part, Role.TOKENS, 1) == 1


def find_prefill_graph(bundle: Bundle) -> str:
    """Return the decoder graph that takes many tokens at once, or else the one that takes a single token."""
    decoders = (part for part in bundle if bundle.named(part, Role.LOGITS, Role.LAST_LOGITS))
    return next((part for part in decoders if not takes_one_token(bundle, part)), bundle.decoder)


def find_rollback_obstacle(bundle: Bundle) -> str | None:
    """Say why the decoder cannot forget its latest tokens, or return `None` if it can."""
    if bundle.search:
        return f"it is a single file, whose search runs inside the graph that {bundle.search.step.surgery} made"
    for state in bundle.cache.states:
        if state.sequence_axis is None:
            return f"the {state.kind} state of its layer {state.layer} cannot be rolled back"
    return None


def find_speculation_obstacle(bundle: Bundle) -> str | None:
    """Say why a step cannot take several tokens, give each the logits that it would get alone, and be rolled back."""
    if obstacle := find_rollback_obstacle(bundle):
        return obstacle
    part = find_prefill_graph(bundle)
    if not bundle.named(part, Role.PAST) and not bundle.named(bundle.decoder, Role.PAST):
        return "it has no KV cache to roll back"
    if surgery := _ONE_TOKEN_LAYOUTS.get(bundle.cache.layout):
        return f"after {surgery} a decode step takes only one token"
    if takes_one_token(bundle, part) or not bundle.named(part, Role.PAST):
        return "its decode step takes only one token"
    if not bundle.named(part, Role.LOGITS):
        return "after last_token_logits() without optional=True it returns the logits of only one token"
    if bundle.spec.length_rules.rope_changes_after:
        return "its RoPE frequencies change with the length, so draft tokens would affect those before them"
    if bundle.lossy:
        # A quantizer may take its scale from all tokens of a step.
        return (
            "after a lossy step a token's logits may depend on the others in its step (preview that step as the draft)"
        )
    if op_type := next((node.op_type for node in bundle[part].graph if node.op_type in _ACROSS_TOKENS), None):
        return f"the tokens of one step may affect each other through its {op_type}"
    return None


def suits_prompt_lookup(bundle: Bundle) -> bool:
    """Whether draft tokens cost so little that they are worth trying unasked: in one graph, with a shared buffer."""
    is_cheap = bundle.cache.layout == CacheLayout.SHARED and not takes_one_token(bundle, bundle.decoder)
    return is_cheap and find_speculation_obstacle(bundle) is None


def find_attention_window(bundle: Bundle) -> int | None:
    """Return the shortest sliding window or attention chunk of a model that generates text."""
    return min(set(bundle.text_spec.thresholds) - {bundle.text_spec.rope_changes_after}, default=None)


def find_window_unsafe_to_pad(bundle: Bundle) -> int | None:
    """Return a decoder's attention window, if its graphs differ from PyTorch where all of it is padding."""
    if bundle.text_spec.encoder_input:
        return None
    window = find_attention_window(bundle)
    op_types = (node.op_type for model in bundle.values() for node in model.graph)
    return window if window and any(each in _AVERAGE_WHEN_ALL_IS_MASKED for each in op_types) else None
