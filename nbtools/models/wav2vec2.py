"""Wav2Vec2 and models built like it, such as HuBERT. They take a waveform of any length, with any head."""

from __future__ import annotations

import json
import string
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers

from nbtools.bundle.bundle import MODEL
from nbtools.bundle.specs import Axis, InputSpec
from nbtools.compat.torch_export import set_tensor_item
from nbtools.conversion.options import Options
from nbtools.conversion.outputs import call_forward
from nbtools.conversion.plan import BATCH, SAMPLES, Plan
from nbtools.conversion.tracing.blocks import find_stack
from nbtools.data.inputs import LONGEST_SOURCE
from nbtools.models.common.forward_family import HEADS, ForwardFamily
from nbtools.models.common.forward_plan import BATCH_AXIS, RETURN_DICT, Signature, list_settings
from nbtools.models.common.tiny import build_seeded, build_tiny_config
from nbtools.parity.forward.transcripts import WaveformCase
from nbtools.patching import Patch

_MODEL_TYPES = ("wav2vec2", "hubert", "unispeech", "unispeech-sat", "data2vec-audio")
_FRAMES = (12, 23, 1, 4, 70)
_LETTERS = ("<pad>", "<s>", "</s>", "<unk>", "|", *string.ascii_uppercase, "'")
_PADDING_NOTE = (
    "This checkpoint was trained without a mask. Its first layer normalises over the whole recording, padding and all, "
    "so padding changes its results with or without one, as in PyTorch. For the best results, run recordings singly."
)


def plan(model: transformers.PreTrainedModel, options: Options) -> Plan:
    config, fewest = model.config, _count_min_frames(model)
    lengths = [_count_samples(fewest + frames - 1, config) + (frames > 1) * frames for frames in _FRAMES]
    axis = Axis(lengths[0], least=_count_samples(fewest, config), longest=_count_samples(LONGEST_SOURCE, config))
    inputs = {
        "input_values": InputSpec("values", (BATCH, SAMPLES), span=(-2, 2)),
        "attention_mask": InputSpec("mask", (BATCH, SAMPLES), "int64", default=1),
    }
    with torch.no_grad():
        outputs = call_forward(model, input_values=torch.ones(1, axis.typical), return_dict=True)
    signature = Signature(inputs, {BATCH: BATCH_AXIS, SAMPLES: axis}, {SAMPLES: lengths})
    # A weighted sum reads every block's output, so its blocks form no simple chain.
    stacks = () if getattr(config, "use_weighted_layer_sum", False) else find_stack(model, model.base_model.encoder)
    part = signature.part(MODEL, inputs, outputs, stacks=stacks, overrides=RETURN_DICT)
    is_unmasked = getattr(config, "feat_extract_norm", None) == "group"
    return replace(signature.plan([part], settings=list_settings(config)), notes=(_PADDING_NOTE,) * is_unmasked)


def _count_min_frames(model: transformers.PreTrainedModel) -> int:
    """Count the frames that the model needs: an x-vector head needs two after its TDNN layers, for their deviation."""
    if not hasattr(model, "tdnn"):
        return 1
    delays = zip(model.config.tdnn_kernel, model.config.tdnn_dilation, strict=True)
    return 2 + sum((kernel - 1) * dilation for kernel, dilation in delays)


def _count_samples(frames: int, config: transformers.PreTrainedConfig) -> int:
    """Count the audio samples from which the convolutional feature encoder makes `frames` frames."""
    for kernel, stride in reversed(list(zip(config.conv_kernel, config.conv_stride, strict=True))):
        frames = (frames - 1) * stride + kernel
    return frames


def _xvector(self: Any, input_values: torch.Tensor, attention_mask: torch.Tensor, **_: Any) -> Mapping[str, Any]:
    """Run an x-vector model with masked statistics pooling in place of its Python loop over the batch."""
    is_weighted = self.config.use_weighted_layer_sum
    encoded = self.base_model(input_values, attention_mask=attention_mask, output_hidden_states=is_weighted)
    states = encoded.last_hidden_state
    if is_weighted:
        states = (torch.stack(encoded.hidden_states, dim=1) * self.layer_weights.softmax(-1)[:, None, None]).sum(dim=1)
    states = self.projector(states)
    for layer in self.tdnn:
        states = layer(states)
    lengths = self._get_tdnn_output_lengths(self._get_feat_extract_output_lengths(attention_mask.sum(dim=1)))
    real = (torch.arange(states.shape[1]) < lengths[:, None]).to(states.dtype)[..., None]
    count = real.sum(dim=1)
    mean = (states * real).sum(dim=1) / count
    deviation = (((states - mean[:, None]) * real).square().sum(dim=1) / (count - 1)).sqrt()
    embeddings = self.feature_extractor(torch.cat([mean, deviation], dim=-1))
    return {"logits": self.classifier(embeddings), "embeddings": embeddings}


def _set_item_by_masked_fill(self: Any, where: Any, value: Any) -> None:
    is_mask = isinstance(where, torch.Tensor) and where.dtype == torch.bool and where.ndim == self.ndim
    if is_mask and isinstance(value, int | float):
        self.masked_fill_(where, value)
    else:
        set_tensor_item(self, where, value)


def patches(model: transformers.PreTrainedModel) -> list[Patch]:
    filling = "The model zeroes its padding through a list of indices, whose length no accelerator can know ahead."
    pooling = "The model pools each row in a Python loop, which would freeze the batch. A masked mean says the same."
    return [
        Patch("torch.Tensor.__setitem__", _set_item_by_masked_fill, filling, name="masked_fill"),
        *[Patch((model, "forward"), _xvector, pooling, name="masked_statistics")] * hasattr(model, "tdnn"),
    ]


def build_tiny(
    model_type: str, task: str = "automatic-speech-recognition", **settings: Any
) -> transformers.PreTrainedModel:
    sizes = {
        "vocab_size": len(_LETTERS),
        "conv_dim": (16, 16, 16),
        "conv_stride": (8, 8, 5),
        "conv_kernel": (16, 8, 6),
        "num_conv_pos_embeddings": 8,
        "num_conv_pos_embedding_groups": 2,
    }
    config = build_tiny_config(model_type, **{**sizes, **settings})
    extractor = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=config.feat_extract_norm == "layer")
    processor = (
        transformers.Wav2Vec2Processor(extractor, _build_letter_tokenizer()) if task == FAMILY.tasks[0] else extractor
    )
    return build_seeded(lambda: getattr(transformers, HEADS[task]).from_config(config), processor)


def _build_letter_tokenizer() -> Any:
    with TemporaryDirectory() as folder:
        file = Path(folder, "vocab.json")
        file.write_text(json.dumps({letter: index for index, letter in enumerate(_LETTERS)}))
        return transformers.Wav2Vec2CTCTokenizer(str(file))


def match_model_types(*model_types: str) -> Any:
    """Return a `Family.matches` for these model types, with any head but the pretraining one."""

    def matches(config: transformers.PreTrainedConfig, classes: Sequence[str]) -> bool:
        return config.model_type in model_types and not any("PreTraining" in name for name in classes)

    return matches


FAMILY = ForwardFamily(
    name="wav2vec2",
    tasks=(
        "automatic-speech-recognition",
        "audio-classification",
        "audio-frame-classification",
        "audio-xvector",
        "feature-extraction",
    ),
    matches=match_model_types(*_MODEL_TYPES),
    plan=plan,
    exports_every_output=True,
    patches=patches,
    test_case=WaveformCase,
    tiny={"wav2vec2": partial(build_tiny, "wav2vec2")},
)
