"""sentence-transformers models, with their pooling, dense layers and normalising inside the graph.

One that is built on CLIP becomes two graphs, one for texts and one for images.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import transformers

from nbtools.base.errors import Error
from nbtools.base.imports import require
from nbtools.bundle.bundle import MODEL
from nbtools.bundle.specs import InputSpec
from nbtools.conversion.loading.assets import OWN_PROCESSOR
from nbtools.conversion.loading.omissions import note_dropped_outputs
from nbtools.conversion.options import Options
from nbtools.conversion.plan import BATCH, LENGTH, Plan
from nbtools.conversion.quiet import NO_BARS
from nbtools.conversion.tracing.blocks import find_stack
from nbtools.conversion.verification.forward import EntryPointPlan
from nbtools.data.dummy_inputs import as_sentences
from nbtools.data.inputs import Arrays
from nbtools.data.sentence_processor import PROMPT_LENGTH, SENTENCE_CONFIG, SIZE_OPTIONS, TOKENIZER_SETTINGS
from nbtools.models import clip
from nbtools.models.common.forward_family import ForwardFamily
from nbtools.models.common.forward_plan import BATCH_AXIS, Signature, text_axis, text_inputs
from nbtools.models.common.tiny import build_seeded
from nbtools.models.general import family as general
from nbtools.models.sentence_embedding.verification import verify_encode
from nbtools.parity.forward.embeddings import EMBEDDING, SentenceCase, embed
from nbtools.patching import Patch, apply_patches

_OUTPUTS = ("token_embeddings", EMBEDDING)
_KIND = "SentenceTransformer"
_LONGEST_DUMMY_PROMPT = 2


@dataclass(frozen=True, kw_only=True)
class _Family(ForwardFamily):
    def claims(self, source: Any, options: Options) -> bool:
        """Tell whether the source is a `SentenceTransformer`. Cross-encoders and sparse encoders list modules too."""
        if not isinstance(source, str):
            return any(kind.__name__ == _KIND for kind in type(source).__mro__)
        find = partial(
            transformers.utils.cached_file, source, _raise_exceptions_for_missing_entries=False, **options.hub
        )
        if find(self.marker) is None:
            return False
        about = find("config_sentence_transformers.json")
        return about is None or json.loads(Path(about).read_bytes()).get("model_type", _KIND) == _KIND

    def read(self, name: str, config: Any, options: Options, /, **overrides: Any) -> Any:
        where = {"cache_folder" if key == "cache_dir" else key: value for key, value in options.hub.items()}
        return _import_sentence_transformers().SentenceTransformer(
            name, device="cpu", model_kwargs={"dtype": "float32"}, **where
        )

    def processor_of(self, model: torch.nn.Module) -> Any:
        processor = getattr(model[0], "processor", None)
        return processor if hasattr(processor, "save_pretrained") else None

    def collect_assets(self, model: torch.nn.Module, processor: Any) -> dict[str, bytes]:
        config = {
            "model_type": _KIND,
            "prompts": model.prompts,
            "default_prompt_name": model.default_prompt_name,
            "truncate_dim": model.truncate_dim,
            "tokenization": _read_tokenization(model),
        }
        files = {SENTENCE_CONFIG: json.dumps(config, indent=2).encode()}
        return files if hasattr(getattr(processor, "tokenizer", processor), "model_max_length") else {}


def _read_tokenization(model: torch.nn.Module) -> dict[str, Any]:
    """Collect the settings that `SentenceProcessor` needs to tokenize as `encode` does."""
    first, tokenizer = model[0], getattr(model[0], "tokenizer", None)
    given = getattr(first, "processing_kwargs", {})
    template = dict(given.get("chat_template", {}))
    sizes = {name: template.pop(name) for name in SIZE_OPTIONS if name in template}
    text = {**given.get("text", {}), **given.get("common", {}), **sizes}
    is_chat = "message" in getattr(first, "modality_config", {})
    return {
        **{name: getattr(tokenizer, name) for name in TOKENIZER_SETTINGS if hasattr(tokenizer, name)},
        "do_lower_case": getattr(first, "do_lower_case", False),
        "include_prompt": not _find_promptless_poolings(model),
        "message_format": first.input_formatter.message_format if is_chat else None,
        "restore_suffix": template.pop("restore_suffix", True),
        "chat_template_kwargs": template,
        "text_kwargs": {name: each for name, each in text.items() if name not in ("return_tensors", "logits_to_keep")},
    }


def _find_promptless_poolings(model: torch.nn.Module) -> list[Any]:
    return [each for each in model if not getattr(each, "include_prompt", True)]


def _pool(self: Any, features: dict[str, Any], **_: Any) -> dict[str, Any]:
    # Within a list the length is true or false without anyone reading its value.
    pooled = self._forward_padded(
        features["token_embeddings"], features["attention_mask"], features, prompt_length=[features[PROMPT_LENGTH]]
    )
    features[EMBEDDING] = torch.cat(pooled, dim=-1)
    return features


def _mask_prompt(mask: torch.Tensor, lengths: list[Any]) -> Any:
    return mask * (mask.cumsum(dim=1) > lengths[0])


def patches(model: torch.nn.Module) -> list[Patch]:
    reason = "The pooling reads the prompt's length as a Python number, which would fix it in the graph."
    return [
        patch
        for pooling in _find_promptless_poolings(model)
        for patch in (
            Patch((pooling, "forward"), _pool, reason, name="prompt_length"),
            Patch((pooling, "_exclude_prompt_from_mask"), _mask_prompt, reason, name="prompt_mask"),
        )
    ]


def _import_sentence_transformers() -> Any:
    require("sentence-transformers", "sentence-transformers", "A checkpoint with modules.json")
    import sentence_transformers

    return sentence_transformers


def plan(model: torch.nn.Module, options: Options) -> Plan:
    inner = getattr(model[0], "model", None)
    if not isinstance(inner, transformers.PreTrainedModel):
        raise Error(
            f"This model begins with a {type(model[0]).__name__}, and only those that begin with a Transformer can be "
            "exported. Wrap it in a module that takes tensors, and pass sample=."
        )
    # The model writes its outputs into the features, so a dict that it has seen holds them too.
    skips_prompt = bool(_find_promptless_poolings(model))
    ignored = [*_OUTPUTS, *[PROMPT_LENGTH] * (not skips_prompt)]
    if inner.config.model_type == "clip":
        signature = clip.build_signature(inner)
        towers = {"text": ["input_ids", "attention_mask"], "vision": ["pixel_values"]}
        parts = [
            signature.part(name, inputs, [EMBEDDING], embed, stacks=find_stack(model, getattr(inner, f"{name}_model")))
            for name, inputs in towers.items()
        ]
        return _end_with_encode(
            model, signature.plan(parts, settings={"modality": ("text", "image")}, ignored=tuple(ignored))
        )
    if "text" not in model.modalities:
        raise Error("This model takes no text, and is no CLIP. Export its transformers model instead.")
    config = inner.config.get_text_config()
    inputs = text_inputs(config.vocab_size, getattr(config, "type_vocab_size", 0))
    if skips_prompt:
        inputs[PROMPT_LENGTH] = InputSpec("values", (), "int64", (0, _LONGEST_DUMMY_PROMPT), default=0)
    adjust = as_sentences(config)
    axes = {BATCH: BATCH_AXIS, LENGTH: text_axis(inner, config)}
    signature = Signature(inputs, axes, adjust=lambda arrays: _fit_prompt(adjust(arrays)))
    with torch.no_grad():
        made = embed(model, input_ids=torch.ones(1, 2, dtype=torch.long), attention_mask=torch.ones(1, 2).long())
    outputs = [name for name in _OUTPUTS if name in made]
    part = signature.part(MODEL, inputs, outputs, embed, stacks=find_stack(model, inner))
    ignored += [] if "token_type_ids" in inputs else ["token_type_ids"]
    # With a chat template the same token ids arrive as a "message".
    modalities = tuple(name for name in ("text", "message") if name in model.modalities)
    dropped = [name for name, each in made.items() if torch.is_tensor(each) and name not in {*outputs, *inputs}]
    planned = signature.plan([part], settings={"modality": modalities}, ignored=tuple(ignored))
    return _end_with_encode(model, replace(planned, notes=tuple(note_dropped_outputs(dropped))))


def _fit_prompt(arrays: Arrays) -> Arrays:
    """Set the dummy prompt length so that each row keeps a token to pool."""
    if PROMPT_LENGTH not in arrays:
        return arrays
    shortest = arrays["attention_mask"].sum(axis=1).min()
    return {**arrays, PROMPT_LENGTH: np.array(min(_LONGEST_DUMMY_PROMPT, shortest - 1), np.int64)}


def _end_with_encode(model: torch.nn.Module, planned: Plan) -> Plan:
    return EntryPointPlan(**vars(planned), verify_entry_point=partial(verify_encode, model))


def _build_tiny(inner: Callable[[], Any], pooling: str | list[str] | None) -> Any:
    library, model = _import_sentence_transformers(), inner()
    modules = library.sentence_transformer.modules
    with TemporaryDirectory() as folder, torch.random.fork_rng(devices=[]), apply_patches([NO_BARS]):
        model.save_pretrained(folder)
        getattr(model, OWN_PROCESSOR).save_pretrained(folder)
        chain = [modules.Transformer(folder)]
    width = model.config.projection_dim if pooling is None else model.config.hidden_size
    if pooling:
        chain.append(modules.Pooling(width, pooling_mode=pooling))
        width *= 1 if isinstance(pooling, str) else len(pooling)
    dense = build_seeded(lambda: modules.Dense(width, 24), None)
    return library.SentenceTransformer(modules=[*chain, dense, modules.Normalize()], device="cpu").eval()


def build_tiny_text_model(pooling: str | list[str] = "mean", **settings: Any) -> Any:
    return _build_tiny(partial(general.FAMILY.tiny["bert"], **settings), pooling)


def build_tiny_clip_model(**settings: Any) -> Any:
    return _build_tiny(partial(clip.build_tiny_clip, **settings), None)


FAMILY = _Family(
    name="sentence_transformers",
    tasks=("sentence-similarity", "feature-extraction"),
    marker="modules.json",
    matches=lambda config, classes: False,
    plan=plan,
    patches=patches,
    test_case=SentenceCase,
    tiny={"sentence-transformers": build_tiny_text_model, "sentence-transformers-clip": build_tiny_clip_model},
)
