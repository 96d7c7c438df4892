"""The inputs of the file."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Role
from nbtools.data.inputs import cast_safely
from nbtools.graph.values import dims_of
from nbtools.surgery.builder import BOOL, FLOAT, INT64, Dims, Symbol, graph_input, op, section
from nbtools.surgery.in_graph.loop.settings import Settings

EARLY_STOPPING = {False: 0, True: 1, "never": 2}

_ALWAYS = {
    "min_length": INT64,
    "min_new_tokens": INT64,
    "repetition_penalty": FLOAT,
    "no_repeat_ngram_size": INT64,
    "eos_token_id": INT64,
    "pad_token_id": INT64,
    "suppress_tokens": INT64,
    "begin_suppress_tokens": INT64,
    "forced_bos_token_id": INT64,
    "forced_eos_token_id": INT64,
    "output_scores": BOOL,
}
_WITH_BEAMS = {"num_beams": INT64, "num_return_sequences": INT64, "length_penalty": FLOAT, "early_stopping": INT64}
_WITH_SAMPLING = {
    "do_sample": BOOL,
    "num_return_sequences": INT64,
    "temperature": FLOAT,
    "top_k": INT64,
    "top_p": FLOAT,
    "seed": INT64,
}

Knobs = dict[str, Symbol]
"""`max_new_tokens` and the optional inputs, by name. One that the form of search does not have is absent."""


@dataclass(frozen=True)
class Inputs:
    source: Symbol | None
    source_mask: Symbol | None
    prompt: Symbol
    prompt_mask: Symbol
    knobs: Knobs


def setting_arrays(settings: Settings, has_beams: bool, samples: bool) -> dict[str, np.ndarray]:
    """The value of each optional input that a file of this form has."""
    types = {**_ALWAYS, **(_WITH_BEAMS if has_beams else {}), **(_WITH_SAMPLING if samples else {})}
    values = {**dict(settings), "early_stopping": EARLY_STOPPING[settings.early_stopping]}
    return {name: cast_safely(name, values[name], dtype.numpy()) for name, dtype in types.items()}


def source_ports(bundle: Bundle) -> dict[str, tuple[ir.DataType, Dims]]:
    """The model's own inputs, with their types and shapes."""
    spec = bundle.text_spec.encoder_input
    if not spec:
        return dict.fromkeys(("input_ids", "attention_mask"), (INT64, ["batch", "length"]))
    part = bundle.part_with(Role.ENCODER_INPUT)
    (value,) = (value for value in bundle[part].graph.inputs if value.name in bundle.named(part, Role.ENCODER_INPUT))
    dims = ["batch", *(dim if isinstance(dim, int) else "length" for dim in (dims_of(value) or [])[1:])]
    mask = {"attention_mask": (INT64, dims[:2])} if spec.is_masked else {}
    return {spec.name: (INT64 if spec.vocab_size else FLOAT, dims), **mask}


@section("decoder_prompt")
def declare(bundle: Bundle, settings: Settings, start: list[int] | None) -> Inputs:
    """`start` is the default prompt of an encoder-decoder's decoder."""
    own, mask, *_ = [*(graph_input(name, *kind) for name, kind in source_ports(bundle).items()), None]
    assert own is not None
    knobs = {"max_new_tokens": graph_input("max_new_tokens", INT64, [])}
    for name, array in setting_arrays(settings, settings.num_beams > 1, settings.do_sample).items():
        knobs[name] = graph_input(name, ir.DataType.from_numpy(array.dtype), [f"{name}_count"] * array.ndim, array)
    if start is None:
        assert mask is not None
        return Inputs(None, None, own, mask, knobs)
    prompt = op.Expand(_for_each_row("decoder_input_ids", start), op.Concat(op.Shape(own, end=1), [1], axis=0))
    has_mask = bool(bundle.named(bundle.decoder, Role.MASK))
    prompt_mask: Any = _for_each_row("decoder_attention_mask", [1]) if has_mask else 1
    return Inputs(own, mask, prompt, op.Expand(prompt_mask, op.Shape(prompt)), knobs)


def _for_each_row(name: str, default: list[int]) -> Symbol:
    """A single row serves the whole batch."""
    return graph_input(name, INT64, [f"{name}_rows", f"{name}_length"], [default])
