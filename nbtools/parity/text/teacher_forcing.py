"""Teacher forcing: both sides are fed the same tokens, so that their logits can be compared at every position."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from nbtools.base import progress
from nbtools.base.errors import explain_errors
from nbtools.base.wording import format_count
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Port, Role
from nbtools.compat import transformers_caches
from nbtools.conversion.precision import in_float64, measured_rounding
from nbtools.data.inputs import positions_from
from nbtools.generation.request import Request
from nbtools.parity.case import Outputs, Pair
from nbtools.parity.measurements import KL
from nbtools.patching import apply_patches
from nbtools.patching.inference import inference_mode
from nbtools.runtime.decoder import Decoder, encode
from nbtools.runtime.engine import Engine

_ENCODED = "encoder_last_hidden_state"


@dataclass(frozen=True, eq=False)
class TeacherForcing:
    """The `Trial` of a model that generates text."""

    tokens: np.ndarray
    mask: np.ndarray
    source: dict[str, np.ndarray]
    width: int
    """How many of the tokens the graph takes in its prefill."""
    model: Any = None
    bundle: Bundle | None = None
    """The graphs whose way of running the PyTorch model has to mirror."""
    step_sizes: tuple[int, ...] = ()
    """How many tokens each of the first steps after the prefill takes. Every other step takes one."""
    description: str = "the samples"
    as_generation: bool = False
    """Whether to ask for the last position's logits alone, as generation does."""
    as_beams: bool = False
    """Whether the rows share their prefill, and change places before the last step, as beams do."""

    measure = KL

    @classmethod
    def of(cls, sequences: np.ndarray, request: Request, bundle: Bundle, model: Any = None) -> TeacherForcing:
        """On what `request` generated. The last token is fed too, so that a cached step is always measured."""
        spec, rows, width = bundle.text_spec, len(sequences), request.prompt_width(sequences)
        assert spec is not None
        inputs = {name: np.repeat(array, rows // len(array), axis=0) for name, array in request.inputs.items()}
        mask = np.ones_like(sequences)
        if (given := inputs.get("decoder_attention_mask" if spec.encoder_input else "attention_mask")) is not None:
            mask[:, width - given.shape[1] : width] = given
        source = {
            name: array for name, array in inputs.items() if spec.encoder_input and not name.startswith("decoder_")
        }
        end = -1 if spec.has_position_table and mask.sum(axis=1).max() > (spec.declared_positions or 0) else None
        return cls(sequences[:, :end], mask[:, :end], source, width, model, bundle)

    @property
    def masks(self) -> list[np.ndarray]:
        return [self.mask, *(array for name, array in self.source.items() if name == "attention_mask")]

    @property
    def passes(self) -> list[tuple[int, int]]:
        """The first position of each pass of the decoder, and the one after its last."""
        ends = np.cumsum([0, self.width, *self.step_sizes]).tolist()
        return list(pairwise([*ends, *range(ends[-1] + 1, self.tokens.shape[1] + 1)]))

    def in_one_pass(self) -> TeacherForcing:
        return replace(self, width=self.tokens.shape[1], step_sizes=(), as_beams=False)

    def expected(self) -> Outputs:
        """From one pass with no cache where that gives the same, so that it shares nothing with the path under test."""
        with (
            apply_patches(inference_mode(self.model)),
            torch.no_grad(),
            explain_errors("The reference cannot run", "Pass the model that this graph came from."),
        ):
            if self._depends_on_passes:
                return {"logits": self._run_reference_in_passes()}
            output = self._run_reference(0, self.tokens.shape[1], use_cache=False)
            return {name: np.asarray(output[name]) for name in ("logits", _ENCODED) if name in output}

    def actual(self, engine: Engine) -> Outputs:
        """The prefill, and then each step. Last-token logits give one position for each of those."""
        rows = len(self.tokens)
        context = encode(engine, *self.source.values()) if self.source else None
        decoding = Decoder(engine, context, copies=rows if self.as_beams else 1, last_only=self.as_generation)
        positions, pieces, others = positions_from(self.mask), [], Outputs()
        order = np.arange(rows)[::-1] if self.as_beams else np.arange(rows)
        for start, end in self.passes:
            progress.report(f"teacher-forcing token {end}")
            if self.as_beams and end == self.tokens.shape[1]:
                decoding.reorder(order)
                order = np.arange(rows)
            logits = decoding.step(self.tokens[order, start:end], self.mask[order, :end], positions[order, start:end])
            pieces.append(logits[order] if self.as_beams else logits)
            others = others if start else self._collect_other_outputs(decoding)
        logits = np.concatenate(pieces, axis=1) if pieces[1:] else pieces[0]
        missing = self.tokens.shape[1] - logits.shape[1]
        if missing and not self.as_generation and not engine.bundle.named(engine.bundle.decoder, Role.LAST_LOGITS):
            # Any other graph owes logits for every token, and what it leaves out counts as wrong.
            logits = np.pad(logits, ((0, 0), (missing, 0), (0, 0)), constant_values=np.nan)
        return {"logits": logits, **others}

    def pair_up(self, expected: Outputs, actual: Outputs) -> Iterator[Pair]:
        sides = expected["logits"], actual["logits"]
        is_whole = all(logits.shape[1] == self.tokens.shape[1] for logits in sides)
        for number, (start, end) in enumerate(self.passes):
            theirs, ours = (self._pick(logits, number, is_whole) for logits in sides)
            tokens = format_count(end - start, "token")
            yield Pair("logits", theirs, ours, f"a step of {tokens} on a KV cache of {start:,}" if start else "")
        for name in sorted(expected.keys() & actual.keys() - {"logits"}):
            # A surgery may change how much of an exposed value one pass computes.
            if expected[name].shape == actual[name].shape:
                mask = self.source.get("attention_mask") if name == _ENCODED else None
                is_real = mask == 1 if mask is not None and mask.shape == actual[name].shape[:2] else ...
                yield Pair(name, expected[name][is_real], actual[name][is_real])

    def rounding(self, expected: Outputs) -> Mapping[str, float]:
        def at_real_tokens(outputs: Outputs) -> Outputs:
            return {**outputs, "logits": outputs["logits"][self.mask == 1]}

        def run(model: Any) -> Outputs:
            return at_real_tokens(replace(self, model=model, source=in_float64(self.source)).expected())

        return measured_rounding(self.model, run, at_real_tokens(expected))

    def harm(self, expected: Outputs, actual: Outputs) -> float:
        """Blame calls this for every module, and PyTorch is several times quicker at it than NumPy."""
        is_real = self.mask[:, -actual["logits"].shape[1] :] == 1
        sides = (side["logits"][:, -is_real.shape[1] :][is_real] for side in (expected, actual))
        log_p, log_q = (torch.from_numpy(logits).log_softmax(-1, dtype=torch.float64) for logits in sides)
        kl = float(torch.where(log_p.isneginf(), 0, log_p.exp() * (log_p - log_q)).sum(-1).mean())
        return np.inf if np.isnan(kl) else max(kl, 0.0)

    def _pick(self, logits: np.ndarray, number: int, is_whole: bool) -> np.ndarray:
        """The logits of one pass, as (token, vocabulary): at every real token, or at the last one of each row."""
        start, end = self.passes[number]
        mask = self.mask[:, start:end]
        if is_whole:
            return logits[:, start:end].reshape(-1, logits.shape[-1]) if mask.all() else logits[:, start:end][mask == 1]
        if logits.shape[1] < self.tokens.shape[1]:
            return logits[:, number]
        return np.asarray(logits[np.arange(len(mask)), start + mask.cumsum(axis=1).argmax(axis=1)])

    def _collect_other_outputs(self, decoding: Decoder) -> Outputs:
        """What the prefill gave beside logits. At padded positions an exposed value depends on the kernel."""
        encoded = decoding.context.get(Port(Role.ENCODED))
        outputs = {} if encoded is None else {_ENCODED: encoded}
        if all(mask.all() for mask in self.masks):
            attentions = {f"cross_attentions.{layer}": each for layer, each in enumerate(decoding.cross_attentions)}
            outputs |= decoding.outputs | attentions
        return outputs

    @property
    def _depends_on_passes(self) -> bool:
        """Under longrope and dynamic RoPE, a token's logits depend on how long the text was when it was fed."""
        spec = self.bundle.text_spec if self.bundle else None
        return bool(spec and spec.rope_changes_after and self.tokens.shape[1] > spec.rope_changes_after)

    def _run_reference_in_passes(self) -> np.ndarray:
        assert self.bundle is not None
        has_cache, limit = self.bundle.named(self.bundle.decoder, Role.PAST), self.bundle.text_spec.rebuilds_cache_after
        cache, pieces = None, []
        for start, end in self.passes:
            if not has_cache or (limit and start <= limit < end):
                cache = None
            output = self._run_reference(
                0 if cache is None else start, end, use_cache=True, **{transformers_caches.ARGUMENT: cache}
            )
            cache = output[transformers_caches.ARGUMENT]
            pieces.append(np.asarray(output.logits[:, start - end :]))
        return np.concatenate(pieces, axis=1)

    def _run_reference(self, start: int, end: int, **more: Any) -> Any:
        prefix = "decoder_" if self.source else ""
        inputs = {f"{prefix}input_ids": self.tokens[:, start:end], f"{prefix}attention_mask": self.mask[:, :end]}
        if self.bundle and self.bundle.named(self.bundle.decoder, Role.POSITIONS):
            inputs[f"{prefix}position_ids"] = positions_from(self.mask)[:, start:end]
        tensors = {name: torch.tensor(array) for name, array in (self.source | inputs).items()}
        return self.model(**tensors, **more, return_dict=True)
