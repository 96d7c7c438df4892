"""The kinds of model that can be exported, one file each."""

from typing import Any

from nbtools.base.errors import unknown
from nbtools.base.registry import Registry
from nbtools.conversion.family import Family
from nbtools.families import decoder

FAMILIES: Registry[Family] = Registry("family")
"""In the order in which they are asked whether a model is theirs: the particular before the general."""
FAMILIES.update({module.FAMILY.name: module.FAMILY for module in (decoder,)})


def tiny(name: str) -> Any:
    """A tiny model with random weights, named by transformers' `model_type`. It needs no network.

    It is the same on every call, and carries a byte-level tokenizer, so its export takes text.
    """
    builders = {model_type: build for family in FAMILIES.values() for model_type, build in family.tiny.items()}
    if not isinstance(name, str) or name not in builders:
        raise unknown("tiny model", name, builders)
    return builders[name]()
