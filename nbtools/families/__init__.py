"""The kinds of model that can be exported, one file each."""

from typing import Any

from nbtools.base.errors import explained, unknown
from nbtools.base.registry import Registry
from nbtools.conversion.family import Family
from nbtools.families import (
    clip,
    decoder,
    falcon,
    general,
    mgp_str,
    mistral,
    musicgen,
    opt,
    sam,
    sentence_embedding,
    seq2seq,
    speecht5,
    t5,
    vision_to_text,
    vitpose,
    wav2vec2,
    wavlm,
    whisper,
)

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
        raise unknown("tiny model", name, builders)
    with explained(f"A tiny {name} cannot be built with {settings}", "Check them against its config class."):
        return builders[name](**settings)
