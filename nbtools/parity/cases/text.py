"""Test cases for a model that generates text. Each is teacher-forced, and ends in a step through the KV cache."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from nbtools.base.wording import format_count
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Role
from nbtools.data.cases import CaseShape, build_mask
from nbtools.data.dummy_inputs import draw_encoder_input
from nbtools.data.samples import HELD_OUT_TEXTS, RANKING_TEXTS
from nbtools.data.text import tokenize
from nbtools.parity.cases.choosing import NUMBERS_PER_POSITION, choose_cases, describe_case, describe_length
from nbtools.parity.cases.targets import Targets
from nbtools.parity.text.teacher_forcing import TeacherForcing
from nbtools.runtime.layout import get_capacity

# The step that ends a test case shows whether the passes before it have left the right KV cache.
_LAST_STEP = 1


class TextCases:
    def __init__(self, bundle: Bundle, model: Any, tokenizer: Any = None) -> None:
        """With a `tokenizer` the tokens are real text, as a lossy graph needs. Random ones reach more of the model."""
        self._bundle, self._spec, self._model, self._room = bundle, bundle.text_spec, model, get_capacity(bundle)
        self._roles = {port.role for port in bundle.ports[bundle.decoder].values()}
        self._random = np.random.default_rng(0)
        self._passages = (
            [tokenize(text, tokenizer)[0][0] for text in (*RANKING_TEXTS, *HELD_OUT_TEXTS)] if tokenizer else []
        )

    def build(self, targets: Targets) -> Iterator[TeacherForcing]:
        source = self._spec.encoder_input
        reads_text = source is None or source.kind == "text"
        numbers = 0 if reads_text else draw_encoder_input(self._bundle, 1, 2).size

        def positions_per_row(case: CaseShape) -> float:
            return case.past + case.length + _LAST_STEP + numbers / NUMBERS_PER_POSITION

        for case, token in choose_cases(self._bundle, targets, positions_per_row, reads_text):
            if token is None or token < max(self._spec.vocab_size, (source and source.vocab_size) or 0):
                yield self._build_case(case, token)
        if Role.LOGITS_TO_KEEP in self._roles:
            for case in (CaseShape(rows=1, length=3, past=2), CaseShape(rows=3, length=4, padding="left")):
                forcing = self._build_case(case)
                yield replace(forcing, as_generation=True, description=f"{forcing.description}, logits_to_keep=1")
        if Role.INDIRECTION in self._roles:
            yield self._build_beams()

    def _build_case(self, case: CaseShape, token: int | None = None) -> TeacherForcing:
        source = self._spec.encoder_input
        rows, (prefill, steps) = self._fit_rows(case), self._plan_passes(case)
        total = prefill + sum(steps)
        mask = np.ones((rows, total), np.int64)
        if source is None and Role.MASK in self._roles:
            mask[:, :prefill] = build_mask(rows, prefill, case.padding)
        tokens = self._draw_tokens(mask, self._spec.vocab_size, token)
        inputs = self._build_source(case, rows, token) if source else {}
        sizes = [describe_length(prefill)]
        if steps and steps[0] > 1:
            sizes = [f"{format_count(steps[0], 'token')} on a KV cache of {prefill:,}"]
        if "attention_mask" in inputs:
            sizes.append(f"an encoder input of {inputs['attention_mask'].shape[1]:,}")
        is_padded = not all(each.all() for each in (mask, inputs.get("attention_mask", mask)))
        description = describe_case(rows, sizes, case.padding if is_padded else "none", token)
        return TeacherForcing(tokens, mask, inputs, prefill, self._model, self._bundle, tuple(steps), description)

    def _build_beams(self) -> TeacherForcing:
        forcing = self._build_case(CaseShape(rows=3, length=2, past=3))
        forcing.tokens[:, : forcing.width] = forcing.tokens[:1, : forcing.width]
        source = {name: array[:1].repeat(len(array), axis=0) for name, array in forcing.source.items()}
        return replace(forcing, source=source, step_sizes=(), as_beams=True, description="3 beams that change places")

    def _fit_rows(self, case: CaseShape) -> int:
        """Rows beyond a static cache's slots take turns, which changes what longrope and dynamic RoPE see."""
        slots = self._room.slots if self._spec.rope_changes_after else None
        return min(filter(None, (case.rows, slots, self._spec.verified_limits.get("rows"))))

    def _plan_passes(self, case: CaseShape) -> tuple[int, list[int]]:
        """The length of the prefill and of each step, cut down to what the model and its KV cache hold."""
        spec, total = self._spec, case.past + case.length + _LAST_STEP
        # Rotary embeddings run on beyond the declared positions, and a threshold may lie there.
        is_limited = spec.has_position_table or not case.past
        longest = self._room.longest(spec.declared_positions if is_limited else None)
        total = min(filter(None, (total, longest, spec.verified_limits.get("length"))))
        if Role.PAST not in self._roles or total == 1:
            return max(1, min(total, case.past + case.length)), []
        prefill = min(case.past or case.length, total - _LAST_STEP)
        several = total - _LAST_STEP - prefill
        if spec.rope_changes_after and total > spec.rope_changes_after:
            return prefill, [1] * (total - prefill)
        return prefill, [several, _LAST_STEP] if several else [_LAST_STEP]

    def _build_source(self, case: CaseShape, rows: int, token: int | None) -> dict[str, np.ndarray]:
        source = self._spec.encoder_input
        assert source is not None
        limits = source.longest, self._room.source_length, self._spec.verified_limits.get("source_length")
        length = min(filter(None, (case.source_length, *limits)))
        mask = build_mask(rows, length, case.padding)
        if source.vocab_size:
            inputs = {source.name: self._draw_tokens(mask, source.vocab_size, token)}
        else:
            inputs = {source.name: draw_encoder_input(self._bundle, rows, length)}
        return {**inputs, "attention_mask": mask} if source.is_masked else inputs

    def _draw_tokens(self, mask: np.ndarray, vocab_size: int, token: int | None) -> np.ndarray:
        tokens = self._random.integers(0, vocab_size, mask.shape)
        if token is not None and token < vocab_size:
            tokens[:, -2:] = token
        elif self._passages and max(passage.max() for passage in self._passages) < vocab_size:
            for row, is_real in enumerate(mask == 1):
                first = int(self._random.integers(len(self._passages)))
                text = np.concatenate(self._passages[first:] + self._passages[:first])
                tokens[row, is_real] = np.resize(text, is_real.sum())
        return tokens
