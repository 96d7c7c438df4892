"""Teacher forcing: both sides are fed the same tokens, so that their logits can be compared at every position."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from nbtools.base import progress
from nbtools.base.errors import explain_errors
from nbtools.base.mapped_arrays import is_large_output, map_chunks
from nbtools.base.wording import format_count
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Port, Role
from nbtools.compat import transformers_caches
from nbtools.conversion.precision import in_float64, measure_rounding_error
from nbtools.data.inputs import compute_position_ids
from nbtools.data.media import Arrays, extend_token_types, replace_generated_placeholders, select_media
from nbtools.generation.generator import Generator
from nbtools.generation.request import Request
from nbtools.parity.case import Outputs, Pair
from nbtools.parity.measurements import KL
from nbtools.parity.text.token_scores import score_tokens
from nbtools.patching import apply_patches
from nbtools.patching.inference import inference_mode
from nbtools.runtime.decoder import Decoder, EncoderState, encode
from nbtools.runtime.engine import Engine

_ENCODER_OUTPUT = "encoder_last_hidden_state"


@dataclass(frozen=True, eq=False)
class TeacherForcing:
    """The test case of a model that generates text: a prefill and then decode steps, on fixed tokens."""

    tokens: np.ndarray
    mask: np.ndarray
    encoder_inputs: dict[str, np.ndarray]
    prefill_length: int
    """How many of the tokens the graph takes in its prefill."""
    model: torch.nn.Module | None = None
    bundle: Bundle | None = None
    """The graphs, whose position ids and KV cache handling the reference has to mirror."""
    step_sizes: tuple[int, ...] = ()
    """How many tokens each of the first steps after the prefill takes. Every other step takes one."""
    description: str = "the samples"
    last_logits_only: bool = False
    """Whether to ask for the last position's logits alone, as generation does."""
    as_beams: bool = False
    """Whether the rows share their prefill, and change places before the last step, as beams do."""
    media: Arrays = field(default_factory=dict)
    """The images or audio of a multimodal prompt, with its token types."""
    encode_media: Callable[[Engine], EncoderState] | None = None

    measure = KL

    @classmethod
    def from_generation(
        cls,
        sequences: np.ndarray,
        request: Request,
        bundle: Bundle,
        model: torch.nn.Module | None,
        generator: Generator,
    ) -> TeacherForcing:
        """Build the case from the `sequences` that `request` generated.

        The last token is fed too, so that there is always a decode step to compare.
        """
        spec = bundle.text_spec
        rows = len(sequences)
        prefill_length = request.prompt_width(sequences)
        media = select_media(spec, request.inputs)
        inputs = {name: each.repeat(rows // len(each), 0) for name, each in request.inputs.items() if name not in media}
        mask = np.ones_like(sequences)
        if (given := inputs.get("decoder_attention_mask" if spec.encoder_input else "attention_mask")) is not None:
            mask[:, prefill_length - given.shape[1] : prefill_length] = given
        encoder_inputs = {
            name: array for name, array in inputs.items() if spec.encoder_input and not name.startswith("decoder_")
        }
        # Generation never feeds its last token, which may therefore lie beyond the position table.
        end = -1 if spec.has_position_table and mask.sum(axis=1).max() > (spec.declared_positions or 0) else None
        tokens = replace_generated_placeholders(spec, media, sequences[:, :end], prefill_length)
        encode_media = partial(generator.encode_media, inputs=request.inputs) if media else None
        case = cls(tokens, mask[:, :end], encoder_inputs, prefill_length, model, bundle)
        media |= generator.list_reference_positions(request.inputs, tokens.shape[1])
        return replace(case, media=media, encode_media=encode_media)

    @property
    def masks(self) -> list[np.ndarray]:
        return [self.mask, *(array for name, array in self.encoder_inputs.items() if name == "attention_mask")]

    @property
    def passes(self) -> list[tuple[int, int]]:
        """The start and end position of each decoder pass."""
        ends = np.cumsum([0, self.prefill_length, *self.step_sizes]).tolist()
        return list(pairwise([*ends, *range(ends[-1] + 1, self.tokens.shape[1] + 1)]))

    def in_one_pass(self) -> TeacherForcing:
        """Return the same case with all its tokens in the prefill."""
        return replace(self, prefill_length=self.tokens.shape[1], step_sizes=(), as_beams=False)

    def expected(self) -> Outputs:
        """Run the reference in one pass with no KV cache where possible, so that it shares no path with the graphs."""
        with (
            apply_patches(inference_mode(self.model)),
            torch.no_grad(),
            explain_errors("The reference cannot run", "Pass the model that this graph came from."),
        ):
            if self._depends_on_passes:
                return {"logits": self._run_reference_in_passes()}
            output = self._run_reference(0, self.tokens.shape[1], use_cache=False)
            return {name: np.asarray(output[name]) for name in ("logits", _ENCODER_OUTPUT) if name in output}

    def actual(self, engine: Engine) -> Outputs:
        """Run the prefill and then each decode step. With last-token logits, each pass gives one position."""
        rows = len(self.tokens)
        context = encode(engine, *self.encoder_inputs.values()) if self.encoder_inputs else None
        context = self.encode_media(engine) if self.encode_media else context
        decoder = Decoder(engine, context, copies=rows if self.as_beams else 1, last_only=self.last_logits_only)
        positions = compute_position_ids(self.mask)
        pieces = []
        others = Outputs()
        order = np.arange(rows)[::-1] if self.as_beams else np.arange(rows)
        for start, end in self.passes:
            progress.report(f"teacher-forcing token {end}")
            if self.as_beams and end == self.tokens.shape[1]:
                decoder.reorder(order)
                order = np.arange(rows)
            logits = decoder.step(self.tokens[order, start:end], self.mask[order, :end], positions[order, start:end])
            pieces.append(logits[order] if self.as_beams else logits)
            if start == 0:
                others = self._collect_other_outputs(decoder)
        logits = _join_logits(pieces)
        missing = self.tokens.shape[1] - logits.shape[1]
        if missing and not self.last_logits_only and not engine.bundle.named(engine.bundle.decoder, Role.LAST_LOGITS):
            # This graph should give logits for every token, so the missing ones count as wrong.
            logits = np.pad(logits, ((0, 0), (missing, 0), (0, 0)), constant_values=np.nan)
        return {"logits": logits, **others}

    def pair_up(self, expected: Outputs, actual: Outputs) -> Iterator[Pair]:
        sides = expected["logits"], actual["logits"]
        is_whole = all(logits.shape[1] == self.tokens.shape[1] for logits in sides)
        for number, (start, end) in enumerate(self.passes):
            theirs, ours = (self._select_pass(logits, number, is_whole) for logits in sides)
            tokens = format_count(end - start, "token")
            yield Pair("logits", theirs, ours, f"a step of {tokens} on a KV cache of {start:,}" if start else "")
        for name in sorted(expected.keys() & actual.keys() - {"logits"}):
            # A surgery may change how much of an exposed value one pass computes.
            if expected[name].shape == actual[name].shape:
                mask = self.encoder_inputs.get("attention_mask") if name == _ENCODER_OUTPUT else None
                is_real = mask == 1 if mask is not None and mask.shape == actual[name].shape[:2] else ...
                yield Pair(name, expected[name][is_real], actual[name][is_real])

    def rounding(self, expected: Outputs) -> Mapping[str, float]:
        def at_real_tokens(outputs: Outputs) -> Outputs:
            return {**outputs, "logits": outputs["logits"][self.mask == 1]}

        def run(model: torch.nn.Module) -> Outputs:
            inputs, media = in_float64(self.encoder_inputs), in_float64(self.media)
            return at_real_tokens(replace(self, model=model, encoder_inputs=inputs, media=media).expected())

        return measure_rounding_error(self.model, run, at_real_tokens(expected))

    def compute_error(self, expected: Outputs, actual: Outputs) -> float:
        """Compute the mean KL divergence."""
        is_real = self.mask[:, -actual["logits"].shape[1] :] == 1
        theirs, ours = (side["logits"][:, -is_real.shape[1] :][is_real] for side in (expected, actual))
        return float(score_tokens(theirs, ours).kl.mean())

    def _select_pass(self, logits: np.ndarray, number: int, is_whole: bool) -> np.ndarray:
        """Select one pass's logits as (token, vocabulary): at every real token, or else at each row's last one."""
        start, end = self.passes[number]
        mask = self.mask[:, start:end]
        if is_whole:
            return logits[:, start:end].reshape(-1, logits.shape[-1]) if mask.all() else logits[:, start:end][mask == 1]
        if logits.shape[1] < self.tokens.shape[1]:
            return logits[:, number]
        return np.asarray(logits[np.arange(len(mask)), start + mask.cumsum(axis=1).argmax(axis=1)])

    def _collect_other_outputs(self, decoder: Decoder) -> Outputs:
        """Collect the prefill's other outputs. Exposed values count only without padding, where they are defined."""
        encoded = decoder.context.get(Port(Role.ENCODED))
        outputs = {} if encoded is None else {_ENCODER_OUTPUT: encoded}
        if all(mask.all() for mask in self.masks):
            attentions = {f"cross_attentions.{layer}": each for layer, each in enumerate(decoder.cross_attentions)}
            outputs |= decoder.outputs | attentions
        return outputs

    @property
    def _depends_on_passes(self) -> bool:
        """Whether logits depend on how long the text was when their token was fed, as with longrope or dynamic RoPE."""
        spec = self.bundle.text_spec if self.bundle else None
        return bool(spec and spec.rope_changes_after and self.tokens.shape[1] > spec.rope_changes_after)

    def _run_reference_in_passes(self) -> np.ndarray:
        """Run the reference in the same passes as the graphs, rebuilding its KV cache where they do."""
        assert self.bundle is not None
        has_cache = self.bundle.named(self.bundle.decoder, Role.PAST)
        limit = self.bundle.text_spec.rebuilds_cache_after
        cache = None
        pieces = []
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
        assert self.model is not None
        prefix = "decoder_" if self.encoder_inputs else ""
        inputs = {f"{prefix}input_ids": self.tokens[:, start:end], f"{prefix}attention_mask": self.mask[:, :end]}
        if self.bundle and self.media and start == 0:
            inputs |= extend_token_types(self.bundle.text_spec, self.media, end)
        # With multimodal RoPE, the model works out the positions of a prompt with images by itself.
        roles = [Role.POSITIONS, *([] if self.media else [Role.POSITION_AXES])]
        if self.bundle and self.bundle.named(self.bundle.decoder, *roles):
            inputs[f"{prefix}position_ids"] = compute_position_ids(self.mask)[:, start:end]
        tensors = {name: torch.tensor(array) for name, array in (self.encoder_inputs | inputs).items()}
        return self.model(**tensors, **more, return_dict=True)


def _join_logits(pieces: list[np.ndarray]) -> np.ndarray:
    """Concatenate the passes' logits. Those of a long text go to a temporary file, and so are not in memory twice."""
    if len(pieces) == 1:
        return pieces[0]
    if not is_large_output(nbytes := sum(each.nbytes for each in pieces)):
        return np.concatenate(pieces, axis=1)
    rows, _, vocab_size = pieces[0].shape
    (joined,) = map_chunks((each[row] for row in range(rows) for each in pieces), nbytes)
    return joined.view(pieces[0].dtype).reshape(rows, -1, vocab_size)
