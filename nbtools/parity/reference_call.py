"""Call a PyTorch model on a graph's own inputs, such as those of a file that another tool exported from it."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers

from nbtools.base.errors import Error, explain_errors
from nbtools.conversion.outputs import call_forward
from nbtools.data.inputs import as_array
from nbtools.data.text import tokenize
from nbtools.parity.case import Outputs
from nbtools.patching import apply_patches
from nbtools.patching.inference import inference_mode

_IGNORED = ("use_cache", "use_cache_branch", "return_dict")


@dataclass(frozen=True, eq=False)
class ReferenceCall:
    """One forward pass in PyTorch. Empty inputs, such as a KV cache before the prefill, are left out."""

    model: torch.nn.Module
    feeds: Mapping[str, Any]

    @property
    def masks(self) -> list[np.ndarray]:
        return [as_array(name, each) for name, each in self.feeds.items() if "mask" in name and np.ndim(each) == 2]

    def expected(self) -> Outputs:
        if cached := [
            name for name, each in self.feeds.items() if name.startswith(("past", "cache")) and _is_filled(each)
        ]:
            raise Error(f"PyTorch cannot take the KV cache in {cached[0]}. Leave it empty, and pass all the tokens.")
        given = {name: each for name, each in self.feeds.items() if name not in _IGNORED and _is_filled(each)}
        taken = inspect.signature(self.model.forward).parameters
        # Tokenizers give token types to models that have none.
        if unknown := [name for name in given if name not in taken and name != "token_type_ids"]:
            raise Error(
                f"The reference, a {type(self.model).__name__}, has no input {unknown[0]}. Pass the model that this "
                "graph came from, or give the input its name with S.rename."
            )
        tensors = {name: _to_tensor(as_array(name, each)) for name, each in given.items() if name in taken}
        advice = "Pass the model that this graph came from, and inputs that it takes."
        with (
            apply_patches(inference_mode(self.model)),
            torch.no_grad(),
            explain_errors("The reference cannot run", advice),
        ):
            return {name: tensor.numpy() for name, tensor in call_forward(self.model, **tensors).items()}


def tokenize_for_reference(model: Any, texts: Any) -> dict[str, np.ndarray]:
    """Tokenize with the tokenizer of the checkpoint that `model` came from, since a plain file brings none."""
    with explain_errors("The reference's tokenizer cannot be loaded", "Pass arrays by the graph's input names."):
        tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path, trust_remote_code=False)
    token_ids, mask = tokenize(texts, tokenizer, pad_left=False)
    positions = np.broadcast_to(np.arange(mask.shape[1]), mask.shape)
    return {"input_ids": token_ids, "attention_mask": mask, "token_type_ids": 0 * mask, "position_ids": positions}


def _is_filled(given: Any) -> bool:
    return given is not None and 0 not in getattr(given, "shape", ())


def _to_tensor(array: np.ndarray) -> torch.Tensor:
    """The reference is float32, and looks ids up as int64, whatever the graph takes."""
    return torch.tensor(array.astype({"f": np.float32, "i": np.int64}.get(array.dtype.kind, array.dtype)))
