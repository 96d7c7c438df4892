"""The last check of a text model's export: `generate` on the graphs against the model's own `generate`.

The other checks call `forward` with a KV cache that the export builds. They cannot see what a model does in its
`generate`, its `prepare_inputs_for_generation` or its cache class.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig, GenerationMixin

from nbtools.base.errors import Error, explain_errors, summarize_error
from nbtools.bundle.roles import Role
from nbtools.bundle.specs import TextSpec
from nbtools.conversion.plan import BATCH, LARGEST_TRIED, LENGTH, PAST, SOURCE_LENGTH, Case, PartPlan, build_inputs
from nbtools.conversion.quiet import quiet
from nbtools.conversion.tracing.capture import PATCH_ADVICE
from nbtools.conversion.verification import cost
from nbtools.conversion.verification.checks import Check, Verification
from nbtools.conversion.verification.lockstep import (
    Divergence,
    Follower,
    SearchStep,
    call_own_generate,
    describe_token_difference,
    largest_error,
    record_search,
    seed_and_silence,
)
from nbtools.conversion.verification.oracle import Oracle
from nbtools.data.cases import LONG_TEXT, build_mask
from nbtools.data.dummy_media import draw_prompts
from nbtools.data.inputs import compute_position_ids
from nbtools.data.media import extend_token_types, replace_generated_placeholders, select_media
from nbtools.data.metrics import compute_tolerance, needs_float64_check
from nbtools.generation.generator import GeneratorFactory
from nbtools.generation.settings import find_refused_settings, without_tuning
from nbtools.runtime.engine import Engine

GENERATE = "generate"
"""The name that these checks have in place of a graph's."""
NEW_TOKENS = "new_tokens"

_PROMPT, _FEW_NEW_TOKENS, _MANY_NEW_TOKENS = 9, 3, 16
# A case for a threshold starts this far below it, and ends as far above.
_MARGIN = 2
_SHORTEST_LONG_TEXT = 256
_MEDIA, _ITEMS_BY_ROW = "images_or_recordings", (2, 0, 1)
# These settings only end a search early. The first depends on the clock, and the second needs a tokenizer.
_DISABLED_SETTINGS = ("max_time", "stop_strings")


class GenerateDiffers(Error):
    """The graphs match `forward`, but the model's own `generate` does something more. No fallback would help."""


class CannotCompare(Error):
    """One side cannot generate at all. The export goes on, with this message as a note in its record."""


@quiet("transformers")
def verify_generation(
    oracle: Oracle, engine: Engine, first: PartPlan, text: TextSpec, create_generator: GeneratorFactory
) -> Verification:
    """Compare `generate` on the export with the model's own, on a few test cases.

    `first` is the plan of the graph that reads the prompt or the encoder input.
    """
    cases, notes = _plan_cases(oracle.model, text)
    checks: list[Check] = []
    try:
        comparison = _GenerateComparison(oracle, engine, first, text, create_generator)
    except CannotCompare as reason:
        return Verification((), (str(reason),))
    for case in cases:
        try:
            checks.append(comparison.check(case))
        except CannotCompare as reason:
            notes.append(str(reason))
    return Verification(tuple(checks), tuple(dict.fromkeys([*comparison.notes, *notes])))


