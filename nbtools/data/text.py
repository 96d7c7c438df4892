"""Texts, conversations or ids as one batch of tokens."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from nbtools.base.errors import Error, explain_errors
from nbtools.base.memory import check_memory
from nbtools.data.inputs import as_array

MOST_CHARACTERS = 10_000_000
"""In one call. Tokenizing takes about a second and 200 MB for each million."""

# The ids and the mask, and the copies that their checks make.
_BYTES_PER_PLACE = 48


def is_text(inputs: Any) -> bool:
    if isinstance(inputs, list | tuple):
        return not inputs or any(isinstance(each, Mapping) or is_text(each) for each in inputs if not _is_empty(each))
    if getattr(inputs, "ndim", None) == 1 and hasattr(inputs, "tolist"):
        # A column of a table.
        return any(isinstance(each, str) for each in inputs[:1].tolist())
    return isinstance(inputs, str)


def tokenize(
    inputs: Any, tokenizer: Any, pad_left: bool = True, vocab_size: float = np.inf
) -> tuple[np.ndarray, np.ndarray]:
    """The padded ids and their mask. The tokenizer's own padding settings stay as they are.

    A pad token that was added beyond the model's `vocab_size` is passed over, since the mask hides padding anyway.
    """
    prompts = [inputs] if isinstance(inputs, str) or _is_conversation(inputs) else list(inputs)
    if not prompts:
        raise Error("The list of prompts is empty. Give at least one.")
    if (characters := sum(len(str(prompt)) for prompt in prompts)) > MOST_CHARACTERS:
        raise Error(f"The text has {characters:,} characters, and the limit is {MOST_CHARACTERS:,}. Split it up.")
    rows = [_ids(prompt, tokenizer) for prompt in prompts]
    choices = tokenizer.pad_token_id, tokenizer.eos_token_id
    padding = next((each for each in choices if each is not None and each < vocab_size), 0)
    return padded_rows(rows, padding, pad_left)


def id_rows(inputs: Any) -> list[np.ndarray] | None:
    """`inputs` as rows of token ids, if it is one such row or several."""
    rows = inputs.tolist() if hasattr(inputs, "tolist") else inputs
    if not isinstance(rows, list | tuple) or is_text(rows):
        return None
    arrays = [as_array("A row of ids", row) for row in ([rows] if isinstance(rows[0], Integral) else rows)]
    return arrays if all(each.ndim == 1 and each.dtype.kind in "iu" for each in arrays) else None


def padded_rows(rows: Sequence[Any], padding: int, pad_left: bool) -> tuple[np.ndarray, np.ndarray]:
    longest = max(map(len, rows))
    asked = f"Padding {len(rows):,} prompts to the {longest:,} tokens of the longest"
    check_memory(_BYTES_PER_PLACE * len(rows) * longest, asked, "Pass them in several calls.")
    places = np.arange(longest)[::-1] if pad_left else np.arange(longest)
    mask = places < np.array([[len(row)] for row in rows])
    ids = np.full(mask.shape, padding, np.int64)
    ids[mask] = np.concatenate(rows)
    return ids, mask.astype(np.int64)


def _ids(prompt: Any, tokenizer: Any) -> list[int]:
    if isinstance(prompt, str | list | tuple) and not prompt:
        raise Error("A prompt is empty. Give it some text; to start from nothing, pass the start token as input_ids=.")
    if tokenizer is None:
        raise Error("This model came with no tokenizer. Pass input_ids=, or export it with processor=.")
    if not isinstance(prompt, str) and not _is_conversation(prompt):
        raise Error(f"A prompt is a text or a list of chat messages, not {prompt!r:.40}. Convert it, or leave it out.")
    if _is_conversation(prompt) and (wrong := [each for each in prompt if "role" not in each or len(each) < 2]):
        raise Error(f"A chat message needs a 'role' and a 'content', and one has {list(wrong[0])}. Give it both.")
    with explain_errors("The prompt cannot be tokenized", "Pass plain text, or messages with a role and a content."):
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


def is_several(inputs: object) -> bool:
    """Whether `inputs` is a list of inputs. A list of numbers is one recording or row of ids, and one of messages a chat."""
    if not isinstance(inputs, list | tuple) or not inputs:
        return False
    return not isinstance(inputs[0], Real) and not (isinstance(inputs[0], Mapping) and "role" in inputs[0])
