"""Test cases for a model that generates text. Each is teacher-forced, and ends in a decode step on the KV cache."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from nbtools.base.wording import format_count
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Role
from nbtools.data.cases import LONG_TEXT, CaseShape, build_mask
from nbtools.data.dummy_inputs import draw_encoder_input
from nbtools.data.samples import HELD_OUT_TEXTS, RANKING_TEXTS
from nbtools.data.text import tokenize
from nbtools.parity.cases.choosing import NUMBERS_PER_POSITION, choose_cases, describe_case, describe_length
from nbtools.parity.cases.targets import Targets
from nbtools.parity.text.teacher_forcing import TeacherForcing
from nbtools.runtime.layout import get_capacity

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedTokenizerBase

# The decode step that ends a test case shows whether the passes before it have left the right KV cache.
_LAST_STEP = 1


class TextCases:
    """Builds the teacher-forced test cases for one bundle."""

    def __init__(
        self, bundle: Bundle, model: torch.nn.Module, tokenizer: PreTrainedTokenizerBase | None, is_real_text: bool
    ) -> None:
        """With `is_real_text` all cases hold real text, as a lossy graph needs, if there is a `tokenizer`."""
        self._is_real_text = is_real_text
        self._bundle = bundle
        self._spec = bundle.text_spec
        self._model = model
        self._capacity = get_capacity(bundle)
        self._roles = {port.role for port in bundle.ports[bundle.decoder].values()}
        self._rng = np.random.default_rng(0)
        self._passages = (
            [tokenize(text, tokenizer)[0][0] for text in (*RANKING_TEXTS, *HELD_OUT_TEXTS)] if tokenizer else []
        )

    def build(self, targets: Targets) -> Iterator[TeacherForcing]:
        """Yield the shared test cases, and those for `logits_to_keep` and beam reordering if the graph has them."""
        encoder_input = self._spec.encoder_input
        reads_text = encoder_input is None or encoder_input.kind == "text"
        numbers = 0 if reads_text else draw_encoder_input(self._bundle, 1, 2).size

        def positions_per_row(case: CaseShape) -> float:
            return case.past + case.length + _LAST_STEP + numbers / NUMBERS_PER_POSITION

        for case, token in choose_cases(self._bundle, targets, positions_per_row, reads_text):
            if token is None or token < max(self._spec.vocab_size, (encoder_input and encoder_input.vocab_size) or 0):
                yield self._build_case(case, token)
        if Role.LOGITS_TO_KEEP in self._roles:
            for case in (CaseShape(rows=1, length=3, past=2), CaseShape(rows=3, length=4, padding="left")):
                test_case = self._build_case(case)
                yield replace(
                    test_case, last_logits_only=True, description=f"{test_case.description}, logits_to_keep=1"
                )
        if Role.INDIRECTION in self._roles:
            yield self._build_beams()

    def _build_case(self, case: CaseShape, token: int | None = None) -> TeacherForcing:
        encoder_input = self._spec.encoder_input
        rows = self._fit_rows(case)
        prefill, steps = self._plan_passes(case)
        total = prefill + sum(steps)
        mask = np.ones((rows, total), np.int64)
        if encoder_input is None and Role.MASK in self._roles:
            mask[:, :prefill] = build_mask(rows, prefill, case.padding)
        tokens = self._draw_tokens(mask, self._spec.vocab_size, token)
        inputs = self._build_encoder_inputs(case, rows, token) if encoder_input else {}
        sizes = [describe_length(prefill)]
        if steps and steps[0] > 1:
            sizes = [f"{format_count(steps[0], 'token')} on a KV cache of {prefill:,}"]
        if "attention_mask" in inputs:
            sizes.append(f"an encoder input of {inputs['attention_mask'].shape[1]:,}")
        is_padded = not all(each.all() for each in (mask, inputs.get("attention_mask", mask)))
        description = describe_case(rows, sizes, case.padding if is_padded else "none", token)
        return TeacherForcing(tokens, mask, inputs, prefill, self._model, self._bundle, tuple(steps), description)

    def _build_beams(self) -> TeacherForcing:
        """Build a case whose rows share a prefill and are reordered before the last step, as in beam search."""
        test_case = self._build_case(CaseShape(rows=3, length=2, past=3))
        test_case.tokens[:, : test_case.prefill_length] = test_case.tokens[:1, : test_case.prefill_length]
        inputs = {name: array[:1].repeat(len(array), axis=0) for name, array in test_case.encoder_inputs.items()}
        return replace(
            test_case, encoder_inputs=inputs, step_sizes=(), as_beams=True, description="3 beams that change places"
        )

    def _fit_rows(self, case: CaseShape) -> int:
        """Limit the batch to a static cache's slots if RoPE depends on the length, since more rows run in turns."""
        slots = self._capacity.slots if self._spec.rope_changes_after else None
        return min(filter(None, (case.rows, slots, self._spec.verified_limits.get("rows"))))

    def _plan_passes(self, case: CaseShape) -> tuple[int, list[int]]:
        """Return the lengths of the prefill and of each decode step, cut to what the model and its KV cache hold."""
        spec = self._spec
        total = case.past + case.length + _LAST_STEP
        # Rotary embeddings run on beyond the declared positions, and a threshold may lie there.
        is_limited = spec.has_position_table or not case.past
        longest = self._capacity.longest(spec.declared_positions if is_limited else None)
        total = min(filter(None, (total, longest, spec.verified_limits.get("length"))))
        if Role.PAST not in self._roles or total == 1:
            return max(1, min(total, case.past + case.length)), []
        prefill = min(case.past or case.length, total - _LAST_STEP)
        several = total - _LAST_STEP - prefill
        if spec.rope_changes_after and total > spec.rope_changes_after:
            return prefill, [1] * (total - prefill)
        return prefill, [several, _LAST_STEP] if several else [_LAST_STEP]

    def _build_encoder_inputs(self, case: CaseShape, rows: int, token: int | None) -> dict[str, np.ndarray]:
        encoder_input = self._spec.encoder_input
        assert encoder_input is not None
        limits = encoder_input.longest, self._capacity.source_length, self._spec.verified_limits.get("source_length")
        length = min(filter(None, (case.source_length, *limits)))
        mask = build_mask(rows, length, case.padding)
        if encoder_input.vocab_size:
            inputs = {encoder_input.name: self._draw_tokens(mask, encoder_input.vocab_size, token)}
        else:
            inputs = {encoder_input.name: draw_encoder_input(self._bundle, rows, length)}
        return {**inputs, "attention_mask": mask} if encoder_input.is_masked else inputs

    def _needs_text(self, mask: np.ndarray, vocab_size: int) -> bool:
        """Whether a case gets real text.

        A long run of random tokens has outliers whose rounding only a slow pass in float64 can judge. That is worth it
        only for a vocabulary so small that those tokens cover it.
        """
        return bool(self._passages) and (self._is_real_text or LONG_TEXT <= mask.shape[1] < vocab_size)

    def _draw_tokens(self, mask: np.ndarray, vocab_size: int, token: int | None) -> np.ndarray:
        """Draw token ids in the shape of `mask`: ending in `token` if it is given, else real text, else random."""
        tokens = self._rng.integers(0, vocab_size, mask.shape)
        # M2M-100 skips pad tokens when it counts positions, but not those in its cache, so PyTorch has two answers.
        # Read from the dict, since Idefics3's config warns when it is asked for the attribute.
        if isinstance(pad := getattr(getattr(self._model, "config", None), "__dict__", {}).get("pad_token_id"), int):
            tokens[tokens == pad] = (pad + 1) % vocab_size
        if token is not None and token < vocab_size:
            tokens[:, -2:] = token
        elif self._needs_text(mask, vocab_size) and max(passage.max() for passage in self._passages) < vocab_size:
            for row, is_real in enumerate(mask == 1):
                first = int(self._rng.integers(len(self._passages)))
                text = np.concatenate(self._passages[first:] + self._passages[:first])
                tokens[row, is_real] = np.resize(text, is_real.sum())
        return tokens
