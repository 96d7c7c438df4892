"""The private names of torch that tracing with `torch.export` needs."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch
import torch._dynamo


def disable_fake_tensor_cache() -> AbstractContextManager[Any]:
    """Return a context in which tracing does not cache the results of operators on fake tensors."""
    context: AbstractContextManager[Any] = torch._dynamo.config.patch(fake_tensor_cache_enabled=False)
    return context


def set_tensor_item(tensor: torch.Tensor, index: Any, value: Any) -> None:
    """Run torch's own `tensor[index] = value`, also while `Tensor.__setitem__` is patched."""
    torch._C.TensorBase.__setitem__(tensor, index, value)
