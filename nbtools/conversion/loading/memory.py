"""Keep a PyTorch model's weights in temporary files of our own, from the moment that they are read.

transformers memory-maps a float32 checkpoint's files. The weights would then change when a file is overwritten, and
reading one after its file was truncated would kill the process with SIGBUS. Any other checkpoint it widens in memory.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from nbtools.base import progress
from nbtools.base.errors import Error
from nbtools.base.memory import check_memory
from nbtools.compat.transformers_models import READ_WEIGHT, SET_WEIGHT
from nbtools.conversion.mapped_weights import (
    check_room_for_weights,
    count_parameters,
    describe_model,
    is_in_temporary_file,
    is_plain_tensor,
    map_tensor,
    move_to_file,
)
from nbtools.patching import Patch, apply_patches

_FLOAT32_BYTES = 4
# Linux lists these as files, though they are memory that processes share.
_SHARED_MEMORY = ("/dev/", "/memfd:", "/SYSV")


def check_memory_for_model(model: torch.nn.Module, doing: str) -> None:
    """Raise unless the model's weights fit in free memory, in float32. `doing` starts the message."""
    advice = "Free some, or use a smaller model or a larger machine."
    check_memory(count_parameters(model) * _FLOAT32_BYTES, f"{doing} {describe_model(model)}", advice)


def build_on_meta_device(build: Callable[[], torch.nn.Module]) -> torch.nn.Module:
    """Call `build` on the meta device, for a model with shapes and no weights. Return an empty module if that fails."""
    with suppress(Exception), torch.device("meta"):
        return build()
    return torch.nn.Module()


@contextmanager
def reading_into_files(activity: str) -> Iterator[None]:
    """Make `from_pretrained` write each weight to a temporary file as it widens it, and report `activity`."""
    progress.report(activity)
    read_weight, set_weight = pkgutil.resolve_name(READ_WEIGHT), pkgutil.resolve_name(SET_WEIGHT)
    errors: list[Error] = []

    def read(tensor: Any, device: Any = None, dtype: torch.dtype | None = None) -> Any:
        stored = read_weight(tensor)
        try:
            mapped = map_tensor(stored, dtype or stored.dtype) if str(device or "cpu") == "cpu" else []
        except Error as error:
            errors.append(error)
            raise
        return mapped[0] if mapped else read_weight(stored, device, dtype)

    def assign(model: torch.nn.Module, name: str, weight: Any, *more: Any, **options: Any) -> None:
        progress.report(activity)
        # A weight that was made from several, such as a layer's stacked experts, is in memory again.
        set_weight(model, name, move_to_file(weight) if torch.is_tensor(weight) else weight, *more, **options)

    reason = "The whole model would otherwise be in memory at once."
    with apply_patches([Patch(READ_WEIGHT, read, reason), Patch(SET_WEIGHT, assign, reason)]):
        yield
    # transformers reports the error of a weight that it was going to convert as a fault of the checkpoint.
    if errors:
        raise errors[0]


def detach_from_checkpoint(model: torch.nn.Module) -> None:
    """Copy the weights that are mapped from a checkpoint. Each stays the same object, which an optimizer may hold."""
    ranges = _list_mapped_ranges()
    mapped = [tensor for tensor in dict.fromkeys(_list_tensors(model)) if _is_in_checkpoint(tensor, ranges)]
    check_room_for_weights(sum(each.nbytes for each in mapped), f"Reading the weights of this {type(model).__name__}")
    copies: dict[tuple[object, ...], torch.Tensor] = {}
    for tensor in mapped:
        progress.report("reading the weights")
        # Two tensors on the same bytes are tied, and stay so.
        key = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        with torch.inference_mode(tensor.is_inference()):
            if key not in copies:
                in_file = map_tensor(tensor, tensor.dtype) if tensor.is_contiguous() else []
                copies[key] = in_file[0] if in_file else tensor.detach().clone()
            tensor.data = copies[key]


def _list_tensors(model: torch.nn.Module) -> Iterator[torch.Tensor]:
    yield from model.parameters()
    yield from model.buffers()
    yield from (each for module in model.modules() for each in vars(module).values() if torch.is_tensor(each))


def _is_in_checkpoint(tensor: torch.Tensor, ranges: list[range] | None) -> bool:
    if not is_plain_tensor(tensor) or not tensor.is_cpu:
        return False
    # torch can resize only memory that it has allocated itself.
    if tensor.untyped_storage().resizable() or is_in_temporary_file(tensor):
        return False
    address = tensor.data_ptr()
    return ranges is None or any(address in each for each in ranges)


def _list_mapped_ranges() -> list[range] | None:
    """List the address ranges that are backed by a file, or return `None` on a system that does not say."""
    try:
        rows = [line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text(errors="replace").splitlines()]
    except OSError:
        return None
    files = [row for row in rows if len(row) == 6 and row[5].startswith("/") and not _is_shared_memory(row)]
    return [range(*(int(address, 16) for address in row[0].split("-"))) for row in files]


def _is_shared_memory(row: list[str]) -> bool:
    """Check a row of the memory map for shared memory. A checkpoint in /dev/shm is not: it is mapped privately."""
    return row[1].endswith("s") and row[5].startswith(_SHARED_MEMORY)
