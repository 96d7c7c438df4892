"""The private names of torch that tracing with `torch.export` needs."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from traceback import FrameSummary, StackSummary
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch._dynamo
import torch._functorch.config
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental import proxy_tensor
from torch.fx.passes import shape_prop


def disable_fake_tensor_cache() -> AbstractContextManager[Any]:
    """Return a context in which tracing does not cache the results of operators on fake tensors."""
    context: AbstractContextManager[Any] = torch._dynamo.config.patch(fake_tensor_cache_enabled=False)
    return context


@contextmanager
def record_less_metadata() -> Iterator[None]:
    """Make tracing skip what it would work out for every node and an export never reads.

    That is each result's memory format, which takes symbolic arithmetic, and the frames that torch drops from a stack
    trace anyway. With a torch that no longer uses these names, tracing is merely slower.
    """
    without_format = partial(shape_prop._extract_tensor_metadata, include_contiguity=False)
    tracebacks = SimpleNamespace(extract=lambda: SimpleNamespace(summary=_summarize_forward_frames))
    with (
        mock.patch.object(proxy_tensor, "_extract_tensor_metadata", without_format, create=True),
        mock.patch.object(torch.fx.proxy, "CapturedTraceback", tracebacks, create=True),
    ):
        yield


def _summarize_forward_frames() -> StackSummary:
    """List the running `forward` methods, from the outermost inwards."""
    frames, frame = [], inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "forward":
            frames.append(FrameSummary(frame.f_code.co_filename, frame.f_lineno, "forward"))
    return StackSummary.from_list(reversed(frames))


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
