"""The family of decoders that read images or audio: an encoder, an embedding graph and a decoder on embeddings."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, cast

import numpy as np
import torch
import transformers

from nbtools.base.errors import Error, summarize_error
from nbtools.bundle.roles import Port, Role
from nbtools.bundle.specs import MediaSpec, TextSpec
from nbtools.compat.transformers_generation import prepare_position_ids
from nbtools.conversion.family import Family, has_head
from nbtools.conversion.options import Options
from nbtools.conversion.plan import BATCH, LENGTH, Case, PartPlan, Plan, PortPlan
from nbtools.conversion.tracing.blocks import find_stack
from nbtools.data.dummy_media import draw_prompts
from nbtools.models import decoder
from nbtools.models.multimodal.encoder import Encode, encode_with_model, find_media, plan_encoder
from nbtools.models.multimodal.packed_images import list_packed_image_patches
from nbtools.models.multimodal.tiny import TINY_MODELS
from nbtools.patching import Patch

EMBEDDING = "embedding"

# Some decoders that hear audio are listed only among the seq2seq models.
_MAPPINGS = {
    "AutoModelForImageTextToText": transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    "AutoModelForMultimodalLM": transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING,
    "AutoModelForSeq2SeqLM": transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
}
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_MARKERS = ("image", "video", "audio", "vision")
# Rows, tokens and features. The last two have fewer features than placeholders, as after a generated placeholder.
_EMBEDDING_SIZES = ((1, 1, 0), (1, 1, 1), (3, 17, 9), (4, 1, 0), (1, 66, 40), (2, 9, 1))


def matches(config: transformers.PreTrainedConfig, classes: Sequence[str]) -> bool:
    """Tell whether this is a decoder that puts the embeddings of images or audio in the places of a token."""
    has_placeholder = any(_get_token_id(config, kind) is not None for kind in ("image", "audio"))
    is_listed = any(has_head(mapping, config, classes) for mapping in _MAPPINGS.values())
    return has_placeholder and is_listed and not config.is_encoder_decoder


def _get_token_id(config: Any, kind: str) -> int | None:
    found = (getattr(config, f"{kind}_token_{ending}", None) for ending in ("id", "index"))
    return next((each for each in found if isinstance(each, int)), None)


def plan(model: Any, options: Options, encode: Encode | None = None) -> Plan:
    """Plan the three graphs. `encode` computes the embeddings of a model that has no method for that."""
    text_plan = decoder.plan(model, options)
    is_also_a_text_model = has_head(transformers.MODEL_FOR_CAUSAL_LM_MAPPING, model.config, [type(model).__name__])
    kind: Literal["image", "audio"] = "audio" if _get_token_id(model.config, "image") is None else "image"
    text_only = f"The export leaves out the {kind} encoder, and so takes only text."
    fallback = replace(text_plan, notes=(*text_plan.notes, text_only)) if is_also_a_text_model else None
    try:
        return replace(
            _plan_graphs(model, text_plan, kind, encode or partial(encode_with_model, kind)), fallback=fallback
        )
    except Error as error:
        if fallback:
            return replace(fallback, notes=(*text_plan.notes, f"{text_only} {error}."))
        raise Error(
            f"{type(model).__name__} cannot be split into an encoder and a decoder on embeddings. {error}. Export one "
            "pass with task='forward' and sample=, or write a family for it."
        ) from error


def _plan_graphs(model: Any, text_plan: Plan, kind: Literal["image", "audio"], encode: Encode) -> Plan:
    media = find_media(model, kind, cast("int", _get_token_id(model.config, kind)), encode)
    keywords = inspect.signature(model.forward).parameters
    types = tuple(name for name in _TOKEN_TYPES if name in keywords)
    reserved = {
        value
        for name, value in model.config.to_dict().items()
        if isinstance(value, int) and name.startswith(_MARKERS) and name.endswith(("token_id", "token_index"))
    }
    media = replace(media, token_type_inputs=types, reserved_token_ids=tuple(sorted({media.token_id, *reserved})))
    text = cast("TextSpec", text_plan.spec)
    text = replace(
        text,
        media=media,
        ignored_inputs=tuple(name for name in text.ignored_inputs if name not in types),
        zero_default_inputs=tuple(name for name in text.zero_default_inputs if name not in types),
    )
    width = model.get_input_embeddings().weight.shape[1]
    position_axes, decoder_types = _probe_decoder(model, text, encode, width)
    text = replace(text, media=replace(media, position_axes=position_axes))
    features = f"{kind}_features"
    parts = (
        plan_encoder(model, media, encode, features),
        _plan_embedding(media, text.vocab_size, width, features),
        _plan_decoder(model, text_plan.parts[0], media, width, position_axes, decoder_types),
    )
    others = [name for name in ("pixel_values_videos", "input_features", "input_values") if name in keywords]
    left_out = [f"The export has no graph for {name}." for name in others if name != media.values]
    return Plan(parts, text, (*text_plan.notes, *left_out))


def embed(
    token_id: int, name: str, model: Any, input_ids: torch.Tensor, **inputs: torch.Tensor
) -> dict[str, torch.Tensor]:
    """Embed the tokens, and put the features, in order, in the places of the first placeholders."""
    table, features = model.get_input_embeddings(), inputs[name]
    is_placeholder = input_ids == token_id
    embeddings = table(input_ids if token_id < len(table.weight) else input_ids * ~is_placeholder)
    ranks = is_placeholder.flatten().long().cumsum(0).view_as(input_ids)
    is_filled = is_placeholder & (ranks <= features.shape[0])
    # Row 0 is zeros, so that there is a row to read when there are no features.
    placed = torch.nn.functional.pad(features, (0, 0, 1, 0))[ranks * is_filled]
    width = embeddings.shape[-1]
    return {
        "inputs_embeds": torch.where(is_filled[..., None], placed[..., :width], embeddings),
        "layer_embeds": placed[..., width:],
    }


def _probe_decoder(model: Any, text: TextSpec, encode: Encode, width: int) -> tuple[int, str | None]:
    """Check that the three steps give the model's own logits, and find what else the decoder needs for that.

    Returns:
        The number of position axes, or 0 for plain positions; and the token types that the decoder reads, if any.
    """
    media = cast("MediaSpec", text.media)
    inputs = {name: torch.tensor(array) for name, array in draw_prompts(text, [1]).items()}
    try:
        with torch.no_grad():
            expected = model(**inputs, use_cache=False).logits
            features = encode(model, **{name: inputs[name] for name in media.input_names})
            embedded = embed(media.token_id, "features", model, inputs["input_ids"], features=features)
            positions = prepare_position_ids(model, inputs)
            # With several axes, the first row is the plain count, which only the mask of packed texts reads.
            axes = len(positions) - 1 if positions.ndim == 3 else 0
            given = {"attention_mask": inputs["attention_mask"], **({"position_ids": positions[1:]} if axes else {})}
            for name in (None, *media.token_type_inputs):
                types = {name: inputs[name]} if name else {}
                actual = _call_decoder(width, model, **embedded, **given, **types, use_cache=False).logits
                if torch.allclose(actual, expected, atol=1e-5 * float(expected.abs().max())):
                    return axes, name
    except Exception as error:
        raise Error(
            f"It does not run on a dummy prompt in three steps: {summarize_error(error)}".rstrip(".")
        ) from error
    raise Error("Its decoder needs more than the embeddings, the positions and the token types")


def _call_decoder(width: int, model: Any, layer_embeds: torch.Tensor | None = None, **arguments: Any) -> Any:
    """Run the decoder. Each `width` features of `layer_embeds` are added to the output of one of its first layers."""

    def add(addend: torch.Tensor, layer: Any, _: Any, hidden_states: torch.Tensor) -> torch.Tensor:
        return hidden_states + addend

    addends = layer_embeds.split(width, dim=-1) if layer_embeds is not None and layer_embeds.shape[-1] else ()
    hooks = [
        model.get_decoder().layers[index].register_forward_hook(partial(add, each))
        for index, each in enumerate(addends)
    ]
    try:
        return model(**arguments)
    finally:
        for hook in hooks:
            hook.remove()


def _plan_layer_embeddings(media: MediaSpec, width: int) -> list[PortPlan]:
    shape = (BATCH, LENGTH, media.feature_size - width)
    return [PortPlan("layer_embeds", Port(Role.LAYER_EMBEDDINGS), shape)] * (media.feature_size > width)


def _plan_embedding(media: MediaSpec, vocab_size: int, width: int, features: str) -> PartPlan:
    count = f"num_{media.kind}_tokens"

    def draw(case: Case) -> dict[str, np.ndarray]:
        random = np.random.default_rng(list(case.sizes.values()))
        token_ids = random.integers(0, vocab_size, (case.size(BATCH), case.size(LENGTH)))
        token_ids.flat[random.permutation(token_ids.size)[: case.size(count) + token_ids.size // 9]] = media.token_id
        return {"input_ids": token_ids, features: random.standard_normal((case.size(count), media.feature_size), "f")}

    cases = [Case(dict(zip((BATCH, LENGTH, count), sizes, strict=True))) for sizes in ((2, 5, 3), *_EMBEDDING_SIZES)]
    return PartPlan(
        EMBEDDING,
        (
            PortPlan("input_ids", Port(Role.TOKENS), (BATCH, LENGTH)),
            PortPlan(features, Port(Role.MEDIA_FEATURES), (count, media.feature_size)),
        ),
        (
            PortPlan("inputs_embeds", Port(Role.EMBEDDINGS), (BATCH, LENGTH, width)),
            *_plan_layer_embeddings(media, width),
        ),
        cases[0],
        tuple(cases[1:]),
        call=partial(embed, media.token_id, features),
        draw=draw,
    )


def _plan_decoder(
    model: Any, part: PartPlan, media: MediaSpec, width: int, position_axes: int, token_types: str | None
) -> PartPlan:
    """Turn the plan of a text decoder into that of one on embeddings."""
    replaced = {Role.TOKENS: PortPlan("inputs_embeds", Port(Role.TOKENS), (BATCH, LENGTH, width))}
    if position_axes:
        replaced[Role.POSITIONS] = PortPlan("position_ids", Port(Role.POSITION_AXES), (position_axes, BATCH, LENGTH))
    inputs = [replaced.get(cast("Role", each.role), each) for each in part.inputs]
    if token_types:
        total = next(each.shape for each in inputs if each.role == Role.MASK)
        inputs.append(PortPlan(token_types, Port(Role.TOKEN_TYPES), total))
    layers = _plan_layer_embeddings(media, width)
    # A copy of a block would also get the embeddings that are added after the traced one.
    stacks = () if layers else find_stack(model, model.get_decoder())
    return replace(part, inputs=(*inputs, *layers), stacks=stacks, call=partial(_call_decoder, width))


def patches(model: Any) -> list[Patch]:
    return [*decoder.patches(model), *list_packed_image_patches(model)]


@dataclass(frozen=True, kw_only=True)
class MultimodalFamily(Family):
    """Its checkpoints are in one of three auto mappings."""

    def model_class(self, config: transformers.PreTrainedConfig, task: str | None) -> Any:
        listing = (name for name, mapping in _MAPPINGS.items() if type(config) in mapping)
        return getattr(transformers, next(listing, "AutoModelForMultimodalLM"))

    def task_of(self, model: torch.nn.Module) -> str:
        return self.tasks[_get_token_id(model.config, "image") is None]


FAMILY = MultimodalFamily(
    name="multimodal",
    tasks=("image-text-to-text", "audio-text-to-text"),
    matches=matches,
    plan=plan,
    patches=patches,
    load_processor=decoder.load_processor,
    layouts=("monolith",),
    tiny=TINY_MODELS,
)
