"""Keep a PyTorch model's weights in temporary files of our own, from the moment that they are read.

transformers memory-maps a float32 checkpoint's files. The weights would then change when a file is overwritten, and
reading one after its file was truncated would kill the process with SIGBUS. Any other checkpoint it widens in memory.
"""

from __future__ import annotations

import copy
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nbtools.base import progress
from nbtools.base.errors import Error
from nbtools.base.mapped_arrays import check_disk, find_temporary_folder, is_mapped_address, map_chunks, should_map
from nbtools.base.memory import check_memory
from nbtools.compat.transformers_models import READ_WEIGHT, SET_WEIGHT
from nbtools.patching import Patch, apply_patches

_FLOAT32_BYTES = 4
_CHUNK_ELEMENTS = 2**18
# Fewer columns than this of a matrix would each be read a fraction of a cache line at a time.
_MIN_TRANSPOSED_ROWS = 64
# Linux lists these as files, though they are memory that processes share.
_SHARED_MEMORY = ("/dev/", "/memfd:", "/SYSV")


def describe_model(model: torch.nn.Module) -> str:
    return f"this {type(model).__name__} of {count_parameters(model):,} parameters"


def count_parameters(model: torch.nn.Module) -> int:
    return sum(weight.numel() for weight in model.parameters())


def check_memory_for_model(model: torch.nn.Module, doing: str) -> None:
    """Raise unless the model's weights fit in free memory, in float32. `doing` starts the message."""
    advice = "Free some, or use a smaller model or a larger machine."
    check_memory(count_parameters(model) * _FLOAT32_BYTES, f"{doing} {describe_model(model)}", advice)


def check_room_for_weights(nbytes: int, what: str) -> None:
    """Raise unless `nbytes` of weights fit on the disk, or in memory if there is no disk for them."""
    if folder := find_temporary_folder():
        check_disk(nbytes, what, folder)
    else:
        check_memory(nbytes, what, "Free some, or set TMPDIR to a folder on a disk.")


def build_on_meta_device(build: Callable[[], torch.nn.Module]) -> torch.nn.Module:
    """Call `build` on the meta device, for a model with shapes and no weights. Return an empty module if that fails."""
    with suppress(Exception), torch.device("meta"):
        return build()
    return torch.nn.Module()


def map_tensor(tensor: torch.Tensor, dtype: torch.dtype, copies: int = 1) -> list[torch.Tensor]:
    """Write a tensor to a temporary file as `dtype`, and map that as several independent `copies`.

    They are contiguous and on the CPU. The list is empty for a tensor that should stay in memory.
    """
    nbytes = tensor.numel() * dtype.itemsize
    if not _is_plain(tensor) or tensor.is_meta or not should_map(nbytes):
        return []
    arrays = map_chunks(_iterate_bytes(tensor.detach(), dtype), nbytes, copies)
    return [torch.frombuffer(array, dtype=dtype).view(tensor.shape).data for array in arrays]


def _iterate_bytes(tensor: torch.Tensor, dtype: torch.dtype) -> Iterator[np.ndarray]:
    is_transposed = tensor.ndim == 2 and not tensor.is_contiguous()
    rows = max(_MIN_TRANSPOSED_ROWS if is_transposed else 1, _CHUNK_ELEMENTS * len(tensor) // tensor.numel())
    for chunk in tensor.split(rows):
        # torch has a fast copy for the transpose of a contiguous matrix, and none for a slice of one.
        source = chunk.T.contiguous().T if is_transposed else chunk
        yield source.to("cpu", dtype).contiguous().view(-1).view(torch.uint8).numpy()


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
        set_weight(model, name, _move_to_file(weight) if torch.is_tensor(weight) else weight, *more, **options)

    reason = "The whole model would otherwise be in memory at once."
    with apply_patches([Patch(READ_WEIGHT, read, reason), Patch(SET_WEIGHT, assign, reason)]):
        yield
    # transformers reports the error of a weight that it was going to convert as a fault of the checkpoint.
    if errors:
        raise errors[0]


def copy_model(model: torch.nn.Module, dtype: torch.dtype) -> torch.nn.Module:
    """Copy a model to the CPU, with its floating-point weights as `dtype`. The large ones go to temporary files."""
    floats = [each for each in model.parameters() if each.is_floating_point()]
    check_room_for_weights(dtype.itemsize * sum(each.numel() for each in floats), f"Copying {describe_model(model)}")
    copies = {}
    for weight in floats:
        progress.report("copying the weights")
        if mapped := map_tensor(weight, dtype):
            copies[id(weight)] = torch.nn.Parameter(mapped[0], weight.requires_grad)
    return copy.deepcopy(model, copies).to("cpu", dtype)


def move_weights_to_files(module: torch.nn.Module) -> None:
    """Move the large parameters of a module that is our own from memory to temporary files."""
    for weight in module.parameters():
        with torch.inference_mode(weight.is_inference()):
            weight.data = _move_to_file(weight.data)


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


def _move_to_file(tensor: torch.Tensor) -> torch.Tensor:
    if not _is_plain(tensor) or not tensor.is_cpu or _is_in_temporary_file(tensor):
        return tensor
    return next(iter(map_tensor(tensor, tensor.dtype)), tensor)


def _list_tensors(model: torch.nn.Module) -> Iterator[torch.Tensor]:
    yield from model.parameters()
    yield from model.buffers()
    yield from (each for module in model.modules() for each in vars(module).values() if torch.is_tensor(each))


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_quantized
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and is_dense


def _is_in_temporary_file(tensor: torch.Tensor) -> bool:
    return is_mapped_address(tensor.untyped_storage().data_ptr())


def _is_in_checkpoint(tensor: torch.Tensor, ranges: list[range] | None) -> bool:
    if not _is_plain(tensor) or not tensor.is_cpu:
        return False
    # torch can resize only memory that it has allocated itself.
    if tensor.untyped_storage().resizable() or _is_in_temporary_file(tensor):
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
