"""Wav2Vec2 and its kin, such as HuBERT: a waveform of any length in, with any of their heads."""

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
from nbtools.conversion.outputs import whole_pass
from nbtools.conversion.plan import BATCH, SAMPLES, Plan
from nbtools.conversion.tracing.blocks import find_stack
from nbtools.data.inputs import LONGEST_SOURCE
from nbtools.models.common.forward_family import HEADS, ForwardFamily
from nbtools.models.common.forward_plan import AS_DICT, ROWS, Signature, list_settings
from nbtools.models.common.tiny import built, small_config
from nbtools.parity.forward.transcripts import WaveformCase
from nbtools.patching import Patch

_KIN = ("wav2vec2", "hubert", "unispeech", "unispeech-sat", "data2vec-audio")
_FRAMES = (12, 23, 1, 4, 70)
_LETTERS = ("<pad>", "<s>", "</s>", "<unk>", "|", *string.ascii_uppercase, "'")
_ON_PADDING = (
    "This checkpoint was trained without a mask. Its first layer normalises over the whole recording, padding and all, "
    "so padding changes its results with or without one, as in PyTorch. For the best results, run recordings singly."
)


def plan(model: Any, options: Options) -> Plan:
    config, fewest = model.config, _fewest_frames(model)
    lengths = [_samples_for(fewest + frames - 1, config) + (frames > 1) * frames for frames in _FRAMES]
    axis = Axis(lengths[0], least=_samples_for(fewest, config), longest=_samples_for(LONGEST_SOURCE, config))
    inputs = {
        "input_values": InputSpec("values", (BATCH, SAMPLES), span=(-2, 2)),
        "attention_mask": InputSpec("mask", (BATCH, SAMPLES), "int64", default=1),
    }
    with torch.no_grad():
        outputs = whole_pass(model, input_values=torch.ones(1, axis.typical), return_dict=True)
    signature = Signature(inputs, {BATCH: ROWS, SAMPLES: axis}, {SAMPLES: lengths})
    # A weighted sum reads every block's output, so its blocks form no simple chain.
    stacks = () if getattr(config, "use_weighted_layer_sum", False) else find_stack(model, model.base_model.encoder)
    part = signature.part(MODEL, inputs, outputs, stacks=stacks, overrides=AS_DICT)
    is_unmasked = getattr(config, "feat_extract_norm", None) == "group"
    return replace(signature.plan([part], settings=list_settings(config)), notes=(_ON_PADDING,) * is_unmasked)


def _fewest_frames(model: Any) -> int:
    """An x-vector needs two frames behind its time-delay layers, for their standard deviation."""
    if not hasattr(model, "tdnn"):
        return 1
    delays = zip(model.config.tdnn_kernel, model.config.tdnn_dilation, strict=True)
    return 2 + sum((kernel - 1) * dilation for kernel, dilation in delays)


def _samples_for(frames: int, config: Any) -> int:
    for kernel, stride in reversed(list(zip(config.conv_kernel, config.conv_stride, strict=True))):
        frames = (frames - 1) * stride + kernel
    return frames


def _xvector(self: Any, input_values: Any, attention_mask: Any, **_: Any) -> Mapping[str, Any]:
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


def _filled(self: Any, where: Any, value: Any) -> None:
    is_mask = isinstance(where, torch.Tensor) and where.dtype == torch.bool and where.ndim == self.ndim
    if is_mask and isinstance(value, int | float):
        self.masked_fill_(where, value)
    else:
        set_tensor_item(self, where, value)


def patches(model: Any) -> list[Patch]:
    filling = "The model zeroes its padding through a list of indices, whose length no accelerator can know ahead."
    pooling = "The model pools each row in a Python loop, which would freeze the batch. A masked mean says the same."
    return [
        Patch("torch.Tensor.__setitem__", _filled, filling, name="masked_fill"),
        *[Patch((model, "forward"), _xvector, pooling, name="masked_statistics")] * hasattr(model, "tdnn"),
    ]


def small(model_type: str, task: str = "automatic-speech-recognition", **settings: Any) -> Any:
    sizes = {
        "vocab_size": len(_LETTERS),
        "conv_dim": (16, 16, 16),
        "conv_stride": (8, 8, 5),
        "conv_kernel": (16, 8, 6),
        "num_conv_pos_embeddings": 8,
        "num_conv_pos_embedding_groups": 2,
    }
    config = small_config(model_type, **{**sizes, **settings})
    extractor = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=config.feat_extract_norm == "layer")
    processor = transformers.Wav2Vec2Processor(extractor, _letters()) if task == FAMILY.tasks[0] else extractor
    return built(lambda: getattr(transformers, HEADS[task]).from_config(config), processor)


def _letters() -> Any:
    with TemporaryDirectory() as folder:
        file = Path(folder, "vocab.json")
        file.write_text(json.dumps({letter: index for index, letter in enumerate(_LETTERS)}))
        return transformers.Wav2Vec2CTCTokenizer(str(file))


def matching(*model_types: str) -> Any:
    def matches(config: Any, classes: Sequence[str]) -> bool:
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
    matches=matching(*_KIN),
    plan=plan,
    exports_every_output=True,
    patches=patches,
    test_case=WaveformCase,
    tiny={"wav2vec2": partial(small, "wav2vec2")},
)
