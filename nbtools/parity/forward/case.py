"""One forward pass on both sides. Each task adds how its inputs are prepared and its results read."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch

from nbtools.base.errors import Error, explain_errors
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.specs import InputSpec
from nbtools.conversion.outputs import whole_pass
from nbtools.conversion.precision import in_float64, measured_rounding
from nbtools.data.dummy_inputs import draw_dummy_inputs
from nbtools.data.images import image_features
from nbtools.data.inputs import Arrays
from nbtools.data.processors import audio_features, extractor_in, image_processor_in
from nbtools.data.samples import scenes, sentences, sweeps
from nbtools.data.text import is_text, tokenize
from nbtools.generation.configs import Configs
from nbtools.parity.case import Pair, ParityCase, select_real_tokens
from nbtools.parity.cases.forward import draw_forward_cases
from nbtools.parity.cases.targets import Targets
from nbtools.parity.measurements import Exhibit
from nbtools.patching import apply_patches
from nbtools.patching.inference import inference_mode
from nbtools.runtime.engine import Engine
from nbtools.runtime.forward_pass import (
    crop_outputs,
    fill_defaults,
    measure_axes,
    pad_to_fixed_shapes,
    run_chain,
    validate_inputs,
)
from nbtools.runtime.padding_check import run_forward_pass


class ForwardCase:
    keeps_none = False
    """Whether a keyword that is `None` means more than one that is left out."""

    def __init__(
        self,
        bundle: Bundle,
        configs: Configs,
        reference: Callable[[], Any],
        inputs: Any,
        keywords: Mapping[str, Any],
        variant: int = 0,
    ) -> None:
        """`inputs` are texts, images or audio, or what the processor made. With none, the samples of `variant` do."""
        self.spec, self.task, self.configs, self.variant = bundle.forward_spec, bundle.origin.task, configs, variant
        self._fetch, self._made = reference, {value.name for part in bundle.values() for value in part.graph.outputs}
        given = {name: value for name, value in keywords.items() if value is not None or self.keeps_none}
        if isinstance(inputs, Mapping) and inputs.keys() & self.spec.inputs.keys():
            inputs, given = None, {**inputs, **given}
        self.inputs = inputs
        """The texts, images or audio that the user passed, if any."""
        self.is_built_in = inputs is None and not given.keys() & self.own_inputs
        self.description = "the samples" if self.is_built_in else "these inputs"
        self.feeds = [validate_inputs(self.spec, each) for each in self.passes(inputs, given)]
        """The inputs of each pass. Most tasks need one."""

    @property
    def own_inputs(self) -> set[str]:
        """The keywords by which a user passes inputs in place of the samples."""
        return {"text", *self.spec.inputs}

    @cached_property
    def model(self) -> Any:
        return self._fetch()

    @property
    def masks(self) -> list[np.ndarray]:
        return [array for each in self.feeds for name, array in each.items() if self.spec.inputs[name].kind == "mask"]

    def passes(self, inputs: Any, given: dict[str, Any]) -> Sequence[Mapping[str, Any]]:
        if inputs is not None:
            return [self.prepared(inputs, given)]
        return [given if given.keys() & self.spec.inputs.keys() else {**self.fitted(self.samples()), **given}]

    def prepared(self, inputs: Any, given: dict[str, Any]) -> dict[str, Any]:
        """The model's keywords, from `inputs` and what was `given` beside them."""
        processor, names = self.configs.processor, self.spec.inputs.keys()
        if "input_ids" in names and is_text(inputs):
            vocab_size = int(self.spec.inputs["input_ids"].span[1]) + 1
            ids, mask = tokenize(inputs, self.configs.tokenizer, pad_left=False, vocab_size=vocab_size)
            made = {"input_ids": ids, "attention_mask": mask}
        elif "pixel_values" in names and image_processor_in(processor):
            made = self.pixels(inputs)
        elif extractor := extractor_in(processor):
            made = audio_features(inputs, given.pop("sampling_rate", None), extractor)
        elif self.configs.tokenizer is not None:
            raise Error(f"This model takes a text or a list of texts, not {inputs!r:.40}. Pass ids as input_ids=.")
        else:
            raise Error(f"This model has no processor for such inputs. Pass tensors by keyword: {', '.join(names)}.")
        return {**{name: each for name, each in made.items() if name in names}, **given}

    def pixels(self, images: Any) -> dict[str, Any]:
        if not (processor := image_processor_in(self.configs.processor)):
            raise Error("This model came with no image processor. Pass pixel_values=.")
        return dict(image_features(images, processor, "pixel_values"))

    def samples(self) -> dict[str, Any]:
        """Real inputs where the processor can make all that is needed, and random ones otherwise."""
        processor, names, made = self.configs.processor, self.spec.inputs, dict[str, Any]()
        if "input_ids" in names and self.configs.tokenizer is not None:
            made |= self.prepared(sentences(self.variant), {})
        if "pixel_values" in names and image_processor_in(processor):
            made |= self.prepared(self.pictures(), {})
        if extractor := extractor_in(processor):
            made |= self.prepared(sweeps(extractor.sampling_rate, self.variant), {})
        is_whole = all(name in made or each.default is not None for name, each in self._first_inputs.items())
        return made if is_whole and self._takes(made) else self.random()

    def pictures(self) -> list[Any]:
        return scenes(self.variant)

    def random(self) -> Arrays:
        sizes = {name: axis.typical for name, axis in self.spec.axes.items()}
        return draw_dummy_inputs(self._first_inputs, self.spec.axes, sizes | self._fixed_sizes, True, self.variant)

    def call(self, tensors: Mapping[str, Any]) -> Mapping[str, Any]:
        return whole_pass(self.model, **tensors, **self.spec.passed)

    def expected(self) -> Arrays:
        """Built-in inputs are padded to fixed shapes on both sides, so they serve even where padding matters."""
        if self.spec.fixed is None or not self.is_built_in:
            return _joined([self._reference(arrays) for arrays in self.feeds])
        filled = [pad_to_fixed_shapes(self.spec, fill_defaults(self.spec, arrays)) for arrays in self.feeds]
        sizes = [measure_axes(self.spec, arrays) for arrays in self.feeds]
        return _joined([crop_outputs(self.spec, self._reference(a), s) for a, s in zip(filled, sizes, strict=True)])

    def actual(self, engine: Engine) -> Arrays:
        engine = engine.with_original_names()
        if self.is_built_in:
            return _joined([run_chain(engine, engine.bundle.forward_spec, arrays) for arrays in self.feeds])
        return _joined([run_forward_pass(engine, arrays) for arrays in self.feeds])

    def pair_up(self, expected: Arrays, actual: Arrays) -> Iterator[Pair]:
        """In a causal model, padding on the left attends to nothing, and its values depend on the kernel."""
        masks = [mask for mask in self.masks if len(self.feeds) == 1 and mask.ndim == 2 and not mask[:, 0].all()]
        pairs = (Pair(name, array, actual[name]) for name, array in expected.items() if name in actual)
        return (select_real_tokens(pair, masks) for pair in pairs)

    def build_cases(self, bundle: Bundle, targets: Targets) -> Iterator[ParityCase]:
        """The test cases of default parity, with these samples' inputs."""
        for feeds, description in draw_forward_cases(bundle, self.feeds, self.model, targets):
            yield _DummyCase(self, feeds, description)

    def both(self, engine: Engine) -> tuple[Arrays, Arrays]:
        """What is expected, and what the graphs give. They go first, since only they refuse what does not fit."""
        actual = self.actual(engine)
        return self.expected(), actual

    def rounding(self, expected: Arrays) -> dict[str, float]:
        """What this model's own rounding explains on these inputs."""

        def run(model: Any) -> Arrays:
            precise = copy.copy(self)
            precise.model, precise.feeds = model, list(map(in_float64, self.feeds))
            return precise.expected()

        return measured_rounding(self.model, run, expected)

    def exhibit(self, expected: Arrays, actual: Arrays) -> Exhibit:
        """Both have the same outputs, in the same shapes."""
        raise NotImplementedError

    @contextmanager
    def _in_pytorch(self) -> Iterator[None]:
        advice = "Pass the model that this graph came from, and inputs that it takes."
        with (
            apply_patches(inference_mode(self.model)),
            torch.no_grad(),
            explain_errors("The reference cannot run", advice),
        ):
            yield

    def _reference(self, arrays: Arrays) -> Arrays:
        with self._in_pytorch(), torch.random.fork_rng(devices=[]):
            outputs = self.call({name: torch.tensor(array) for name, array in arrays.items() if array.size})
        return {name: outputs[name].numpy() for name in self.spec.outputs if name in outputs}

    @property
    def _first_inputs(self) -> dict[str, InputSpec]:
        """Without those that one part makes for another."""
        return {name: each for name, each in self.spec.inputs.items() if name not in self._made}

    @property
    def _fixed_sizes(self) -> dict[str, int]:
        return self.spec.fixed.sizes if self.spec.fixed else {}

    def _takes(self, made: Mapping[str, Any]) -> bool:
        try:
            pad_to_fixed_shapes(self.spec, validate_inputs(self.spec, self.fitted(made)))
        except Error:
            return False
        return True

    def fitted(self, made: Mapping[str, Any]) -> dict[str, Any]:
        """Samples cut down to what the graph can take."""
        limits = {name: axis.longest for name, axis in self.spec.axes.items()} | self._fixed_sizes

        def cut(name: str, array: Any) -> Any:
            return array[tuple(slice(limits.get(str(dim))) for dim in self.spec.inputs[name].shape)]

        return {name: cut(name, each) if name in self.spec.inputs else each for name, each in made.items()}


