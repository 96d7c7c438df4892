"""Write the record's notes on what a checkpoint has and its export leaves out."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch
import transformers

from nbtools.compat.transformers_models import get_attention_implementation
from nbtools.conversion.family import ANY_HEAD, Family
from nbtools.conversion.loading.assets import find_custom_class, get_config
from nbtools.conversion.loading.checkpoints import find_file
from nbtools.conversion.loading.dummy_inputs import is_decoder, make_dummy_inputs, try_forward
from nbtools.conversion.options import Options

_OUTPUT_FLAGS = ("output_hidden_states", "output_attentions", "output_router_logits")
_TOWERS = {"vision_config": "vision tower", "audio_config": "audio tower"}
_GENERATOR_OUTPUTS = ("logits", "encoder_last_hidden_state")
_MOST_NAMED = 5


def list_omissions(model: torch.nn.Module, family: Family, processor: Any) -> Iterator[str]:
    """Yield a note for each output, tower, token or piece of custom code that the export leaves out."""
    config = get_config(model)
    if not family.exports_every_output:
        yield from _note_outputs(model)
        if "text-generation" in family.tasks:
            yield from _note_towers(model)
    elif getattr(config, "output_attentions", False) and get_attention_implementation(config) != "eager":
        yield (
            "The config has output_attentions=True, and the export leaves those outputs out, since PyTorch computes "
            "them only with eager attention. Load the model with attn_implementation='eager', and export that."
        )
    yield from _note_added_tokens(model, getattr(processor, "tokenizer", processor))
    if custom := find_custom_class(processor):
        yield (
            f"{custom} is custom code, which this session runs and a saved folder never does. After nb.load the model "
            "has no processor: load it yourself, and pass its tensors."
        )


def note_sentence_modules(name: str, options: Options) -> list[str]:
    """Write a note if only the transformer of a sentence-transformers checkpoint, such as a cross-encoder, is read."""
    if find_file(name, "modules.json", options) is None:
        return []
    return [
        "The export is the checkpoint's transformer alone. It leaves out what sentence-transformers adds in encode() "
        "or predict(): prompts, pooling and later modules, and the activation on a cross-encoder's logits."
    ]


def note_dropped_outputs(names: Iterable[str], advice: str = "") -> list[str]:
    """Write one note that names the outputs which the graph lacks, or none if there are no such outputs."""
    listed = ", ".join(dict.fromkeys(names))
    return [f"The export leaves out the model's {listed}. {advice}".strip()] if listed else []


def _note_outputs(model: torch.nn.Module) -> Iterator[str]:
    """Note the optional outputs that the config asks for, and those of a second head."""
    config = get_config(model)
    advice = f"task={ANY_HEAD!r} exports one forward pass with every output."
    configs = [
        config,
        *(getattr(config, name, None) for name in config.sub_configs),
        getattr(model, "generation_config", None),
    ]
    flags = [flag for flag in _OUTPUT_FLAGS if any(getattr(each, flag, None) for each in configs)]
    if flags:
        asked = " and ".join(f"{flag}=True" for flag in flags)
        yield f"The config has {asked}, and the export leaves those outputs out. {advice}"
    # A head that a subclass adds shows only in what it returns.
    if getattr(model, "can_generate", bool)() and not type(model).__module__.startswith("transformers."):
        outputs = try_forward(model, {**make_dummy_inputs(model), "return_dict": True})
        already_noted = tuple(flag.removeprefix("output_") for flag in flags)
        extra = [
            name
            for name in outputs
            if name not in _GENERATOR_OUTPUTS and not name.partition(".")[0].endswith(already_noted)
        ]
        yield from note_dropped_outputs(extra, advice)
    elif hasattr(model, "multiple_choice_head"):
        yield from note_dropped_outputs(["mc_logits"], advice)


def _note_towers(model: torch.nn.Module) -> Iterator[str]:
    """Note the vision or audio tower of a multimodal decoder, which is exported for text only."""
    if is_decoder(model):
        for name, tower in _TOWERS.items():
            if (config := getattr(get_config(model), name, None)) is not None:
                paths = (path for path, each in model.named_modules() if type(vars(each).get("config")) is type(config))
                where = f" ({path})" if (path := next(paths, None)) else ""
                yield f"The export leaves out the {tower}{where}, and so takes only text."


def _note_added_tokens(model: torch.nn.Module, tokenizer: Any) -> Iterator[str]:
    """Note the tokens whose ids are beyond the embedding table."""
    inner: Any = next((each for each in model.modules() if isinstance(each, transformers.PreTrainedModel)), None)
    table = None
    with suppress(NotImplementedError, AttributeError):
        table = getattr(inner, "text_model", inner).get_input_embeddings()
    if isinstance(table, torch.nn.Embedding) and isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
        rows = len(table.weight)
        if beyond := sorted((index, token) for token, index in tokenizer.get_vocab().items() if index >= rows):
            names = ", ".join(repr(token) for _, token in beyond[:_MOST_NAMED]) + ", ..." * (len(beyond) > _MOST_NAMED)
            yield (
                f"The tokenizer has tokens beyond the {rows:,} rows of the embedding: {names} "
                f"({len(beyond):,} in all). A text with one of them is refused. If you added them, call "
                "model.resize_token_embeddings(len(tokenizer)) and export again."
            )
