"""How large each value of a model gets, on sample inputs. It needs neither PyTorch nor transformers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from nbtools.base import progress
from nbtools.base.errors import Error
from nbtools.bundle.bundle import Bundle, TextSpec
from nbtools.data.dummy_inputs import draw_dummy_inputs, draw_encoder_input, make_dummy_feeds
from nbtools.graph.values import name_of
from nbtools.graph.weights import stored_tensors
from nbtools.runtime.decoder import Decoder, encode
from nbtools.runtime.engine import Engine
from nbtools.runtime.forward import forward
from nbtools.runtime.layout import get_capacity
from nbtools.runtime.probe import ProbingEngine
from nbtools.runtime.runner import RuntimeOptions
from nbtools.surgery.quantization.float16_conversion import FLOAT, MASKED, is_float

Samples = list[str] | str | dict[str, Any] | None

_TEXTS = (
    "translate English to German: The garden is lovely in spring.",
    'On 3 May, Dr. Okafor wrote: "Prices rose by 12%, and nobody knows why."\nIs that true?',
)
_LENGTH = 24
_LONGEST = 512
_TOKENIZER = "tokenizer.json"


@dataclass
class Ranges:
    """Of one part, by the values' names."""

    peaks: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    masks: set[str] = field(default_factory=set)

    def see(self, name: str, array: np.ndarray) -> None:
        if array.dtype != np.float32 or not array.size:
            return
        if not array.min() > MASKED:
            self.masks.add(name)
            array = array[array > MASKED]
        self.peaks[name] = max(self.peaks[name], float(array.max(initial=0)), -float(array.min(initial=0)))


def stored_ranges(bundle: Bundle) -> dict[str, Ranges]:
    ranges = {part: Ranges() for part in bundle}
    for part, model in bundle.items():
        for value, tensor in stored_tensors(model):
            if tensor.dtype == FLOAT:
                ranges[part].see(name_of(value), tensor.numpy())
    return ranges


def measure(bundle: Bundle, samples: Samples, ranges: Mapping[str, Ranges]) -> None:
    """Run the samples, and add what the graphs compute to `ranges`."""

    def is_watched(value: ir.Value) -> bool:
        node = value.producer()
        is_weight = node is not None and all(each is None or each.is_initializer() for each in node.inputs)
        return is_float(value) and not is_weight

    engine = ProbingEngine(
        bundle, RuntimeOptions(), is_watched, lambda part, name, array: ranges[part].see(name, array)
    )
    progress.report("measuring ranges")
    if isinstance(samples, dict):
        forward(engine, samples)
    elif bundle.text:
        _run_text(engine, bundle.text, samples)
    else:
        _run_parts(engine, samples)


def _run_text(engine: Engine, spec: TextSpec, texts: list[str] | str | None) -> None:
    bundle, source = engine.bundle, spec.source
    reads_text = source is None or source.kind == "text"
    if texts is not None and not reads_text:
        raise Error("This model reads no text. Pass samples as a dict of what run() takes, in lists.")
    vocab_size = min(spec.vocab_size, (source and source.vocab_size) or spec.vocab_size)
    room = get_capacity(bundle)
    limits = spec.declared_positions, source.longest if source else None, room.length, room.source_length
    longest = min(filter(None, (_LONGEST, *limits)))
    for ids in _token_rows(bundle, texts, vocab_size, longest):
        context = None
        if source:
            features = ids if reads_text else draw_encoder_input(bundle, 1, _LENGTH)
            context = encode(engine, features, np.ones(features.shape[:2], np.int64) if source.is_masked else None)
        decoding = Decoder(engine, context)
        # The last token takes a step of its own, for the models that have a graph for that.
        for piece in (ids[:, :-1], ids[:, -1:]):
            if piece.size:
                decoding.step(piece)


def _token_rows(bundle: Bundle, texts: list[str] | str | None, vocab_size: int, longest: int) -> Iterable[np.ndarray]:
    rows = [np.array([ids[:longest]]) for ids in _tokenized(bundle, texts)]
    if rows and all(row.size and row.max() < vocab_size for row in rows):
        return rows
    if texts is not None:
        raise Error("The samples give no tokens that this model knows. Pass a dict of what run() takes, in lists.")
    return [np.random.default_rng(0).integers(0, vocab_size, (1, min(_LENGTH, longest)))]


def _tokenized(bundle: Bundle, texts: list[str] | str | None) -> list[list[int]]:
    if _TOKENIZER not in bundle.assets:
        return []
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_buffer(bundle.assets[_TOKENIZER])
    tokenizer.no_padding()
    given = _TEXTS if texts is None else [texts] if isinstance(texts, str) else texts
    return [tokenizer.encode(text).ids for text in given]


def _run_parts(engine: Engine, texts: list[str] | str | None) -> None:
    bundle = engine.bundle
    if texts is not None:
        raise Error("This model takes no text as samples. Pass a dict of what run() takes, in lists.")
    if spec := bundle.forward:
        sizes = {name: axis.typical for name, axis in spec.axes.items()} | (spec.fixed.sizes if spec.fixed else {})
        arrays = draw_dummy_inputs(spec.inputs, spec.axes, sizes, padded=False)
        for names in _alternatives(bundle) or [set(arrays)]:
            forward(engine, {name: array for name, array in arrays.items() if name in names})
        return
    for part, model in bundle.items():
        engine.runner(part).run(make_dummy_feeds(model.graph, {}))


def _alternatives(bundle: Bundle) -> list[set[str]]:
    """Each part's inputs, if all parts give the same output, as towers for text and images that share one space do."""
    outputs = [set(map(name_of, model.graph.outputs)) for model in bundle.values()]
    is_choice = len(outputs) > 1 and set.intersection(*outputs)
    return [set(map(name_of, model.graph.inputs)) for model in bundle.values()] if is_choice else []
