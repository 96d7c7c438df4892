"""Whisper's loop around the search, which returns the text alone and may decode the end of the audio again.

Two timestamps in a row close a segment. transformers then drops the tokens after the last such pair, and decodes the
audio from that time on in another pass. A prompt that asks for no timestamps makes this rare, but does not rule it out.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from nbtools.surgery.builder import FLOAT, INT64, Symbol, branch, constant, loop, op, section
from nbtools.surgery.in_graph.loop.decoder import State
from nbtools.surgery.in_graph.loop.greedy import padding_token
from nbtools.surgery.in_graph.loop.ports import Inputs, Knobs
from nbtools.surgery.in_graph.tensors import column, counting, cut, filled, first_or, repeated_rows, size, some

_FRAMES_PER_TIMESTAMP = 2
_NO_TOKEN = -1

Search = Callable[[Inputs], Mapping[str, Symbol]]
"""Runs the encoder and the search once. Its sequences start with the prompt."""


def transcribe(inputs: Inputs, search: Search, first_timestamp: int) -> dict[str, Symbol]:
    """`sequences` is the text of all passes. The other outputs are those of the first."""
    knobs, features = inputs.knobs, inputs.source
    assert features is not None
    has_beams, returned = "num_beams" in knobs, knobs.get("num_return_sequences", constant(1))
    # Whisper searches once for each sequence that it returns, so with beams all of a recording's are the same.
    copies = constant(1) if has_beams else returned
    kept_outputs = {"sequences": filled(0, 0, 0), "scores": filled(0.0, 0, 0, 0)}
    if has_beams:
        kept_outputs |= {"sequences_scores": filled(0.0, 0), "beam_indices": filled(0, 0, 0)}
    with section("passes"):
        batch, frames, width = size(features, 0), size(features, 2), size(inputs.prompt, 1)
        recordings = repeated_rows(batch, copies)
        first = {
            "features": features,
            "prompt": inputs.prompt,
            "prompt_mask": inputs.prompt_mask,
            "open_rows": counting(batch * copies),
            "offsets": filled(0, batch * copies),
            "text": filled(_NO_TOKEN, batch * copies, 0),
            **kept_outputs,
        }

    def one_pass(number: Symbol, state: State) -> tuple[Symbol, State, Symbol]:
        given = Inputs(state["features"], None, state["prompt"], state["prompt_mask"], _for_pass(knobs, number, copies))
        outputs = search(given)
        with section("passes"):
            text, advance = _up_to_last_pair(cut(outputs["sequences"], width), knobs, first_timestamp)
            offsets = state["offsets"] + advance
            # With no advance, transformers would repeat the same pass for ever.
            goes_on = (advance > 0) & (offsets < frames)
            rows, offsets = (op.Compress(each, goes_on, axis=0) for each in (state["open_rows"], offsets))
            all_rows = filled(_NO_TOKEN, size(state["text"], 0), size(text, 1))
            text = op.ScatterND(all_rows, column(state["open_rows"]), text)
            sources = op.Gather(recordings, rows)
            after = {
                "features": branch(some(goes_on), lambda: _shifted(op.Gather(features, sources), offsets), features),
                # From the result, since that holds the detected language.
                "prompt": op.Compress(cut(outputs["sequences"], 0, width), goes_on, axis=0),
                "prompt_mask": op.Gather(inputs.prompt_mask, sources),
                "open_rows": rows,
                "offsets": offsets,
                "text": op.Concat(state["text"], text, axis=1),
                **{name: _first_of(number, state[name], outputs[name]) for name in kept_outputs},
            }
            return some(goes_on), after, number

    last, _ = loop(frames, first, one_pass)
    with section("results"):
        results = {name: last[name] for name in kept_outputs}
        results |= {"prefixed_sequences": last["sequences"], "sequences": _packed(last["text"], padding_token(knobs))}
        if has_beams:
            rows = repeated_rows(batch, returned)
            results |= {name: op.Gather(value, rows) for name, value in results.items() if name != "scores"}
        return results


@section("passes")
def _for_pass(knobs: Knobs, number: Symbol, copies: Symbol) -> Knobs:
    """A later pass has a row for each unfinished sequence, and random numbers of its own."""
    own = dict(knobs)
    if "num_return_sequences" in knobs:
        own["num_return_sequences"] = op.Where(number > 0, 1, copies)
    if "seed" in knobs:
        own["seed"] = op.BitwiseXor(knobs["seed"], number)
    return own


def _first_of(number: Symbol, earlier: Symbol, latest: Symbol) -> Symbol:
    return branch(number > 0, lambda: earlier, latest)


def _up_to_last_pair(new: Symbol, knobs: Knobs, first_timestamp: int) -> tuple[Symbol, Symbol]:
    """The tokens that this pass adds to the text, and by how many frames the next one starts later (0 for none)."""
    places = counting(size(new, 1))
    is_padding = op.Equal(new, padding_token(knobs)) | op.Equal(new, _only_end(knobs))
    lengths = op.ReduceMax((places + 1) * (~is_padding).to(INT64), [1])
    is_timestamp = ((new >= first_timestamp) & (places < lengths)).to(INT64)
    follows_timestamp = op.Pad(cut(is_timestamp, 0, -1), [0, 1, 0, 0])
    pair_end = op.ReduceMax(places * is_timestamp * follows_timestamp, [1])
    # A single timestamp at the very end says that no speech follows.
    is_complete = op.ReduceMax((places + 1) * is_timestamp * (1 - follows_timestamp), [1]) >= lengths
    time = op.GatherElements(new, op.Max(pair_end - 1, 0), axis=1) - first_timestamp
    advance = op.Where((pair_end > 0) & ~is_complete, time * _FRAMES_PER_TIMESTAMP, 0)
    kept = op.Where(advance > 0, pair_end + 1, lengths)
    return op.Where(places < kept, new, _NO_TOKEN), op.Squeeze(advance, [1])


def _only_end(knobs: Knobs) -> Symbol:
    """Whisper leaves an end token in place if the model has several."""
    return op.Where(op.Size(knobs["eos_token_id"]) < 2, first_or(knobs["eos_token_id"], -1), -1)


def _shifted(features: Symbol, offsets: Symbol) -> Symbol:
    """Each row from its offset on, with zeros behind it."""
    frames = size(features, 2)
    wanted = op.Expand(op.Unsqueeze(column(offsets) + counting(frames), [1]), op.Shape(features))
    return op.GatherElements(features, op.Min(wanted, frames - 1), axis=2) * (wanted < frames).to(FLOAT)


def _packed(text: Symbol, padding: Symbol) -> Symbol:
    """Each row's tokens moved together, and padded to the longest row."""
    is_token = text > _NO_TOKEN
    counts = op.CumSum(is_token.to(INT64), 1)
    longest = op.ReduceMax(counts, keepdims=0)
    # The gaps all go to a spare column.
    padded = filled(padding, size(text, 0), longest + 1)
    return cut(op.ScatterElements(padded, op.Where(is_token, counts - 1, longest), text, axis=1), 0, longest)
