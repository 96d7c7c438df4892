"""A generation that is too large for this machine is refused before it starts."""

from __future__ import annotations

import math

import numpy as np

from nbtools.base.errors import Error
from nbtools.base.memory import check_memory
from nbtools.base.wording import format_count
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Role
from nbtools.generation.request import Request
from nbtools.generation.settings import DEFAULT_NEW_TOKENS
from nbtools.graph.values import dims_of
from nbtools.runtime.layout import find_prefill_graph, get_capacity
from nbtools.runtime.memory import CACHE_COPIES, peak_bytes
from nbtools.runtime.role_runner import is_stacked
from nbtools.runtime.runner import RuntimeOptions

MOST_SEQUENCES = 65_536

# A far-off max_new_tokens is seldom reached, so beyond these the cache counts without its copies.
_LIKELY_NEW_TOKENS = 2048
# A step's logits pass through the processors and the search, and parity compares two sides' position by position.
_COPIES_IN_A_STEP = 6
_COPIES_IN_PARITY, _FURTHER_COPIES_OF_ONE_ROW = 3, 6
_LOGIT_BYTES = 4


def check_size(request: Request, bundle: Bundle, runtime_options: RuntimeOptions, is_compared: bool = False) -> None:
    """With `is_compared`, for all that parity keeps of it."""
    if request.sequences > MOST_SEQUENCES:
        raise Error(
            f"This call has {request.sequences:,} sequences, one for each beam of each prompt, and the limit is "
            f"{MOST_SEQUENCES:,}. Pass the prompts in several calls."
        )
    bundle, (width, new) = bundle.inside, _lengths(request, bundle.inside)
    needed = _logits_bytes(request, bundle, width, new, is_compared)
    # A GPU that runs out says so.
    if runtime_options.device == "cpu":
        needed += max(_first_pass_bytes(request, bundle, width), _cache_bytes(request, bundle, width, new))
    rows = format_count(request.sequences, "sequence")
    source = f" from {format_count(_source_of(request).shape[1], 'token')}" if _source_of(request).ndim == 2 else ""
    asked = (
        f"{'Comparing' if is_compared else 'Generating'} {rows}{source}, with up to {format_count(new, 'new token')},"
    )
    check_memory(needed, asked, "Pass fewer prompts or shorter ones, or lower num_beams or max_new_tokens.")


def _source_of(request: Request) -> np.ndarray:
    return next(iter(request.inputs.values()))


def _lengths(request: Request, bundle: Bundle) -> tuple[int, int]:
    """Of the prompt, and of what may follow it. A cache that is too short has a refusal of its own."""
    width = 1 if request.prompt is None else request.prompt.shape[1]
    settings = request.settings
    new = settings.get("max_new_tokens") or settings.get("max_length", width + DEFAULT_NEW_TOKENS) - width
    table = bundle.text_spec.declared_positions if bundle.text_spec.has_position_table else None
    return width, max(1, min(new, get_capacity(bundle).longest(table) or new))


def _logits_bytes(request: Request, bundle: Bundle, width: int, new: int, is_compared: bool) -> int:
    kept = is_compared + sum(bool(request.settings.get(name)) for name in ("output_scores", "output_logits"))
    positions = request.sequences * (_COPIES_IN_A_STEP + kept * new)
    if is_compared:
        results = request.rows * request.settings.get("num_return_sequences", 1)
        positions += (width + new) * (results * _COPIES_IN_PARITY + _FURTHER_COPIES_OF_ONE_ROW)
    return int(positions * bundle.text_spec.vocab_size * _LOGIT_BYTES)


def _first_pass_bytes(request: Request, bundle: Bundle, width: int) -> int:
    """The prompt's or the encoder's, whichever takes more."""
    source, prompt = _source_of(request).shape, (request.rows, width)
    shapes = {Role.TOKENS: prompt, Role.MASK: prompt, Role.ENCODER_INPUT: source, Role.ENCODER_MASK: source[:2]}

    def peak(part: str) -> int:
        named = {name: shapes[port.role] for name, port in bundle.named(part, *shapes).items()}
        return peak_bytes(bundle[part].graph, named)

    return max(
        peak(part) for part in bundle if part == find_prefill_graph(bundle) or bundle.named(part, Role.ENCODER_INPUT)
    )


def _cache_bytes(request: Request, bundle: Bundle, width: int, new: int) -> int:
    own = max(width + new, CACHE_COPIES * (width + min(new, _LIKELY_NEW_TOKENS)))
    # Cross-attention entries are kept once for each prompt, and again for each beam.
    lengths = {Role.PAST: own, Role.CROSS: 2 * _source_of(request).shape[1]}
    ports, total = bundle.named(bundle.decoder, *lengths), 0
    for value in bundle[bundle.decoder].graph.inputs:
        if (port := ports.get(value.name or "")) and value.dtype and len(dims := dims_of(value) or []) > 3:
            heads, length, size = dims[-3:]
            length = length if isinstance(length, int) else lengths[port.role]
            entry = math.prod(dim for dim in (heads, length, size) if isinstance(dim, int))
            total += entry * value.dtype.bitwidth // 8 * (1 + is_stacked(port))
    return total * min(request.sequences, get_capacity(bundle).slots or MOST_SEQUENCES)
