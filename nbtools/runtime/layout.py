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


def supports_speculation(bundle: Bundle) -> bool:
    """Whether a step can take several tokens, give each the logits that it would get alone, and be rolled back."""
    decoder = bundle.decoder
    if bundle.cache.layout != CacheLayout.SHARED or any(state.sequence_axis is None for state in bundle.cache.states):
        return False
    if not bundle.named(decoder, Role.LOGITS) or takes_one_token(bundle, decoder):
        return False
    if bundle.spec.length_rules.rope_changes_after:
        return False
    # A quantizer may take its scale from all tokens of a step.
    return not bundle.lossy and all(node.op_type not in _ACROSS_TOKENS for node in bundle[decoder].graph)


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
