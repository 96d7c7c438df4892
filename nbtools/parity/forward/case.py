"""The test case of a model that runs one forward pass. A subclass for each task prepares inputs and reads results."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from nbtools.base.errors import Error, explain_errors
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.specs import InputSpec
from nbtools.conversion.outputs import call_forward
from nbtools.conversion.precision import in_float64, measure_rounding_error
from nbtools.data.detections import align_queries
from nbtools.data.dummy_inputs import draw_dummy_inputs
from nbtools.data.images import compute_image_features
from nbtools.data.inputs import Arrays
from nbtools.data.processors import compute_audio_features, find_feature_extractor, find_image_processor
from nbtools.data.samples import sample_audio, sample_images, sample_sentences
from nbtools.data.text import is_text, tokenize
from nbtools.generation.configs import Configs
from nbtools.parity.case import Pair, ParityCase, align_zeroed_padding, select_real_tokens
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

if TYPE_CHECKING:
    from PIL.Image import Image


class ForwardCase:
    """One forward pass on both sides, on the user's inputs or on the built-in samples."""

    keeps_none = False
    """Whether to keep keywords that are `None`, because that means something other than leaving them out."""
    pairs: Sequence[tuple[str, str]] = ()
    """The two texts of each row, if the user passed pairs."""

    def __init__(
        self,
        bundle: Bundle,
        configs: Configs,
        reference: Callable[[], torch.nn.Module],
        inputs: Any,
        keywords: Mapping[str, Any],
        variant: int = 0,
    ) -> None:
        """`inputs` are texts, images, audio or a processor's output. With none, the samples of `variant` are used."""
        self.spec = bundle.forward_spec
        self.task = bundle.origin.task
        self.configs = configs
        self.variant = variant
        self._fetch = reference
        self._graph_outputs = {value.name for part in bundle.values() for value in part.graph.outputs}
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
    def model(self) -> torch.nn.Module:
        """The PyTorch reference, loaded on first use."""
        return self._fetch()

    @property
    def masks(self) -> list[np.ndarray]:
        return [array for each in self.feeds for name, array in each.items() if self.spec.inputs[name].kind == "mask"]

    def passes(self, inputs: Any, given: dict[str, Any]) -> Sequence[Mapping[str, Any]]:
        """Build the model's keyword arguments for each pass, from `inputs` and the keywords `given` beside them."""
        if inputs is not None:
            return [self.preprocess(inputs, given)]
        if given.keys() & self.spec.inputs.keys():
            return [given]
        return [{**self.crop_to_fit(self.prepare_samples()), **given}]

    def preprocess(self, inputs: Any, given: dict[str, Any]) -> dict[str, Any]:
        """Run the tokenizer or processor on `inputs`. The keywords in `given` override what it produces."""
        processor = self.configs.processor
        names = self.spec.inputs.keys()
        if "input_ids" in names and is_text(inputs):
            vocab_size = int(self.spec.inputs["input_ids"].span[1]) + 1
            ids, mask = tokenize(inputs, self.configs.tokenizer, pad_left=False, vocab_size=vocab_size)
            prepared = {"input_ids": ids, "attention_mask": mask}
        elif "pixel_values" in names and find_image_processor(processor):
            prepared = self.prepare_images(inputs)
        elif extractor := find_feature_extractor(processor):
            prepared = compute_audio_features(inputs, given.pop("sampling_rate", None), extractor)
        elif self.configs.tokenizer is not None:
            raise Error(f"This model takes a text or a list of texts, not {inputs!r:.40}. Pass ids as input_ids=.")
        else:
            raise Error(f"This model has no processor for such inputs. Pass tensors by keyword: {', '.join(names)}.")
        return {**{name: each for name, each in prepared.items() if name in names}, **given}

    def prepare_images(self, images: Any) -> dict[str, Any]:
        if not (processor := find_image_processor(self.configs.processor)):
            raise Error("This model came with no image processor. Pass pixel_values=.")
        return dict(compute_image_features(images, processor, "pixel_values"))

    def prepare_samples(self) -> dict[str, Any]:
        """Prepare the built-in samples if the processor can make every required input, and else dummy inputs."""
        processor = self.configs.processor
        names = self.spec.inputs
        prepared: dict[str, Any] = {}
        if "input_ids" in names and self.configs.tokenizer is not None:
            prepared |= self.preprocess(sample_sentences(self.variant), {})
        if "pixel_values" in names and find_image_processor(processor):
            prepared |= self.preprocess(self.draw_sample_images(), {})
        if extractor := find_feature_extractor(processor):
            prepared |= self.preprocess(sample_audio(extractor.sampling_rate, self.variant), {})
        is_complete = all(name in prepared or each.default is not None for name, each in self._caller_inputs.items())
        return prepared if is_complete and self._accepts(prepared) else self.draw_dummies()

    def draw_sample_images(self) -> list[Image]:
        return sample_images(self.variant)

    def draw_dummies(self) -> Arrays:
        sizes = {name: axis.typical for name, axis in self.spec.axes.items()}
        return draw_dummy_inputs(self._caller_inputs, self.spec.axes, sizes | self._fixed_sizes, True, self.variant)

    def call_model(self, tensors: Mapping[str, torch.Tensor]) -> Mapping[str, Any]:
        """Call the PyTorch model, and return its outputs under the graph's names."""
        return call_forward(self.model, **tensors, **self.spec.passed)

    def expected(self) -> Arrays:
        """Run the reference. With fixed shapes, built-in inputs get the same padding as in the graphs."""
        if self.spec.fixed is None or not self.is_built_in:
            return _concatenate_passes([self._run_reference(arrays) for arrays in self.feeds])
        outputs = []
        for arrays in self.feeds:
            padded = pad_to_fixed_shapes(self.spec, fill_defaults(self.spec, arrays))
            outputs.append(crop_outputs(self.spec, self._run_reference(padded), measure_axes(self.spec, arrays)))
        return _concatenate_passes(outputs)

    def actual(self, engine: Engine) -> Arrays:
        engine = engine.with_original_names()
        if self.is_built_in:
            return _concatenate_passes([run_chain(engine, engine.bundle.forward_spec, arrays) for arrays in self.feeds])
        return _concatenate_passes([run_forward_pass(engine, arrays) for arrays in self.feeds])

    def pair_up(self, expected: Arrays, actual: Arrays) -> Iterator[Pair]:
        """Pair the outputs, leaving out left padding, whose values in a causal model depend on the kernel."""
        masks = [mask for mask in self.masks if len(self.feeds) == 1 and mask.ndim == 2 and not mask[:, 0].all()]
        expected, actual = align_zeroed_padding(expected, align_queries(actual, expected), self.masks)
        pairs = (Pair(name, array, actual[name]) for name, array in expected.items() if name in actual)
        return (select_real_tokens(pair, masks) for pair in pairs)

    def build_cases(self, bundle: Bundle, targets: Targets) -> Iterator[ParityCase]:
        """Yield default parity's test cases, which use the same input names as these samples."""
        for feeds, description in draw_forward_cases(bundle, self.feeds, self.model, targets):
            yield _DummyCase(self, feeds, description)

    def both(self, engine: Engine) -> tuple[Arrays, Arrays]:
        """Return the reference's outputs and the graphs'. The graphs run first, since only they validate the inputs."""
        actual, expected = self.actual(engine), self.expected()
        return align_zeroed_padding(expected, align_queries(actual, expected), self.masks)

    def rounding(self, expected: Arrays) -> dict[str, float]:
        """Measure a tolerance for each output from PyTorch's own rounding error on these inputs."""

        def run(model: torch.nn.Module) -> Arrays:
            precise = copy.copy(self)
            precise.model = model
            precise.feeds = list(map(in_float64, self.feeds))
            return precise.expected()

        return measure_rounding_error(self.model, run, expected)

    def exhibit(self, expected: Arrays, actual: Arrays) -> Exhibit:
        """Compare the results in the task's own terms. Both sides have the same outputs, in the same shapes."""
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

    def _run_reference(self, arrays: Arrays) -> Arrays:
        with self._in_pytorch(), torch.random.fork_rng(devices=[]):
            outputs = self.call_model({name: torch.tensor(array) for name, array in arrays.items() if array.size})
        return {name: outputs[name].numpy() for name in self.spec.outputs if name in outputs}

    @property
    def _caller_inputs(self) -> dict[str, InputSpec]:
        """The inputs that come from the caller, and not from an earlier graph."""
        return {name: each for name, each in self.spec.inputs.items() if name not in self._graph_outputs}

    @property
    def _fixed_sizes(self) -> dict[str, int]:
        return self.spec.fixed.sizes if self.spec.fixed else {}

    def _accepts(self, prepared: Mapping[str, Any]) -> bool:
        """Tell whether the graph accepts these inputs, once they are cropped."""
        try:
            pad_to_fixed_shapes(self.spec, validate_inputs(self.spec, self.crop_to_fit(prepared)))
        except Error:
            return False
        return True

    def crop_to_fit(self, prepared: Mapping[str, Any]) -> dict[str, Any]:
        """Crop inputs to the largest sizes that the graph accepts."""
        limits = {name: axis.longest for name, axis in self.spec.axes.items()} | self._fixed_sizes

        def crop(name: str, array: Any) -> Any:
            return array[tuple(slice(limits.get(str(dim))) for dim in self.spec.inputs[name].shape)]

        return {name: crop(name, each) if name in self.spec.inputs else each for name, each in prepared.items()}


