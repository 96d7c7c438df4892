"""Run the two graphs in front of a multimodal decoder: the encoder once, and the embedding graph in every step."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from nbtools.base import progress
from nbtools.base.errors import Error
from nbtools.bundle.roles import Port, Role
from nbtools.data.media import split_items
from nbtools.runtime.engine import Engine
from nbtools.runtime.role_runner import MASK, POSITIONS, TOKENS, ArraysByPort, RoleRunner

_FEATURES, _TOKEN_TYPES = Port(Role.MEDIA_FEATURES), Port(Role.TOKEN_TYPES)


@dataclass(frozen=True)
class EncodedMedia:
    """What a batch of prompts brings beside its tokens. Every array but `features` has their rows and columns."""

    features: np.ndarray
    """One embedding for each placeholder token, in the order of the rows."""
    feature_indices: np.ndarray
    """Which of `features` takes each token's place, or -1."""
    token_types: np.ndarray | None = None
    positions: np.ndarray | None = None
    """For multimodal RoPE: each token's position along time, height and width, on a last axis."""
    repeats_last_type: bool = False
    """Whether a generated token has the type of the prompt's last, as in transformers' `generate` with no cache."""


def encode_media(engine: Engine, inputs: Mapping[str, np.ndarray], positions: np.ndarray | None) -> EncodedMedia:
    """Encode the images or recordings among the validated `inputs`, one at a time so that memory stays bounded."""
    spec = engine.bundle.text_spec.media
    assert spec is not None
    roles = {spec.values: Role.MEDIA, spec.mask: Role.MEDIA_MASK, spec.sizes: Role.MEDIA_SIZES}
    encoder = RoleRunner(engine, engine.bundle.part_with(Role.MEDIA))
    pieces = [np.zeros((0, spec.feature_size), np.float32)]
    for number, item in enumerate(items := split_items(spec, inputs), 1):
        progress.report(f"encoding {spec.kind} {number} of {len(items)}")
        feeds = {Port(roles[name]) if name in roles else name: array for name, array in item.items()}
        pieces.append(encoder.run(feeds).ports[_FEATURES])
    features = np.concatenate(pieces)
    # With nothing to put there, a placeholder is a token like any other, as in PyTorch.
    is_placeholder = (inputs["input_ids"] == spec.token_id) & (spec.values in inputs)
    if is_placeholder.sum() != len(features):
        raise Error(
            f"The prompts have {is_placeholder.sum():,} {spec.kind} tokens, and {spec.values} gives "
            f"{len(features):,} embeddings. Let the processor make both in one call, and do not truncate."
        )
    indices = np.where(is_placeholder, is_placeholder.cumsum().reshape(is_placeholder.shape) - 1, -1)
    types = next((inputs[name] for name in spec.token_type_inputs if name in inputs), None)
    return EncodedMedia(features, indices, types, positions)


class Embedder:
    """Turns the feeds of a step from token ids into what a multimodal decoder takes."""

    def __init__(self, engine: Engine, media: EncodedMedia | None) -> None:
        spec = engine.bundle.text_spec.media
        assert spec is not None
        self._spec = spec
        self._graph = RoleRunner(engine, engine.bundle.part_with(Role.EMBEDDINGS))
        self._media = media or EncodedMedia(np.zeros((0, spec.feature_size), np.float32), np.zeros((1, 0), np.int64))

    def embed(self, feeds: ArraysByPort) -> ArraysByPort:
        """Replace the token ids in `feeds` with their embeddings, and add the positions and token types."""
        media, token_ids = self._media, feeds[TOKENS]
        rows, total = feeds[MASK].shape
        start = total - token_ids.shape[1]

        def for_each_row(array: np.ndarray) -> np.ndarray:
            """The beams of a prompt are consecutive rows."""
            return array.repeat(rows // len(array), axis=0)

        indices = for_each_row(_fit_columns(media.feature_indices[:, start:], total - start, -1))
        made = self._run(token_ids, indices)
        made[TOKENS] = made.pop(Port(Role.EMBEDDINGS))
        types = np.zeros((1, 0), np.int64) if media.token_types is None else media.token_types
        made[_TOKEN_TYPES] = for_each_row(_fit_columns(types, total, types[:, -1:] if media.repeats_last_type else 0))
        if media.positions is not None:
            made[POSITIONS] = for_each_row(continue_positions(media.positions, start, total))
        elif self._spec.position_axes:
            made[POSITIONS] = feeds[POSITIONS][..., None].repeat(self._spec.position_axes, axis=2)
        return feeds | made

    def _run(self, token_ids: np.ndarray, indices: np.ndarray) -> ArraysByPort:
        features = self._media.features[indices[indices >= 0]]
        # The graph fills the first placeholders of the batch, and one that was generated must not take another's turn.
        if len(token_ids) > 1 and 0 < len(features) < (token_ids == self._spec.token_id).sum():
            rows = [self._run(token_ids[row, None], indices[row, None]) for row in range(len(token_ids))]
            return {port: np.concatenate([row[port] for row in rows]) for port in rows[0]}
        return self._graph.run({TOKENS: token_ids, _FEATURES: features}).ports


def continue_positions(positions: np.ndarray, start: int, end: int) -> np.ndarray:
    """Return these columns of a prompt's (row, column, axis) positions. Those beyond it count on from its last."""
    columns, last = np.arange(start, end), positions.shape[1] - 1
    return positions[:, columns.clip(max=last)] + (columns - last).clip(min=0)[:, None]


def _fit_columns(array: np.ndarray, count: int, fill: int | np.ndarray) -> np.ndarray:
    fitted = np.full((len(array), count), fill, array.dtype)
    fitted[:, : array.shape[1]] = array[:, :count]
    return fitted
