"""Turn texts, chats or rows of token ids into one padded batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import numpy as np

from nbtools.base.errors import Error, explain_errors
from nbtools.base.memory import check_memory
from nbtools.data.inputs import as_array

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MAX_CHARACTERS = 10_000_000
"""The limit for one call. Tokenizing takes about a second and 200 MB for each million."""

# The ids and the mask, and the copies that their checks make.
_BYTES_PER_POSITION = 48


def is_text(inputs: Any) -> bool:
    """Tell whether `inputs` is a text, a chat, or a list or table column of them."""
    if isinstance(inputs, list | tuple):
        return not inputs or any(isinstance(each, Mapping) or is_text(each) for each in inputs if not _is_empty(each))
    if getattr(inputs, "ndim", None) == 1 and hasattr(inputs, "tolist"):
        # A column of a table.
        return any(isinstance(each, str) for each in inputs[:1].tolist())
    return isinstance(inputs, str)


def tokenize(
    inputs: Any, tokenizer: PreTrainedTokenizerBase, pad_left: bool = True, vocab_size: float = np.inf
) -> tuple[np.ndarray, np.ndarray]:
    """Return padded token ids and their attention mask, without changing the tokenizer's padding settings.

    The padding is the pad token, else the end token, else 0. One that lies beyond the model's `vocab_size` is passed
    over. Any id will do, since the mask hides it.
    """
    prompts = [inputs] if isinstance(inputs, str) or _is_conversation(inputs) else list(inputs)
    if not prompts:
        raise Error("The list of prompts is empty. Give at least one.")
    if (characters := sum(len(str(prompt)) for prompt in prompts)) > MAX_CHARACTERS:
        raise Error(f"The text has {characters:,} characters, and the limit is {MAX_CHARACTERS:,}. Split it up.")
    rows = [_tokenize_prompt(prompt, tokenizer) for prompt in prompts]
    choices = tokenizer.pad_token_id, tokenizer.eos_token_id
    padding = next((each for each in choices if each is not None and each < vocab_size), 0)
    return pad_rows(rows, padding, pad_left)


def parse_token_id_rows(inputs: Any) -> list[np.ndarray] | None:
    """Return `inputs` as rows of token ids if it is one such row or several, and otherwise `None`."""
    rows = inputs.tolist() if hasattr(inputs, "tolist") else inputs
    if not isinstance(rows, list | tuple) or is_text(rows):
        return None
    arrays = [as_array("A row of ids", row) for row in ([rows] if isinstance(rows[0], Integral) else rows)]
    return arrays if all(each.ndim == 1 and each.dtype.kind in "iu" for each in arrays) else None


def pad_rows(rows: Sequence[Any], padding: int, pad_left: bool) -> tuple[np.ndarray, np.ndarray]:
    """Pad rows of token ids with the id `padding`, and return them with their attention mask."""
    longest = max(map(len, rows))
    action = f"Padding {len(rows):,} prompts to the {longest:,} tokens of the longest"
    check_memory(_BYTES_PER_POSITION * len(rows) * longest, action, "Pass them in several calls.")
    positions = np.arange(longest)[::-1] if pad_left else np.arange(longest)
    mask = positions < np.array([[len(row)] for row in rows])
    ids = np.full(mask.shape, padding, np.int64)
    ids[mask] = np.concatenate(rows)
    return ids, mask.astype(np.int64)


def _tokenize_prompt(prompt: Any, tokenizer: PreTrainedTokenizerBase) -> list[int]:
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


def is_batch(inputs: object) -> bool:
    """Tell whether `inputs` is a batch. A list of numbers is one recording or row of ids, and of messages one chat."""
    if not isinstance(inputs, list | tuple) or not inputs:
        return False
    return not isinstance(inputs[0], Real) and not (isinstance(inputs[0], Mapping) and "role" in inputs[0])
