"""sentence-transformers models, with their pooling, dense layers and normalising inside the graph.

One that is built on CLIP becomes two graphs, one for texts and one for images.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers

from nbtools.base.errors import Error
from nbtools.base.extras import require
from nbtools.bundle.bundle import MODEL
from nbtools.conversion.assets import OWN_PROCESSOR
from nbtools.conversion.blocks import find_stack
from nbtools.conversion.options import Options
from nbtools.conversion.plan import BATCH, LENGTH, Plan
from nbtools.conversion.quiet import NO_BARS
from nbtools.data.sentences import as_sentences
from nbtools.families import clip, general
from nbtools.families.forward_family import ForwardFamily
from nbtools.families.forward_parts import ROWS, Signature, text_axis, text_inputs
from nbtools.families.small import built
from nbtools.parity.tasks.embeddings import EMBEDDING, SentenceTrial, embed
from nbtools.patching import applied

_OUTPUTS = ("token_embeddings", EMBEDDING)
_KIND = "SentenceTransformer"


@dataclass(frozen=True, kw_only=True)
class _Family(ForwardFamily):
    def claims(self, source: Any, options: Options) -> bool:
        """Cross-encoders and sparse encoders list modules too, and are something else."""
        if not isinstance(source, str):
            return any(kind.__name__ == _KIND for kind in type(source).__mro__)
        find = partial(
            transformers.utils.cached_file, source, _raise_exceptions_for_missing_entries=False, **options.hub
        )
        if find(self.marker) is None:
            return False
        about = find("config_sentence_transformers.json")
        return about is None or json.loads(Path(about).read_bytes()).get("model_type", _KIND) == _KIND

    def read(self, name: str, config: Any, options: Options) -> Any:
        where = {"cache_folder" if key == "cache_dir" else key: value for key, value in options.hub.items()}
        return _library().SentenceTransformer(name, device="cpu", model_kwargs={"dtype": "float32"}, **where)

    def processor_of(self, model: Any) -> Any:
        processor = getattr(model[0], "processor", None)
        return processor if hasattr(processor, "save_pretrained") else None


def _library() -> Any:
    require("sentence-transformers", "sentence-transformers", "A checkpoint with modules.json")
    import sentence_transformers

    return sentence_transformers


def plan(model: Any, options: Options) -> Plan:
    inner = getattr(model[0], "model", None)
    if not isinstance(inner, transformers.PreTrainedModel):
        raise Error(
            f"This model begins with a {type(model[0]).__name__}, and only those that begin with a Transformer can be "
            "exported. Wrap it in a module that takes tensors, and pass sample=."
        )
    # The model writes its outputs into the features, so a dict that it has seen holds them too.
    ignored = [*_OUTPUTS, *["prompt_length"] * all(getattr(each, "include_prompt", True) for each in model)]
    if inner.config.model_type == "clip":
        signature = clip.signature_of(inner)
        towers = {"text": ["input_ids", "attention_mask"], "vision": ["pixel_values"]}
        parts = [
            signature.part(name, inputs, [EMBEDDING], embed, stacks=find_stack(model, getattr(inner, f"{name}_model")))
            for name, inputs in towers.items()
        ]
        return signature.plan(parts, settings={"modality": ("text", "image")}, ignored=tuple(ignored))
    if "text" not in model.modalities:
        raise Error("This model takes no text, and is no CLIP. Export its transformers model instead.")
    config = inner.config.get_text_config()
    inputs = text_inputs(config.vocab_size, getattr(config, "type_vocab_size", 0))
    signature = Signature(inputs, {BATCH: ROWS, LENGTH: text_axis(inner, config)}, adjust=as_sentences(config))
    with torch.no_grad():
        made = embed(model, input_ids=torch.ones(1, 2, dtype=torch.long), attention_mask=torch.ones(1, 2).long())
    outputs = [name for name in _OUTPUTS if name in made]
    part = signature.part(MODEL, inputs, outputs, embed, stacks=find_stack(model, inner))
    ignored += [] if "token_type_ids" in inputs else ["token_type_ids"]
    # With a chat template the same token ids arrive as a "message".
    modalities = tuple(name for name in ("text", "message") if name in model.modalities)
    return signature.plan([part], settings={"modality": modalities}, ignored=tuple(ignored))


def _small(inner: Callable[[], Any], pooling: str | list[str] | None) -> Any:
    library, model = _library(), inner()
    modules = library.sentence_transformer.modules
    with TemporaryDirectory() as folder, torch.random.fork_rng(devices=[]), applied([NO_BARS]):
        model.save_pretrained(folder)
        getattr(model, OWN_PROCESSOR).save_pretrained(folder)
        chain = [modules.Transformer(folder)]
    width = model.config.projection_dim if pooling is None else model.config.hidden_size
    if pooling:
        chain.append(modules.Pooling(width, pooling_mode=pooling))
        width *= 1 if isinstance(pooling, str) else len(pooling)
    dense = built(lambda: modules.Dense(width, 24), None)
    return library.SentenceTransformer(modules=[*chain, dense, modules.Normalize()], device="cpu").eval()


def small_text(pooling: str | list[str] = "mean", **settings: Any) -> Any:
    return _small(partial(general.FAMILY.tiny["bert"], **settings), pooling)


def small_clip(**settings: Any) -> Any:
    return _small(partial(clip.small, **settings), None)


FAMILY = _Family(
    name="sentence_transformers",
    tasks=("sentence-similarity", "feature-extraction"),
    marker="modules.json",
    matches=lambda config, classes: False,
    plan=plan,
    trial=SentenceTrial,
    tiny={"sentence-transformers": small_text, "sentence-transformers-clip": small_clip},
)
