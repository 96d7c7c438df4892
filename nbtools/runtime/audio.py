"""What the text-to-audio models share at run time: their limits, and the frame of one forward pass."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from nbtools.base.errors import Error
from nbtools.base.memory import check_memory
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Role
from nbtools.bundle.specs import AudioSpec, ForwardSpec
from nbtools.data.inputs import Arrays, validate_attention_mask
from nbtools.graph.values import dims_of
from nbtools.runtime.decoder import Decoder, encode
from nbtools.runtime.engine import Engine
from nbtools.runtime.forward_pass import validate_inputs
from nbtools.runtime.memory import CACHE_COPIES
from nbtools.runtime.role_runner import RoleRunner
from nbtools.runtime.text_pass import group_by_layer, read_cache_argument

_POSITION_AXIS = "total_sequence_length"
_DECODER_MASK = "decoder_attention_mask"


def get_audio_spec(bundle: Bundle) -> AudioSpec:
    """Return the `AudioSpec` of a bundle that is known to generate audio."""
    audio = bundle.forward_spec.audio
    assert audio is not None
    return audio


def get_max_positions(spec: ForwardSpec) -> int | None:
    """Return the size of the decoder's position table."""
    return spec.axes[_POSITION_AXIS].longest


def check_positions(spec: ForwardSpec, count: int, advice: str) -> None:
    """Refuse more positions than the decoder's position table holds."""
    longest = get_max_positions(spec)
    if longest and count > longest:
        raise Error(f"This needs {count} positions, and the decoder's position table holds {longest}. {advice}")


def check_cache_memory(engine: Engine, rows: int, positions: int) -> None:
    """Refuse a generation whose KV cache would outgrow the free memory."""
    inputs = RoleRunner(engine, engine.bundle.decoder).inputs(Role.PAST).values()
    per_position = sum(math.prod(dim for dim in dims_of(value) or [] if isinstance(dim, int)) for value in inputs)
    if engine.runtime_options.device == "cpu":
        asked = f"The cache for {rows:,} sequences of {positions:,} steps"
        needed = CACHE_COPIES * 4 * per_position * rows * positions
        check_memory(needed, asked, "Pass fewer texts, or lower max_new_tokens.")


def run_checked_step(engine: Engine, decoder: Decoder, inputs: Arrays, shape: tuple[int, int], mask: Any) -> Arrays:
    """Run `Decoder.step_by_name` on a user's inputs, after checking their length and their decoder mask."""
    rows, count = shape
    total = decoder.length + count
    check_positions(engine.bundle.forward_spec, total, "Give the decoder fewer.")
    return decoder.step_by_name(inputs, shape, validate_attention_mask(_DECODER_MASK, mask, (rows, total)))


def run_audio_pass(
    engine: Engine,
    keywords: Mapping[str, Any],
    required: Sequence[str],
    decode: Callable[[Engine, Decoder, Arrays], Arrays],
) -> dict[str, Any]:
    """Run one forward pass, with the keywords and the output names of the PyTorch model.

    Args:
        engine: The graphs.
        keywords: What the user passed to `run`.
        required: The inputs that the model needs besides `input_ids`.
        decode: Runs the model's decoder, and any graph after it, on the validated inputs.
    """
    given = dict(keywords)
    cache = given.pop("cache", given.pop("past_key_values", None))
    wants_cache = given.pop("use_cache", cache is not None)
    arrays = validate_inputs(engine.bundle.forward_spec, given)
    if missing := [name for name in ("input_ids", *required) if name not in arrays]:
        raise Error(f"run() needs {' and '.join(missing)}, by keyword. To start from text, use generate().")
    token_ids = arrays["input_ids"]
    encoded = encode(engine, token_ids, arrays.get("attention_mask", np.ones_like(token_ids)))
    decoder = Decoder(engine, encoded)
    decoder.resume(*read_cache_argument(engine.bundle, cache, len(token_ids)))
    outputs = {**decode(engine, decoder, arrays), **encoded.outputs}
    return {**outputs, "cache": group_by_layer(decoder.cache)} if wants_cache else outputs
