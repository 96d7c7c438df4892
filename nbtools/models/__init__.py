"""The kinds of model that can be exported, one file each."""

from typing import Any

from nbtools.base.errors import explain_errors, unknown_name_error
from nbtools.base.registry import Registry
from nbtools.conversion.family import Family
from nbtools.models import (
    clip,
    decoder,
    falcon,
    mgp_str,
    mistral,
    opt,
    sam,
    seq2seq,
    t5,
    vision_to_text,
    vitpose,
    wav2vec2,
    wavlm,
)
from nbtools.models.general import family as general
from nbtools.models.musicgen import family as musicgen
from nbtools.models.sentence_embedding import family as sentence_embedding
from nbtools.models.speecht5 import family as speecht5
from nbtools.models.whisper import family as whisper

FAMILIES: Registry[Family] = Registry("family")
"""In the order in which they are asked whether a model is theirs: the particular before the general."""
FAMILIES.update(
    {
        module.FAMILY.name: module.FAMILY
        for module in (
            *(sentence_embedding, wavlm, wav2vec2, clip, sam, mgp_str, vitpose, speecht5, musicgen),
            *(opt, mistral, falcon, decoder, t5, seq2seq, whisper, vision_to_text),
            general,
        )
    }
)


def tiny(name: str, **settings: Any) -> Any:
    """A tiny model with random weights, named by transformers' `model_type`. It needs no network.

    It is the same on every call, and carries a processor, so its export takes text, audio or images.
    `settings` go to its config, as in `nb.tiny("falcon", alibi=True)`.
    """
    builders = {model_type: build for family in FAMILIES.values() for model_type, build in family.tiny.items()}
    if not isinstance(name, str) or name not in builders:
        raise unknown_name_error("tiny model", name, builders)
    with explain_errors(f"A tiny {name} cannot be built with {settings}", "Check them against its config class."):
        return builders[name](**settings)
