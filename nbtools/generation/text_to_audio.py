"""Separate the text of a text-to-audio `generate` call from its settings."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from nbtools.base.arguments import to_python
from nbtools.base.errors import Error
from nbtools.bundle.specs import ForwardSpec
from nbtools.data.inputs import Arrays
from nbtools.data.text import is_text, tokenize
from nbtools.generation.configs import Configs
from nbtools.runtime.forward_pass import validate_inputs


def merge_inputs(inputs: Any, keywords: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Merge a processor's output, if `inputs` is one, into the keywords. Return what is left of `inputs`, and those."""
    if isinstance(inputs, Mapping):
        inputs, keywords = None, {**inputs, **keywords}
    return inputs, {name: to_python(each) for name, each in keywords.items()}


def take_text(spec: ForwardSpec, configs: Configs, inputs: Any, given: dict[str, Any]) -> Arrays:
    """Return the validated token ids, and their mask if there is one. Both are removed from `given`."""
    ids, mask = given.pop("input_ids", None), given.pop("attention_mask", None)
    if (inputs is None) == (ids is None):
        raise Error("Give one text or a list of them, or else input_ids=.")
    if is_text(inputs):
        if mask is not None:
            raise Error("attention_mask= goes with input_ids=. For text it is made for you, so leave it out.")
        inputs, mask = tokenize(inputs, configs.tokenizer, pad_left=False)
    masks = {} if mask is None else {"attention_mask": mask}
    return validate_inputs(spec, {"input_ids": ids if inputs is None else inputs, **masks})
