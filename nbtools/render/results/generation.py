"""Pages for generated text, and for generated audio with a player for each clip."""

from __future__ import annotations

import wave
from collections.abc import Sequence
from io import BytesIO
from typing import TYPE_CHECKING

import numpy as np

from nbtools.base.wording import format_count
from nbtools.render.page import Audio, Block, Page, Table, Text, describes

if TYPE_CHECKING:
    from nbtools.generation.result import DraftTrace, Generation, Generations, Sound
    from nbtools.parity.forward.audio import AudioComparison


_MAX_ROWS = 50
_MORE_TOKENS = "For the rest, allow more new tokens (max_new_tokens)."
_MAX_PLAYERS = 8
_INT16_MAX = np.iinfo(np.int16).max
_MAX_INPUT_LENGTH = 100


def shorten_input(text: str) -> str:
    """Cut the middle out of a long input. The end stays, since two paths or texts may differ only there."""
    half = _MAX_INPUT_LENGTH // 2
    return text if len(text) <= _MAX_INPUT_LENGTH else f"{text[:half]} … {text[3 - half :]}"


@describes("Generation")
def describe_generation(generation: Generation, inputs: Sequence[str] = ()) -> Page:
    """Tabulate the generated texts. With several `inputs`, each is shown beside the rows that it produced."""
    columns = {"Text": _list_texts(generation)}
    if generation.sequences_scores is not None:
        columns = {"Score": [f"{score:.4f}" for score in generation.sequences_scores], **columns}
    if generation.language and len(generation.language) == len(generation.sequences):
        columns = {"Language": generation.language, **columns}
    if len(inputs) > 1:
        copies = len(generation.sequences) // len(inputs)
        columns = {"Input": [shorten_input(each) for each in inputs for _ in range(copies)], **columns}
    truncated = generation.reached_limit or []
    if any(truncated) and len(truncated) > 1:
        columns = {"Row": [str(row) for row in range(len(truncated))], **columns}
    header = list(columns) if len(columns) > 1 else [""]
    blocks: list[Block] = [Table(header, list(zip(*columns.values(), strict=True)))]
    blocks += warn_about_truncation(truncated, "text", "the token limit", _MORE_TOKENS)
    if generation.drafts:
        blocks.append(Text(summarize_drafts(generation.drafts), "quiet"))
    for segments in generation.segments or []:
        rows = [(f"{each.start:.2f} s", f"{each.end:.2f} s", each.text) for each in segments]
        blocks.append(Table(("From", "To", "Segment"), rows))
    return Page(f"Generated {format_count(len(generation.sequences), 'sequence')}", blocks)


def summarize_drafts(traces: Sequence[DraftTrace]) -> str:
    """Say how many of the new tokens speculative decoding drafted rightly, and how many it got wrong."""
    accepted = sum(int(trace.accepted.sum()) for trace in traces)
    checked = sum(token is not None for trace in traces for token in trace.draft_tokens)
    tokens = format_count(sum(len(trace.tokens) for trace in traces), "new token")
    return f"{tokens}. Draft tokens: {accepted:,} accepted, {checked - accepted:,} rejected."


@describes("Generations")
def _describe_generations(results: Generations) -> Page:
    rows = [
        (str(index), str(stay.slot), f"{stay.start} to {stay.end}", _list_texts(each)[0])
        for index, (each, stay) in enumerate(zip(results[:_MAX_ROWS], results.stays, strict=False))
    ]
    steps, slots = format_count(results.steps, "step"), format_count(results.slots, "slot")
    utilization = f"{steps} on {slots}, which were {results.use:.0%} in use."
    rest = [Text(f"And {len(results) - _MAX_ROWS} more.", "quiet")] * (len(results) > _MAX_ROWS)
    table = Table(("Prompt", "Slot", "Steps", "Text"), rows)
    truncated = warn_about_truncation(
        [any(each.reached_limit or []) for each in results], "text", "the token limit", _MORE_TOKENS
    )
    return Page(f"Generated for {format_count(len(results), 'prompt')}", [Text(utilization), table, *rest, *truncated])