class _DummyCase(ForwardCase):
    """A test case on dummy inputs, which go to the model as tensors whatever the task does with its samples."""

    def __init__(self, samples: ForwardCase, feeds: Arrays, description: str) -> None:
        self.spec = samples.spec
        self.model = samples.model
        self.feeds = [feeds]
        self.description = description
        self.is_built_in = True
        self._samples = samples

    def call_model(self, tensors: Mapping[str, torch.Tensor]) -> Mapping[str, Any]:
        samples = copy.copy(self._samples)
        samples.model = self.model
        return samples.call_model(tensors)

    def pair_up(self, expected: Arrays, actual: Arrays) -> Iterator[Pair]:
        return (select_real_tokens(pair, self.masks) for pair in super().pair_up(expected, actual))


def _concatenate_passes(outputs: Sequence[Arrays]) -> Arrays:
    """Concatenate the outputs of several passes along the batch, padding the shorter ones with zeros."""
    first, *later = outputs

    def join(arrays: list[np.ndarray]) -> np.ndarray:
        longest = np.max([array.shape[1:] for array in arrays], axis=0)
        gaps = ([(0, 0), *((0, int(gap)) for gap in longest - array.shape[1:])] for array in arrays)
        return np.concatenate([np.pad(array, widths) for array, widths in zip(arrays, gaps, strict=True)])

    return {name: join([each[name] for each in outputs]) for name in first} if later else first