class _DummyCase(ForwardCase):
    """A test case on dummy inputs, which go to the model as tensors whatever the task does with its samples."""

    def __init__(self, samples: ForwardCase, feeds: Arrays, description: str) -> None:
        self.spec, self.model, self.feeds, self.description = samples.spec, samples.model, [feeds], description
        self._samples, self.is_built_in = samples, True

    def call(self, tensors: Mapping[str, Any]) -> Mapping[str, Any]:
        samples = copy.copy(self._samples)
        samples.model = self.model
        return samples.call(tensors)

    def pair_up(self, expected: Arrays, actual: Arrays) -> Iterator[Pair]:
        return (select_real_tokens(pair, self.masks) for pair in super().pair_up(expected, actual))


def _joined(passes: Sequence[Arrays]) -> Arrays:
    """Passes of different lengths are filled up with zeros."""
    first, *later = passes

    def join(arrays: list[np.ndarray]) -> np.ndarray:
        longest = np.max([array.shape[1:] for array in arrays], axis=0)
        gaps = ([(0, 0), *((0, int(gap)) for gap in longest - array.shape[1:])] for array in arrays)
        return np.concatenate([np.pad(array, widths) for array, widths in zip(arrays, gaps, strict=True)])

    return {name: join([each[name] for each in passes]) for name in first} if later else first