def warn_about_truncation(reached: Sequence[bool], noun: str, limit: str, advice: str) -> list[Block]:
    """Return a warning that names the rows that were cut off at `limit`, or nothing if none was."""
    rows = [str(row) for row, is_cut in enumerate(reached) if is_cut]
    if not rows:
        return []
    if len(rows) == len(reached):
        subject = f"The {noun}" if len(rows) == 1 else f"Every {noun}"
    else:
        more = f" and {len(rows) - _MAX_ROWS} more" * (len(rows) > _MAX_ROWS)
        subject = f"The {noun} in row{'s' * (len(rows) > 1)} {', '.join(rows[:_MAX_ROWS])}{more}"
    return [Text(f"{subject} was cut off at {limit}. {advice}", "warning")]


def _list_texts(generation: Generation) -> list[str]:
    """Return each row's text, or its token ids if the model has no tokenizer."""
    return generation.text or [str(row.tolist()) for row in generation.sequences]


@describes("Sound")
def describe_audio(result: Sound, inputs: Sequence[str] = ()) -> Page:
    """Show a player for each clip, labelled with its input if `inputs` is given."""
    rows = len(result.sequences)
    setting = "max_new_tokens" if result.spectrogram is None else "maxlenratio"
    truncated = warn_about_truncation(
        result.reached_limit or [], "clip", "the length limit", f"For more, raise {setting}."
    )
    if result.audio is None:
        advice = "There is no audio, since this model was exported without vocoder=. The frames are in .spectrogram."
        return Page(f"Generated {format_count(rows, 'spectrogram')}", [Text(advice, "warning"), *truncated])
    blocks: list[Block] = list(_build_players(result, _label_rows(result, inputs)))
    if rows > _MAX_PLAYERS:
        blocks.append(Text(f"The other {rows - _MAX_PLAYERS} are in .audio.", "quiet"))
    return Page(f"Generated {format_count(rows, 'clip')}", [*blocks, *truncated])


@describes("AudioComparison")
def _describe_audio_comparison(exhibit: AudioComparison) -> Page:
    """Show PyTorch's clip and the graph's for each input."""
    names = _label_rows(exhibit.expected, exhibit.inputs)
    sides = [
        _build_players(result, [f"{name}, {side}" for name in names])
        for side, result in (("PyTorch", exhibit.expected), ("ONNX", exhibit.actual))
    ]
    blocks: list[Block] = [side[row] for row in range(_MAX_PLAYERS) for side in sides if row < len(side)]
    if blocks and len(names) > _MAX_PLAYERS:
        blocks.append(Text(f"The first {_MAX_PLAYERS} of {len(names)} inputs are shown.", "quiet"))
    return Page("", blocks)


def _label_rows(result: Sound, inputs: Sequence[str]) -> list[str]:
    rows = [f"Row {row}" for row in range(len(result.sequences))]
    return [f"{row} ({shorten_input(text)})" for row, text in zip(rows, inputs, strict=True)] if inputs else rows


def _build_players(result: Sound | None, labels: Sequence[str]) -> list[Audio]:
    if result is None or (rate := result.sampling_rate) is None:
        return []
    return [
        Audio(
            _encode_wav(clip, rate),
            f"{label}: {clip.shape[1] / rate:.2f} s at {rate} Hz{', stereo' * (len(clip) == 2)}",
        )
        for label, clip in zip(labels, result.clips[:_MAX_PLAYERS], strict=False)
    ]


def _encode_wav(clip: np.ndarray, rate: int) -> bytes:
    """Encode a clip as 16-bit WAV. One that exceeds full scale is scaled down, not clipped."""
    finite, file = np.nan_to_num(clip, posinf=0, neginf=0), BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((len(clip), 2, rate, 0, "NONE", ""))
        writer.writeframes((finite.T / np.abs(finite).max(initial=1) * _INT16_MAX).astype("<i2").tobytes())
    return file.getvalue()
