"""What Whisper's own `generate` does around the search, for `generation_loop` and `generation_op`.

It builds a prompt, detects the language, and may search several times. Two timestamps in a row close a segment:
transformers then drops the tokens after the last such pair, and decodes the audio from that time on in another pass.
A prompt that asks for no timestamps makes this rare, but does not rule it out.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from nbtools.base.errors import Error
from nbtools.models.whisper.prompt import build_prompt
from nbtools.surgery.builder import FLOAT, INT64, Symbol, branch, constant, loop, op, section
from nbtools.surgery.in_graph.assembly import read_generation_config, read_json_asset
from nbtools.surgery.in_graph.decoder import InlinedDecoder, LoopState
from nbtools.surgery.in_graph.hooks import (
    PLACEHOLDER,
    BuildSearch,
    LoopInputs,
    OperatorModelType,
    SettingInputs,
    SingleFileHooks,
)
from nbtools.surgery.in_graph.loop.search import choose_pad_token
from nbtools.surgery.in_graph.tensors import (
    add_last_axis,
    arange,
    first_or,
    full,
    reduce_any,
    repeat_row_indices,
    size,
    slice_axis,
)

_MODEL_TYPE = OperatorModelType("whisper", 2, has_encoder=True, reads_features=True, needs_equal_outer_reads=True)
_FRAMES_PER_TIMESTAMP = 2
_NO_TOKEN = -1


class WhisperSingleFileHooks(SingleFileHooks):
    """Puts Whisper's prompt, language detection and repeated passes into a single file."""

    prompt_settings = ("language", "task")
    max_length_includes_prompt = False
    # Without truncation, longer audio is an error. With it, the processor would cut the audio silently.
    features_comment = "up to 30 s; from the processor, with truncation=False"
    placeholder_name = "language"

    @cached_property
    def _config(self) -> dict[str, Any]:
        return read_generation_config(self.bundle)

    @property
    def positions_skip_padding(self) -> bool:
        return True

    def build_decoder_prompt(self, start_token: int, user_settings: Mapping[str, Any]) -> list[int]:
        # Older checkpoints keep the forced tokens in the model's config.
        forced = read_json_asset(self.bundle, "config.json").get("forced_decoder_ids")
        given = {name: value for name, value in user_settings.items() if value is not None}
        return build_prompt(start_token, {"forced_decoder_ids": forced, **self._config, **given})

    @property
    def can_fill_placeholders(self) -> bool:
        return bool(self._config.get("lang_to_id"))

    @section(placeholder_name)
    def fill_placeholders(self, prompt: Symbol, decoder: InlinedDecoder, start_token: int) -> Symbol:
        """Detect the language, as the most likely language token after the start token alone."""
        language_tokens = sorted(self._config["lang_to_id"].values())

        def detect() -> Symbol:
            rows = size(prompt, 0)
            state = decoder.build_prefill_state(full(start_token, rows, 1), full(1, rows, 1))
            logits, _ = decoder.step(state, constant(0))
            best = op.ArgMax(op.Gather(logits, language_tokens, axis=1), axis=1)
            return op.Where(prompt < 0, op.Gather(language_tokens, best), prompt)

        return branch(reduce_any(prompt < 0), detect, prompt)

    def normalize_loop_settings(
        self, saved_settings: dict[str, Any], user_settings: dict[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Derive `do_sample` as Whisper does: it samples exactly when a call gives a temperature above 0."""
        saved_settings = {**saved_settings, "do_sample": False}
        temperature = user_settings.get("temperature")
        if temperature is None and user_settings.get("do_sample") is True:
            temperature = 1.0
        if not temperature:
            sampling = ("temperature", "do_sample")
            return saved_settings, {name: value for name, value in user_settings.items() if name not in sampling}
        if user_settings.get("num_beams") not in (None, 1):
            raise Error("Whisper drops its beams when it samples. Leave out either num_beams or the sampling settings.")
        return saved_settings, {**user_settings, "do_sample": True, "temperature": temperature}

    def wrap_loop_search(self, inputs: LoopInputs, build_search: BuildSearch) -> dict[str, Symbol]:
        first_timestamp = self._config.get("no_timestamps_token_id", self.bundle.text_spec.vocab_size) + 1
        return _build_passes(inputs, build_search, first_timestamp)

    @property
    def operator_model_type(self) -> OperatorModelType:
        return _MODEL_TYPE

    def describe_operator_differences(self, decoder_prompt: Sequence[int]) -> list[str]:
        language = "the language that it detects" if PLACEHOLDER in decoder_prompt else "a fixed language"
        return [
            f"The prompt is the optional input decoder_input_ids, by default with {language}. The file searches once: "
            "it returns different beams where transformers repeats the best one, and if the model emits two timestamps "
            "in a row, it does not decode the audio after them again, as transformers and generate() do."
        ]


def _build_passes(inputs: LoopInputs, build_search: BuildSearch, first_timestamp: int) -> dict[str, Symbol]:
    """Build an outer loop that repeats the search until every recording is decoded to its end.

    The output `sequences` is the text of all passes, without prompts. The other outputs are those of the first pass.
    """
    settings, features = inputs.settings, inputs.encoder_input
    assert features is not None
    has_beams = "num_beams" in settings
    num_returned = settings.get("num_return_sequences", constant(1))
    # Whisper searches once for each sequence that it returns, so with beams all of a recording's are the same.
    copies = constant(1) if has_beams else num_returned
    first_pass_outputs = {"sequences": full(0, 0, 0), "scores": full(0.0, 0, 0, 0)}
    if has_beams:
        first_pass_outputs |= {"sequences_scores": full(0.0, 0), "beam_indices": full(0, 0, 0)}
    with section("passes"):
        batch_size, frames = size(features, 0), size(features, 2)
        prompt_length = size(inputs.prompt, 1)
        recording_of_row = repeat_row_indices(batch_size, copies)
        first_state = {
            "features": features,
            "prompt": inputs.prompt,
            "prompt_mask": inputs.prompt_mask,
            "open_rows": arange(batch_size * copies),
            "offsets": full(0, batch_size * copies),
            "text": full(_NO_TOKEN, batch_size * copies, 0),
            **first_pass_outputs,
        }

    def build_pass(pass_index: Symbol, state: LoopState) -> tuple[Symbol, LoopState, Symbol]:
        pass_settings = _build_pass_settings(settings, pass_index, copies)
        outputs = build_search(
            LoopInputs(state["features"], None, state["prompt"], state["prompt_mask"], pass_settings)
        )
        with section("passes"):
            new_tokens = slice_axis(outputs["sequences"], prompt_length)
            text, advance = _cut_after_last_segment(new_tokens, settings, first_timestamp)
            offsets = state["offsets"] + advance
            # With no advance, transformers would repeat the same pass for ever.
            continues = (advance > 0) & (offsets < frames)
            rows, offsets = (op.Compress(each, continues, axis=0) for each in (state["open_rows"], offsets))
            all_rows = full(_NO_TOKEN, size(state["text"], 0), size(text, 1))
            text = op.ScatterND(all_rows, add_last_axis(state["open_rows"]), text)
            recordings = op.Gather(recording_of_row, rows)
            next_state = {
                "features": branch(
                    reduce_any(continues), lambda: _shift_features(op.Gather(features, recordings), offsets), features
                ),
                # From the result, since that holds the detected language.
                "prompt": op.Compress(slice_axis(outputs["sequences"], 0, prompt_length), continues, axis=0),
                "prompt_mask": op.Gather(inputs.prompt_mask, recordings),
                "open_rows": rows,
                "offsets": offsets,
                "text": op.Concat(state["text"], text, axis=1),
                **{name: _keep_first_pass(pass_index, state[name], outputs[name]) for name in first_pass_outputs},
            }
            return reduce_any(continues), next_state, pass_index

    last, _ = loop(frames, first_state, build_pass)
    with section("results"):
        results = {name: last[name] for name in first_pass_outputs}
        results["prefixed_sequences"] = last["sequences"]
        results["sequences"] = _remove_gaps(last["text"], choose_pad_token(settings))
        if has_beams:
            rows = repeat_row_indices(batch_size, num_returned)
            results |= {name: op.Gather(value, rows) for name, value in results.items() if name != "scores"}
        return results


@section("passes")
def _build_pass_settings(settings: SettingInputs, pass_index: Symbol, copies: Symbol) -> SettingInputs:
    """Give each pass its own seed. A later pass has a row for each unfinished sequence, and returns one for each."""
    settings = dict(settings)
    if "num_return_sequences" in settings:
        settings["num_return_sequences"] = op.Where(pass_index > 0, 1, copies)
    if "seed" in settings:
        settings["seed"] = op.BitwiseXor(settings["seed"], pass_index)
    return settings


def _keep_first_pass(pass_index: Symbol, kept: Symbol, latest: Symbol) -> Symbol:
    return branch(pass_index > 0, lambda: kept, latest)


def _cut_after_last_segment(token_ids: Symbol, settings: SettingInputs, first_timestamp: int) -> tuple[Symbol, Symbol]:
    """Drop the padding, and the tokens after the last pair of timestamps.

    Returns:
        The tokens, with `_NO_TOKEN` for the dropped ones, and for each row by how many frames the next pass starts
        later. That is 0 for a row that needs no further pass.
    """
    indices = arange(size(token_ids, 1))
    is_padding = op.Equal(token_ids, choose_pad_token(settings)) | op.Equal(token_ids, _choose_dropped_eos(settings))
    lengths = op.ReduceMax((indices + 1) * (~is_padding).to(INT64), [1])
    is_timestamp = ((token_ids >= first_timestamp) & (indices < lengths)).to(INT64)
    follows_timestamp = op.Pad(slice_axis(is_timestamp, 0, -1), [0, 1, 0, 0])
    pair_end = op.ReduceMax(indices * is_timestamp * follows_timestamp, [1])
    # A single timestamp at the very end says that no speech follows.
    is_complete = op.ReduceMax((indices + 1) * is_timestamp * (1 - follows_timestamp), [1]) >= lengths
    time = op.GatherElements(token_ids, op.Max(pair_end - 1, 0), axis=1) - first_timestamp
    advance = op.Where((pair_end > 0) & ~is_complete, time * _FRAMES_PER_TIMESTAMP, 0)
    kept_lengths = op.Where(advance > 0, pair_end + 1, lengths)
    return op.Where(indices < kept_lengths, token_ids, _NO_TOKEN), op.Squeeze(advance, [1])


def _choose_dropped_eos(settings: SettingInputs) -> Symbol:
    """Choose the end token to drop from the text, or -1: Whisper leaves end tokens in place if there are several."""
    return op.Where(op.Size(settings["eos_token_id"]) < 2, first_or(settings["eos_token_id"], -1), -1)


def _shift_features(features: Symbol, offsets: Symbol) -> Symbol:
    """Shift each row left by its offset in frames, and fill its end with zeros."""
    frames = size(features, 2)
    indices = op.Expand(op.Unsqueeze(add_last_axis(offsets) + arange(frames), [1]), op.Shape(features))
    return op.GatherElements(features, op.Min(indices, frames - 1), axis=2) * (indices < frames).to(FLOAT)


def _remove_gaps(text: Symbol, pad_token: Symbol) -> Symbol:
    """Remove each `_NO_TOKEN` by moving the row's tokens to the left, and pad the rows to the longest one."""
    is_token = text > _NO_TOKEN
    counts = op.CumSum(is_token.to(INT64), 1)
    longest = op.ReduceMax(counts, keepdims=0)
    # The gaps all go to a spare last column, which is then cut off.
    padded = full(pad_token, size(text, 0), longest + 1)
    return slice_axis(op.ScatterElements(padded, op.Where(is_token, counts - 1, longest), text, axis=1), 0, longest)
