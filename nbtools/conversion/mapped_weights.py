"""A PyTorch model's weights in temporary files, where the system can drop them from memory."""

from __future__ import annotations

import copy
from collections.abc import Iterator

import numpy as np
import torch

from nbtools.base import progress
from nbtools.base.mapped_arrays import check_disk, find_temporary_folder, is_mapped_address, map_chunks, should_map
from nbtools.base.memory import check_memory

_CHUNK_ELEMENTS = 2**18
# Fewer columns than this of a matrix would each be read a fraction of a cache line at a time.
_MIN_TRANSPOSED_ROWS = 64


def describe_model(model: torch.nn.Module) -> str:
    return f"this {type(model).__name__} of {count_parameters(model):,} parameters"


def count_parameters(model: torch.nn.Module) -> int:
    return sum(weight.numel() for weight in model.parameters())


def check_room_for_weights(nbytes: int, what: str) -> None:
    """Raise unless `nbytes` of weights fit on the disk, or in memory if there is no disk for them."""
    if folder := find_temporary_folder():
        check_disk(nbytes, what, folder)
    else:
        check_memory(nbytes, what, "Free some, or set TMPDIR to a folder on a disk.")


def map_tensor(tensor: torch.Tensor, dtype: torch.dtype, copies: int = 1) -> list[torch.Tensor]:
    """Write a tensor to a temporary file as `dtype`, and map that as several independent `copies`.

    They are contiguous and on the CPU. The list is empty for a tensor that should stay in memory.
    """
    nbytes = tensor.numel() * dtype.itemsize
    if not is_plain_tensor(tensor) or tensor.is_meta or not should_map(nbytes):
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
            weight.data = move_to_file(weight.data)


def move_to_file(tensor: torch.Tensor) -> torch.Tensor:
    """Return a copy of `tensor` in a temporary file, or `tensor` itself if it is small or in one already."""
    if not is_plain_tensor(tensor) or not tensor.is_cpu or is_in_temporary_file(tensor):
        return tensor
    return next(iter(map_tensor(tensor, tensor.dtype)), tensor)


def is_plain_tensor(tensor: torch.Tensor) -> bool:
    """Tell whether a tensor is only its bytes, unlike a sparse or a quantized one, or one of a subclass."""
    is_dense = tensor.layout == torch.strided and not tensor.is_quantized
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and is_dense


def is_in_temporary_file(tensor: torch.Tensor) -> bool:
    return is_mapped_address(tensor.untyped_storage().data_ptr())
