"""The embedding graph of a multimodal decoder, and how that decoder is called with what it gives."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from nbtools.bundle.roles import Port, Role
from nbtools.bundle.specs import MediaSpec
from nbtools.conversion.plan import BATCH, LENGTH, Case, PartPlan, PortPlan

# Rows, tokens and features. Some have fewer features than placeholders, as after a generated placeholder.
_SIZES = ((2, 5, 3), (1, 1, 0), (1, 1, 1), (3, 17, 9), (4, 1, 0), (1, 66, 40), (2, 9, 1))


@dataclass(frozen=True)
class Embedding:
    """How a model makes its decoder's input from token ids and from the encoder's features."""

    media: MediaSpec
    width: int
    replaced: tuple[int, ...]
    """The tokens that are looked up as `stand_in`, such as a placeholder beyond the vocabulary."""
    stand_in: int
    per_layer_shape: tuple[int, ...] = ()
    """For Gemma 4: the layers and features of the further embeddings that each token has."""

    @classmethod
    def list_candidates(cls, model: Any, media: MediaSpec) -> Iterator[Embedding]:
        """Yield the ways in which models embed a placeholder that has no features: as itself, or as padding."""
        rows, width = model.get_input_embeddings().weight.shape
        text = model.config.get_text_config()
        size = getattr(text, "hidden_size_per_layer_input", None)
        shape = (text.num_hidden_layers, size) if size else ()
        yield cls(media, width, (media.token_id,) * (media.token_id >= rows), 0, shape)
        placeholders = (getattr(model.config, f"{kind}_token_id", None) for kind in ("image", "video", "audio"))
        yield cls(media, width, tuple(filter(None, placeholders)), text.pad_token_id or 0, shape)

    @property
    def features_name(self) -> str:
        return f"{self.media.kind}_features"

    @property
    def adds_to_layers(self) -> bool:
        """Whether the encoder also gives embeddings that are added after the decoder's first layers, as Qwen3-VL's."""
        return self.media.feature_size > self.width

    def embed(self, model: Any, input_ids: torch.Tensor, **inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        """Embed the tokens, and put the features, in order, in the places of the first placeholders."""
        features, looked_up = inputs[self.features_name], input_ids
        for token_id in self.replaced:
            looked_up = looked_up.masked_fill(input_ids == token_id, self.stand_in)
        is_placeholder = input_ids == self.media.token_id
        ranks = is_placeholder.flatten().long().cumsum(0).view_as(input_ids)
        is_filled = is_placeholder & (ranks <= features.shape[0])
        # Row 0 is zeros, so that there is a row to read when there are no features.
        placed = torch.nn.functional.pad(features, (0, 0, 1, 0))[ranks * is_filled]
        embeddings = model.get_input_embeddings()(looked_up)
        outputs = {"inputs_embeds": torch.where(is_filled[..., None], placed[..., : self.width], embeddings)}
        if self.per_layer_shape:
            outputs["layer_embeds"] = model.get_decoder().get_per_layer_inputs(looked_up).flatten(2)
        elif self.adds_to_layers:
            outputs["layer_embeds"] = placed[..., self.width :]
        return outputs

    def call_decoder(self, model: Any, layer_embeds: torch.Tensor | None = None, **arguments: Any) -> Any:
        """Run the model on what `embed` returned."""
        if layer_embeds is None:
            return model(**arguments)
        if self.per_layer_shape:
            return model(**arguments, per_layer_inputs=layer_embeds.unflatten(2, self.per_layer_shape))
        with ExitStack() as hooks:
            for layer, addend in zip(model.get_decoder().layers, layer_embeds.split(self.width, dim=-1), strict=False):
                hooks.enter_context(layer.register_forward_hook(partial(_add_to_output, addend)))
            return model(**arguments)

    def plan_layer_embeddings(self) -> list[PortPlan]:
        """Plan `layer_embeds`, which is an output here and an input of the decoder, if the model has it."""
        size = int(np.prod(self.per_layer_shape)) if self.per_layer_shape else self.media.feature_size - self.width
        return [PortPlan("layer_embeds", Port(Role.LAYER_EMBEDDINGS), (BATCH, LENGTH, size))] * (size > 0)

    def plan(self, vocab_size: int) -> PartPlan:
        media, count = self.media, f"num_{self.media.kind}_tokens"

        def draw(case: Case) -> dict[str, np.ndarray]:
            random = np.random.default_rng(list(case.sizes.values()))
            token_ids = random.integers(0, vocab_size, (case.size(BATCH), case.size(LENGTH)))
            places = random.permutation(token_ids.size)[: case.size(count) + token_ids.size // 9]
            token_ids.flat[places] = media.token_id
            features = random.standard_normal((case.size(count), media.feature_size), np.float32)
            return {"input_ids": token_ids, self.features_name: features}

        traced, *checks = (Case(dict(zip((BATCH, LENGTH, count), sizes, strict=True))) for sizes in _SIZES)
        inputs = (
            PortPlan("input_ids", Port(Role.TOKENS), (BATCH, LENGTH)),
            PortPlan(self.features_name, Port(Role.MEDIA_FEATURES), (count, media.feature_size)),
        )
        embeddings = PortPlan("inputs_embeds", Port(Role.EMBEDDINGS), (BATCH, LENGTH, self.width))
        outputs = (embeddings, *self.plan_layer_embeddings())
        return PartPlan("embedding", inputs, outputs, traced, tuple(checks), call=self.embed, draw=draw)


def _add_to_output(addend: torch.Tensor, layer: Any, arguments: Any, hidden_states: torch.Tensor) -> torch.Tensor:
    return hidden_states + addend
