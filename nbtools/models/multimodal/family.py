"""The family of decoders that read images or audio: an encoder, an embedding graph and a decoder on embeddings."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, cast

import torch
import transformers

from nbtools.base.errors import Error, summarize_error
from nbtools.bundle.roles import Port, Role
from nbtools.bundle.specs import MediaSpec, TextSpec
from nbtools.compat.transformers_generation import prepare_position_ids
from nbtools.conversion.family import Family, has_head
from nbtools.conversion.options import Options
from nbtools.conversion.plan import BATCH, LENGTH, PartPlan, Plan, PortPlan
from nbtools.conversion.tracing.blocks import find_stack
from nbtools.data.dummy_media import draw_prompts
from nbtools.data.metrics import compute_tolerance, max_error
from nbtools.models import decoder
from nbtools.models.common.probing import TOKEN_TYPES
from nbtools.models.multimodal.anyres import list_anyres_patches
from nbtools.models.multimodal.embedding import Embedding
from nbtools.models.multimodal.encoder import Encode, encode_with_model, find_media, plan_encoder
from nbtools.models.multimodal.packed_images import list_packed_image_patches
from nbtools.models.multimodal.patch_pooling import list_pooling_patches
from nbtools.models.multimodal.tiny import TINY_MODELS
from nbtools.patching import Patch

# Some decoders that hear audio are listed only among the seq2seq models.
_MAPPINGS = {
    "AutoModelForImageTextToText": transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    "AutoModelForMultimodalLM": transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING,
    "AutoModelForSeq2SeqLM": transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
}
_MARKERS = ("image", "video", "audio", "vision")
_LEAST_POSITION_AXES = 3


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
    pixels = inspect.signature(model.forward).parameters.get("pixel_values")
    if pixels and pixels.default is pixels.empty:
        raise Error(
            f"{type(model).__name__} needs an image in every call, and the export takes only decoders that also run on "
            "text alone. Export one pass with task='forward' and sample=, or write a family for it."
        )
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
    types = tuple(name for name in TOKEN_TYPES if name in keywords)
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
    try:
        with torch.no_grad():
            embedding = _find_embedding(model, text)
            position_axes, decoder_types = _find_decoder_inputs(model, text, encode, embedding)
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        cause = summarize_error(error).rstrip(".")
        raise Error(f"It does not run in three steps on the export's dummy prompt: {cause}") from error
    text = replace(text, media=replace(media, position_axes=position_axes))
    parts = (
        plan_encoder(model, media, encode, embedding.features_name),
        embedding.plan(text.vocab_size),
        _plan_decoder(model, text_plan.parts[0], embedding, position_axes, decoder_types),
    )
    others = [name for name in ("pixel_values_videos", "input_features", "input_values") if name in keywords]
    left_out = [f"The export has no graph for {name}." for name in others if name != media.values]
    return Plan(parts, text, (*text_plan.notes, *left_out))


def _find_embedding(model: Any, text: TextSpec) -> Embedding:
    """Find the embedding that gives the model's own logits for a text with special tokens, as it may generate them."""
    media = cast("MediaSpec", text.media)
    token_ids = torch.tensor([[3, *(each for each in media.reserved_token_ids if each < text.vocab_size), 4]])
    expected = model(input_ids=token_ids, use_cache=False).logits
    for embedding in Embedding.list_candidates(model, media):
        embedded = embedding.embed(model, token_ids, **{embedding.features_name: torch.zeros(0, media.feature_size)})
        if _is_close(embedding.call_decoder(model, **embedded, use_cache=False).logits, expected):
            return embedding
    raise Error("Its decoder needs more of a token than its embedding")


def _find_decoder_inputs(model: Any, text: TextSpec, encode: Encode, embedding: Embedding) -> tuple[int, str | None]:
    """Find what the decoder needs beside the embeddings to give the model's own logits for a prompt with an item.

    Returns:
        The number of position axes, or 0 for plain positions; and the token types that the decoder reads, if any.
    """
    media = embedding.media
    inputs = {name: torch.tensor(array) for name, array in draw_prompts(text, [1]).items()}
    expected = model(**inputs, use_cache=False).logits
    features = encode(model, **{name: inputs[name] for name in media.input_names})
    given = embedding.embed(model, inputs["input_ids"], **{embedding.features_name: features})
    axes = 0
    if (positions := prepare_position_ids(model, inputs)).ndim == 3:
        # Most models put the plain count first, which only the mask of packed texts reads.
        is_count = len(positions) > _LEAST_POSITION_AXES and positions[0, 0].equal(torch.arange(positions.shape[2]))
        sections = getattr(model.config.get_text_config(), "rope_parameters", {}).get("mrope_section", ())
        axes = len(positions) - (is_count and len(sections) != len(positions))
        given["position_ids"] = positions[-axes:]
    for name in (None, *media.token_type_inputs):
        more = {each: inputs[each] for each in ("attention_mask", name) if each}
        if _is_close(embedding.call_decoder(model, **given, **more, use_cache=False).logits, expected):
            return axes, name
    raise Error("Its decoder needs more than the embeddings, the positions and the token types")


def _is_close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    return max_error(actual.numpy(), expected.numpy()) <= compute_tolerance(expected.numpy())


def _plan_decoder(
    model: Any, part: PartPlan, embedding: Embedding, position_axes: int, token_types: str | None
) -> PartPlan:
    """Turn the plan of a text decoder into that of one on embeddings."""
    replaced = {Role.TOKENS: PortPlan("inputs_embeds", Port(Role.TOKENS), (BATCH, LENGTH, embedding.width))}
    if position_axes:
        replaced[Role.POSITIONS] = PortPlan("position_ids", Port(Role.POSITION_AXES), (position_axes, BATCH, LENGTH))
    inputs = [replaced.get(cast("Role", each.role), each) for each in part.inputs]
    if token_types:
        total = next(each.shape for each in inputs if each.role == Role.MASK)
        inputs.append(PortPlan(token_types, Port(Role.TOKEN_TYPES), total))
    layers = embedding.plan_layer_embeddings()
    # A copy of a block would get the traced block's share of the layers' embeddings.
    stacks = () if layers else find_stack(model, model.get_decoder())
    return replace(part, inputs=(*inputs, *layers), stacks=stacks, call=embedding.call_decoder)


def patches(model: Any) -> list[Patch]:
    return [
        *decoder.patches(model),
        Patch(
            "transformers.utils.import_utils.torch_compilable_check",
            lambda *_, **__: None,
            "ONNX has no assertions. The inputs are checked before the graphs run.",
            name="no_assertions",
        ),
        *list_packed_image_patches(model),
        *list_anyres_patches(model),
        *list_pooling_patches(model),
    ]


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
