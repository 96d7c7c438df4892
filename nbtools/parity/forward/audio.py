"""Parity for a model that makes sound.

One side performs freely first: PyTorch, or where there is none the first graph that is asked. Both are then fed that
performance, so that rounding cannot pile up from step to step. What the graph makes by itself is there to be heard.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch

from nbtools.base.errors import Error
from nbtools.bundle.bundle import Bundle
from nbtools.conversion.plan import SOURCE_LENGTH
from nbtools.data.cases import LONG_TEXT, build_mask
from nbtools.data.dummy_inputs import draw_dummy_inputs
from nbtools.data.inputs import Arrays
from nbtools.data.metrics import magnitudes
from nbtools.data.samples import sentences
from nbtools.data.text import tokenize
from nbtools.generation.result import Sound
from nbtools.generation.text_to_audio import merge_inputs
from nbtools.parity.case import ParityCase
from nbtools.parity.cases.choosing import choose_cases, describe_case, describe_length
from nbtools.parity.cases.targets import Targets
from nbtools.parity.forward.case import ForwardCase
from nbtools.parity.forward.naming import name_inputs
from nbtools.parity.measurements import Exhibit
from nbtools.runtime.engine import Engine
from nbtools.runtime.sound import POSITIONS

MOST_FRAMES_PLAYED = 64
"""A vocoder or a codec is costly and looks only a few frames around, so a test case gives it no more."""

_SAMPLE_ROWS = 2
_BUDGET = 0.05


@dataclass(frozen=True, eq=False, kw_only=True)
class AudioComparison(Exhibit):
    expected: Sound
    actual: Sound | None
    """`None` if the graph could not finish by itself."""
    inputs: Sequence[str] = ()

    @property
    def budget(self) -> float:
        return _BUDGET


class AudioCase(ForwardCase):
    # To `generate`, a `None` switches one of the model's own settings off.
    keeps_none = True
    _script: Sound | None = None
    _own: Sound | None = None
    _is_due = False
    _first_passes: tuple[int, ...] = ()
    """How many positions the decoder's first passes take. Every other pass takes one."""

    @property
    def own_inputs(self) -> set[str]:
        return {"input_ids"}

    def passes(self, inputs: Any, given: dict[str, Any]) -> list[Arrays]:
        # What can be compared depends on the reference, and the exhibit says what was left out.
        self.spec = replace(self.spec, outputs=())
        inputs, given = merge_inputs(inputs, given)
        if inputs is None and given.get("input_ids") is None:
            given |= self._sample_text()
        return [self.prepare(inputs, given)]

    def expected(self) -> Arrays:
        if self._script is None:
            self._script, self._is_due = self.freely(None), True
        with self._in_pytorch():
            return self.reference_follows(self._script)

    def actual(self, engine: Engine) -> Arrays:
        engine = engine.with_original_names()
        if self._script is None:
            self._script = self._own = self.freely(engine)
        elif self._is_due:
            self._is_due = False
            # A damaged graph may never stop, or give nothing to sample from. Its numbers below then say why.
            with suppress(Error):
                self._own = self.freely(engine)
        return self.graph_follows(engine, self._script)

    def both(self, engine: Engine) -> tuple[Arrays, Arrays]:
        """PyTorch goes first, since its performance is the script."""
        return self.expected(), self.actual(engine)

    def build_cases(self, bundle: Bundle, targets: Targets) -> Iterator[ParityCase]:
        """Random text and a random script, so that a test case needs no generation."""
        spec, longest = self.spec.inputs["input_ids"], self.spec.axes[POSITIONS].longest
        choices = choose_cases(bundle, targets, lambda case: case.past + case.length + case.source_length, False)
        for seed, (case, token) in enumerate(choices):
            random, length = np.random.default_rng(seed), case.source_length
            mask = build_mask(case.rows, min(length, self.spec.axes[SOURCE_LENGTH].longest or length), case.padding)
            ids = random.integers(0, int(spec.span[1]) + 1, mask.shape)
            if token is not None and token <= spec.span[1]:
                ids[:] = token
            steps = min(case.past + case.length + 1, longest or LONG_TEXT)
            test_case = copy.copy(self)
            test_case.feeds, test_case._is_due = [{"input_ids": ids, "attention_mask": mask}], False
            test_case._first_passes = (case.past, case.length) if case.past else (min(case.length, steps),)
            test_case._script = test_case.draw_script(steps, random, token)
            sizes = [f"{case.length} steps on a KV cache of {case.past}" if case.past else f"{steps:,} steps"]
            test_case.description = describe_case(
                case.rows, [describe_length(ids.shape[1]), *sizes], case.padding, token
            )
            yield test_case

    def split_into_passes(self, steps: int) -> list[slice]:
        ends = [end for end in accumulate(self._first_passes, initial=0) if end < steps]
        singles = range(min(steps, sum(self._first_passes) + 1), steps + 1)
        return [slice(start, end) for start, end in pairwise([*ends, *singles])]

    def draw_script(self, steps: int, random: np.random.Generator, token: int | None) -> Sound:
        """What the decoder is to be fed in a test case, for the text in `feeds`."""
        raise NotImplementedError

    def freely(self, engine: Engine | None) -> Sound:
        """One whole generation from a fixed seed: by the graphs in `engine`, or else by PyTorch."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.variant)
            if engine is not None:
                return self.graph_performs(engine)
            with self._in_pytorch():
                return self.reference_performs()

    def exhibit(self, expected: Arrays, actual: Arrays) -> AudioComparison:
        assert self._script is not None
        summary = "By itself the graph could not finish." if self._own is None else self.told(self._script, self._own)
        measure, harm = self.harm(expected, actual)
        inputs = name_inputs(self, len(self._script.sequences))
        return AudioComparison(
            summary=summary, harm=harm, measure=measure, expected=self._script, actual=self._own, inputs=inputs
        )

    def prepare(self, inputs: Any, given: dict[str, Any]) -> Arrays:
        """Check the call and keep it. Returns the inputs that all steps share."""
        raise NotImplementedError

    def reference_performs(self) -> Sound:
        raise NotImplementedError

    def graph_performs(self, engine: Engine) -> Sound:
        raise NotImplementedError

    def reference_follows(self, script: Sound) -> Arrays:
        """In one pass."""
        raise NotImplementedError

    def graph_follows(self, engine: Engine, script: Sound) -> Arrays:
        """A step at a time, through the cache."""
        raise NotImplementedError

    def told(self, expected: Sound, actual: Sound) -> str:
        raise NotImplementedError

    def harm(self, expected: Arrays, actual: Arrays) -> tuple[str, float]:
        """The name of the measure, and its value."""
        raise NotImplementedError

    def _sample_text(self) -> Arrays:
        spec, axes = {name: self.spec.inputs[name] for name in ("input_ids", "attention_mask")}, self.spec.axes
        if self.configs.tokenizer is None:
            sizes = {name: axis.typical for name, axis in axes.items()}
            return draw_dummy_inputs(spec, axes, sizes, True, self.variant)
        made = tokenize(sentences(self.variant)[-_SAMPLE_ROWS:], self.configs.tokenizer, pad_left=False)
        return {name: array[:, : axes[SOURCE_LENGTH].longest] for name, array in zip(spec, made, strict=True)}


def relative_error(expected: np.ndarray, actual: np.ndarray) -> float:
    """The root of the mean squared difference, as a share of how much `expected` itself varies."""
    with np.errstate(all="ignore"):
        error = np.sqrt(np.mean(np.square(actual.astype(np.float64) - expected))) / (expected.std() or 1)
    return float(np.nan_to_num(error, nan=np.inf, posinf=np.inf))


def spectral_error(expected: np.ndarray, actual: np.ndarray) -> float:
    """Between two waveforms. It leaves phase aside, as the ear largely does."""
    return relative_error(magnitudes(expected), magnitudes(actual))
