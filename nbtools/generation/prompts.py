"""Texts, conversations or ids as one batch of tokens."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nbtools.base.errors import Error, explained


def is_text(inputs: Any) -> bool:
    if isinstance(inputs, list | tuple):
        return not inputs or any(isinstance(each, Mapping) or is_text(each) for each in inputs if not _is_empty(each))
    return isinstance(inputs, str)


def tokenized(inputs: Any, tokenizer: Any, pad_left: bool = True) -> tuple[np.ndarray, np.ndarray]:
    """The padded ids and their mask. The tokenizer's own padding settings stay as they are."""
    prompts = [inputs] if isinstance(inputs, str) or _is_conversation(inputs) else list(inputs)
    if not prompts:
        raise Error("The list of prompts is empty. Give at least one.")
    rows = [_ids(prompt, tokenizer) for prompt in prompts]
    padding = next((each for each in (tokenizer.pad_token_id, tokenizer.eos_token_id) if each is not None), 0)
    longest = max(map(len, rows))
    places = np.arange(longest)[::-1] if pad_left else np.arange(longest)
    mask = places < np.array([[len(row)] for row in rows])
    ids = np.full(mask.shape, padding, np.int64)
    ids[mask] = np.concatenate(rows)
    return ids, mask.astype(np.int64)


def _ids(prompt: Any, tokenizer: Any) -> list[int]:
    if _is_empty(prompt) or prompt == "":
        raise Error("A prompt is empty. Give it some text; to start from nothing, pass the start token as input_ids=.")
    if tokenizer is None:
        raise Error("This model came with no tokenizer. Pass input_ids=, or export it with processor=.")
    if not isinstance(prompt, str) and not _is_conversation(prompt):
        raise Error(f"A prompt is a text or a list of chat messages, not {type(prompt).__name__}.")
    with explained("The prompt cannot be tokenized", "Pass plain text, or messages with a role and a content."):
        if isinstance(prompt, str):
            ids = tokenizer(prompt, verbose=False)["input_ids"]
        else:
            ids = tokenizer.apply_chat_template(list(prompt), add_generation_prompt=True, return_dict=True)["input_ids"]
    if not ids:
        raise Error(f"The prompt {prompt!r} is empty once it is tokenized. Give it some text.")
    return list(ids)


def _is_conversation(prompt: Any) -> bool:
    return isinstance(prompt, Sequence) and bool(prompt) and all(isinstance(each, Mapping) for each in prompt)


def _is_empty(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and not prompt
