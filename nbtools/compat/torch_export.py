"""The private names of torch that tracing with `torch.export` needs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

import torch
import torch._dynamo
import torch._functorch.config
from torch._subclasses.fake_tensor import FakeTensorMode


def disable_fake_tensor_cache() -> AbstractContextManager[Any]:
    """Return a context in which tracing does not cache the results of operators on fake tensors."""
    context: AbstractContextManager[Any] = torch._dynamo.config.patch(fake_tensor_cache_enabled=False)
    return context


@contextmanager
def propagate_real_tensors() -> Iterator[None]:
    """Make tracing also compute the real values, and decide by them wherever Python needs one."""
    # torch would compare each result's shape with the real one, and so fix every size that depends on values.
    unchecked = mock.patch.object(FakeTensorMode, "_maybe_infer_fake_kernel_from_pytree_out", lambda *_: None)
    with torch._functorch.config.patch(fake_tensor_propagate_real_tensors=True), unchecked:
        yield


def list_conditions_on_values(shape_env: Any) -> list[Any]:
    """List, as SymPy expressions, what a trace has assumed about the sizes that it read from values."""
    return [each.expr for conditions in shape_env.deferred_runtime_asserts.values() for each in conditions]


def assume(condition: Any) -> None:
    """Tell the tracer that a condition on sizes holds. Outside a trace, raise if it does not."""
    torch._check(condition)


def set_tensor_item(tensor: torch.Tensor, index: Any, value: Any) -> None:
    """Run torch's own `tensor[index] = value`, also while `Tensor.__setitem__` is patched."""
    torch._C.TensorBase.__setitem__(tensor, index, value)
