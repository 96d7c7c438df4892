"""Estimate the memory that a call of `generate` needs, and refuse one that is too large before it starts."""

from __future__ import annotations

import math

from nbtools.base.errors import Error
from nbtools.base.memory import check_memory
from nbtools.base.wording import format_count
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Role
from nbtools.generation.request import Request
from nbtools.graph.values import dims_of
from nbtools.runtime.chunks import count_tokens_at_once, estimate_pass_bytes
from nbtools.runtime.layout import find_prefill_graph, get_capacity
from nbtools.runtime.memory import CACHE_COPIES, LOGIT_BYTES
from nbtools.runtime.role_runner import is_stacked
from nbtools.runtime.runner import RuntimeOptions

MAX_SEQUENCES = 65_536

# A very large max_new_tokens is seldom reached, so beyond this many the KV cache is counted without its copies.
_LIKELY_NEW_TOKENS = 2048
# How many copies of the logits exist at once: in the processors and the search, and while parity compares both sides.
_COPIES_IN_A_STEP = 6
_COPIES_IN_PARITY = 3
_FURTHER_COPIES_OF_ONE_ROW = 6


def check_size(request: Request, bundle: Bundle, runtime_options: RuntimeOptions, is_compared: bool = False) -> None:
    """Refuse a request that would not fit into memory. `is_compared` adds the logits that parity keeps."""
    if request.sequences > MAX_SEQUENCES:
        raise Error(
            f"This call has {request.sequences:,} sequences, one for each beam of each prompt, and the limit is "
            f"{MAX_SEQUENCES:,}. Pass the prompts in several calls."
        )
    width = 1 if request.prompt is None else request.prompt.shape[1]
    # A single file takes the prompt in one pass, and so does the PyTorch model that parity compares with.
    at_once = width if is_compared or bundle.inside is not bundle else count_tokens_at_once(bundle, width)
    bundle = bundle.inside
    new = _count_new_tokens(request, bundle, width)
    needed = _estimate_logits_bytes(request, bundle, width, new, is_compared)
    # On a GPU only the logits take main memory, and ONNX Runtime itself reports running out.
    if runtime_options.device == "cpu":
        needed += max(
            _estimate_prefill_bytes(request, bundle, width, at_once), _estimate_cache_bytes(request, bundle, width, new)
        )
    rows = format_count(request.sequences, "sequence")
    shape = _main_input_shape(request)
    length = f" from {format_count(shape[1], 'token')}" if len(shape) == 2 else ""
    verb = "Comparing" if is_compared else "Generating"
    asked = f"{verb} {rows}{length}, with up to {format_count(new, 'new token')},"
    check_memory(needed, asked, "Pass fewer prompts or shorter ones, or lower num_beams or max_new_tokens.")


def _main_input_shape(request: Request) -> tuple[int, ...]:
    return tuple(next(iter(request.inputs.values())).shape)


def _count_new_tokens(request: Request, bundle: Bundle, width: int) -> int:
    """Count the new tokens that can follow the prompt. A call beyond the cache's capacity is refused elsewhere."""
    new = request.get_max_new_tokens(width)
    table = bundle.text_spec.declared_positions if bundle.text_spec.has_position_table else None
    return max(1, min(new, get_capacity(bundle).longest(table) or new))


def _estimate_logits_bytes(request: Request, bundle: Bundle, width: int, new: int, is_compared: bool) -> int:
    kept = is_compared + sum(bool(request.settings.get(name)) for name in ("output_scores", "output_logits"))
    positions = request.sequences * (_COPIES_IN_A_STEP + kept * new)
    if is_compared:
        results = request.rows * request.settings.get("num_return_sequences", 1)
        positions += (width + new) * (results * _COPIES_IN_PARITY + _FURTHER_COPIES_OF_ONE_ROW)
    return int(positions * bundle.text_spec.vocab_size * LOGIT_BYTES)


def _estimate_prefill_bytes(request: Request, bundle: Bundle, width: int, at_once: int) -> int:
    """Estimate the peak memory of the prefill's last chunk or of the encoder, whichever is larger."""
    encoder = _main_input_shape(request)
    parts = (part for part in bundle if part == find_prefill_graph(bundle) or bundle.named(part, Role.ENCODER_INPUT))
    return max(estimate_pass_bytes(bundle, part, request.rows, at_once, width, encoder) for part in parts)


def _estimate_cache_bytes(request: Request, bundle: Bundle, width: int, new: int) -> int:
    past = max(width + new, CACHE_COPIES * (width + min(new, _LIKELY_NEW_TOKENS)))
    # Cross-attention entries are kept once for each prompt, and again for each beam.
    lengths = {Role.PAST: past, Role.CROSS: 2 * _main_input_shape(request)[1]}
    ports = bundle.named(bundle.decoder, *lengths)
    total = 0
    for value in bundle[bundle.decoder].graph.inputs:
        if (port := ports.get(value.name or "")) and value.dtype and len(dims := dims_of(value) or []) > 3:
            heads, length, size = dims[-3:]
            length = length if isinstance(length, int) else lengths[port.role]
            entry = math.prod(dim for dim in (heads, length, size) if isinstance(dim, int))
            total += entry * value.dtype.bitwidth // 8 * (1 + is_stacked(port))
    return total * min(request.sequences, get_capacity(bundle).slots or MAX_SEQUENCES)