def _plan_cases(model: torch.nn.Module, text: TextSpec) -> tuple[list[Case], list[str]]:
    """Plan a padded batch, a case across each length threshold, and a long text. Notes name the skipped thresholds."""
    encoder_input = text.encoder_input
    max_positions = text.declared_positions if text.has_position_table else None
    routine = cost.count_affordable_tokens(model, 0)
    targeted = min(cost.count_affordable_tokens(model, 0, cost.TARGETED), LARGEST_TRIED[LENGTH])
    is_cheap = routine >= LONG_TEXT

    def make_case(rows: int, prompt: int, new: int, encoder_length: int = _PROMPT) -> Case:
        new = min(new, max_positions // 2) if max_positions else new
        sizes = {
            BATCH: rows,
            LENGTH: min(prompt, max_positions - new) if max_positions else prompt,
            PAST: 0,
            NEW_TOKENS: new,
        }
        if encoder_input and encoder_input.is_masked:
            sizes[SOURCE_LENGTH] = min(encoder_length, encoder_input.longest or encoder_length)
        return Case(sizes, padded=rows > 1 and (encoder_input is None or encoder_input.is_masked))

    # An encoder with a fixed input size is expensive for each row, and has no padding to test.
    rows = 3 if is_cheap else 1 if encoder_input and not encoder_input.is_masked else 2
    cases = [make_case(rows, 1 if encoder_input else _PROMPT, _MANY_NEW_TOKENS if is_cheap else _FEW_NEW_TOKENS)]
    if text.media:
        sizes = {BATCH: len(_ITEMS_BY_ROW), _MEDIA: sum(_ITEMS_BY_ROW), NEW_TOKENS: _FEW_NEW_TOKENS}
        cases.append(Case(sizes, padded=True))
    notes = []
    for length in (length for length in text.thresholds if length < (max_positions or np.inf)):
        if length > targeted:
            notes.append(f"generate was not compared with PyTorch's across {length} tokens, which is too long to try.")
        else:
            prompt = max(1, length - _MARGIN)
            cases.append(make_case(2 if 2 * length <= targeted else 1, prompt, length + _MARGIN + 1 - prompt))
    longest = min(targeted if list_overrides(model) else routine, LONG_TEXT)
    if (encoder_input is None or encoder_input.is_masked) and (longest >= _SHORTEST_LONG_TEXT or list_overrides(model)):
        prompt = 1 if encoder_input else max(_PROMPT, longest - _FEW_NEW_TOKENS)
        cases.append(make_case(1, prompt, _FEW_NEW_TOKENS, max(_PROMPT, longest)))
    return cases, notes


class _GenerateComparison:
    """Runs `generate` on the export and on PyTorch, with the same inputs and settings."""

    def __init__(
        self, oracle: Oracle, engine: Engine, first: PartPlan, text: TextSpec, create_generator: GeneratorFactory
    ) -> None:
        self._oracle, self._engine, self._first, self._text = oracle, engine, first, text
        if not hasattr(oracle.model, "generate"):
            raise CannotCompare("generate was not compared with PyTorch's, since the model has no generate method.")
        try:
            self._generator = create_generator(text)
            self._settings, self.notes = choose_settings(self._generator.configs.generation)
        except Error as error:
            raise CannotCompare(f"generate was not compared with PyTorch's, and does not run: {error}") from error
        self._settings.update(self._generator.comparison_settings)
        if text.rope_changes_after and not engine.bundle.named(engine.bundle.decoder, Role.PAST):
            self._settings["use_cache"] = False

    def check(self, case: Case) -> Check:
        """Compare the two on dummy inputs of these sizes, and raise if they differ."""
        inputs = self._make_inputs(case)
        new = case.size(NEW_TOKENS)
        settings = {**self._settings, "max_new_tokens": new}
        if _MEDIA in case.sizes:
            # `forward` explains a failure, and takes the images of one sequence for each prompt.
            settings |= {"num_beams": 1, "num_return_sequences": 1}
        check, steps = self._compare(case, inputs, settings)
        # Every row may have ended early. A short case needs one step with the KV cache, and a longer one every step.
        if 0 < steps < (new if new > _FEW_NEW_TOKENS else min(new, 2)):
            check, _ = self._compare(case, inputs, {**settings, "min_new_tokens": new})
        return check

    def _make_inputs(self, case: Case) -> dict[str, np.ndarray]:
        if _MEDIA in case.sizes:
            return draw_prompts(self._text, _ITEMS_BY_ROW)
        encoder_input = self._text.encoder_input
        shape = case.size(BATCH), case.size(LENGTH)
        token_ids = np.random.default_rng(shape).integers(0, self._text.vocab_size, shape)
        if encoder_input is None:
            mask = build_mask(*shape, "left" if case.padded else "none", shortest=max(1, shape[1] - 5))
            return {"input_ids": token_ids, "attention_mask": mask}
        arrays = build_inputs(self._first, case)
        inputs = {name: arrays[name] for name in (encoder_input.name, "attention_mask") if name in arrays}
        return inputs if shape[1] == 1 else {**inputs, "decoder_input_ids": token_ids[:, 1:]}

    def _compare(self, case: Case, inputs: Mapping[str, np.ndarray], settings: Mapping[str, Any]) -> tuple[Check, int]:
        """Run both sides once. Return the check, and the number of steps that PyTorch took."""
        tensors = {name: torch.tensor(array) for name, array in inputs.items()}
        expected, steps = record_own_generate(self._oracle.model, {**tensors, **settings})
        try:
            request = self._generator.request(self._engine.bundle, None, {**inputs, **settings})
            self._generator.adapter(self._engine)
        except Error as cause:
            raise CannotCompare(f"generate was not compared with PyTorch's, and refuses the call: {cause}") from cause

        def generate() -> Any:
            # Asking for scores makes the generation adapter use transformers' own loop, whose steps can be observed.
            return self._generator.adapter(self._engine).generate(**request.arguments(), output_scores=True)

        def measure_rounding(step: SearchStep) -> float:
            return self._oracle.measure_last_rounding(self._build_forward_inputs(inputs, step))

        try:
            error, tolerance = compare_searches(generate, expected, steps, measure_rounding)
        except Divergence as divergence:
            raise self._explain_divergence(divergence, case, inputs, steps) from None
        return Check(GENERATE, case, "logits" if steps else "tokens", error, tolerance), len(steps)

    def _build_forward_inputs(self, inputs: Mapping[str, np.ndarray], step: SearchStep) -> dict[str, np.ndarray]:
        """Build the inputs with which `forward`, without a KV cache, gives the logits of `step`."""
        rows, length = step.token_ids.shape
        media = select_media(self._text, inputs)
        repeated = {name: each.repeat(rows // len(each), axis=0) for name, each in inputs.items() if name not in media}
        if self._text.encoder_input:
            return {**repeated, "decoder_input_ids": step.token_ids}
        mask = repeated["attention_mask"]
        mask = np.pad(mask, ((0, 0), (0, length - mask.shape[1])), constant_values=1)
        bundle = self._engine.bundle
        token_ids = replace_generated_placeholders(self._text, media, step.token_ids, inputs["input_ids"].shape[1])
        one_pass = {"input_ids": token_ids, "attention_mask": mask, **extend_token_types(self._text, media, length)}
        if bundle.named(bundle.decoder, Role.POSITIONS) and self._text.generate_positions == "mask":
            one_pass["position_ids"] = compute_position_ids(mask)
        return one_pass

    def _explain_divergence(
        self, divergence: Divergence, case: Case, inputs: Mapping[str, np.ndarray], steps: list[SearchStep]
    ) -> Error:
        """Build the error. It blames the graphs if `forward` agrees with the model's `generate`, and otherwise that."""
        if divergence.logits is not None:
            step = steps[divergence.step]
            forward = self._oracle.compute_logits(**self._build_forward_inputs(inputs, step))[:, -1]
            ours, theirs = (
                largest_error(_log_softmax(logits), _log_softmax(forward))
                for logits in (divergence.logits, step.logits)
            )
            if theirs < ours:
                return Error(
                    f"The export does not match PyTorch when it generates, at {case}: {divergence}. The model's "
                    f"generate agrees with its forward pass there, so the fault is in the graphs. {PATCH_ADVICE}"
                )
        return blame_own_generate(self._oracle.model, f"at {case}, {divergence}")


def choose_settings(saved: GenerationConfig) -> tuple[dict[str, Any], list[str]]:
    """Choose overrides with which both sides can run the `saved` generation config. Note each unsupported setting."""
    settings = without_tuning(
        saved, {name: None for name in _DISABLED_SETTINGS if getattr(saved, name, None) is not None}
    )
    refused = find_refused_settings({**vars(saved), **settings})
    notes = [
        f"The model's generation_config sets {name}, which is not supported: {reason}. generate needs {name}=None."
        for name, reason in refused.items()
    ]
    return {**settings, **dict.fromkeys(refused)}, notes


def record_own_generate(model: torch.nn.Module, arguments: Mapping[str, Any]) -> tuple[Any, list[SearchStep]]:
    """Return the result of the model's `generate`, and its steps. A model with a custom loop yields no steps."""
    try:
        with record_search() as steps:
            return call_own_generate(model, arguments), steps
    except Error:
        raise
    except Exception as error:
        raise CannotCompare(
            f"generate was not compared with PyTorch's, which itself fails: {summarize_error(error)}"
        ) from error


def compare_searches(
    generate: Callable[[], Any],
    expected: Any,
    steps: list[SearchStep],
    measure_rounding: Callable[[SearchStep], float] | None = None,
    compare_results: Callable[[Any, Any], None] | None = None,
) -> tuple[float, float]:
    """Check `generate` against PyTorch's `steps` and result. Return the largest error of a logit, and the tolerance."""
    compare_results = compare_results or _compare_tokens

    def run() -> Any:
        with seed_and_silence(), explain_errors("The export cannot generate", "Check the model's generation_config."):
            return generate()

    if not steps:
        with record_search() as own_steps:
            actual = run()
        if not _diverges_at_a_tie(actual, expected, own_steps):
            compare_results(actual, expected)
        return 0.0, 0.0
    follower = Follower(steps)
    while True:
        try:
            with follower.following():
                actual = run()
            compare_results(actual, expected)
            return follower.error, follower.tolerance
        except Divergence as divergence:
            # Some models amplify rounding errors. Widen the tolerance by what a float64 pass shows, and try again.
            if measure_rounding is None or not needs_float64_check(divergence.error, follower.tolerance):
                raise
            if (measured := measure_rounding(steps[divergence.step])) < divergence.error:
                raise
            follower = Follower(steps, measured)


def blame_own_generate(model: torch.nn.Module, finding: str) -> GenerateDiffers:
    """Build the error for a model whose own `generate` does more than transformers' does."""
    overrides = list_overrides(model)
    cause = f"It overrides {', '.join(overrides)}" if overrides else "It may keep state, or a cache of its own"
    return GenerateDiffers(
        f"The graphs match the forward pass of {type(model).__name__}, but its own generate does something that "
        f"s.generate would not: {finding}. {cause}. Export the class without that, and pass what it does to s.generate "
        "as settings or logits processors; or export only the forward pass, with task='forward'."
    )


def list_overrides(model: torch.nn.Module) -> list[str]:
    """Name the methods of transformers' `generate` that the model replaces, each with its class."""
    found = []
    for name in (name for name, value in vars(GenerationMixin).items() if callable(value) and name[:2] != "__"):
        owner = next((each for each in (model, *type(model).__mro__) if name in vars(each)), GenerationMixin)
        if owner is not GenerationMixin:
            found.append(f"{owner.__name__}.{name}" if isinstance(owner, type) else name)
    return found


def _get_sequences(output: Any) -> np.ndarray | None:
    sequences = output.get("sequences") if isinstance(output, Mapping) else output
    return sequences.numpy() if isinstance(sequences, torch.Tensor) else None


def _compare_tokens(actual: Any, expected: Any) -> None:
    ours, theirs = _get_sequences(actual), _get_sequences(expected)
    if ours is None or theirs is None:
        raise Divergence(f"PyTorch returns a {type(expected).__name__}, and no token ids")
    if not np.array_equal(ours, theirs):
        raise Divergence(f"the returned tokens differ: {describe_token_difference(ours, theirs)}")


def _diverges_at_a_tie(actual: Any, expected: Any, own_steps: list[SearchStep]) -> bool:
    """Check whether two greedy searches first differ at two tokens whose scores are equal within the tolerance."""
    ours, theirs = _get_sequences(actual), _get_sequences(expected)
    if ours is None or theirs is None or ours.shape != theirs.shape or np.array_equal(ours, theirs):
        return False
    column, row = np.argwhere((ours != theirs).T)[0]
    step = next((step for step in own_steps if step.token_ids.shape == (len(ours), column)), None)
    if step is None or not 0 <= theirs[row, column] < step.scores.shape[1]:
        return False
    gap = step.scores[row, ours[row, column]] - step.scores[row, theirs[row, column]]
    return bool(abs(gap) <= compute_tolerance(step.logits))


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    return np.asarray(torch.tensor(logits).log_softmax(-1))
