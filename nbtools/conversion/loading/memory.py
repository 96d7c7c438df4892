"""Check that a model fits in memory before it is read or copied, and move memory-mapped weights into memory.

transformers memory-maps a checkpoint's files. The weights would then change when a file is overwritten, and reading one
after its file was truncated would kill the process with SIGBUS.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import torch

from nbtools.base import progress
from nbtools.base.memory import check_memory

_FLOAT32_BYTES = 4
# Linux lists these as files, though they are memory that processes share.
_SHARED_MEMORY = ("/dev/", "/memfd:", "/SYSV")


def check_memory_for_model(model: torch.nn.Module, copies: int, doing: str) -> None:
    """Raise unless `copies` float32 copies of the model's weights fit in free memory. `doing` starts the message."""
    count = sum(weight.numel() for weight in model.parameters())
    what = f"{doing} this {type(model).__name__} of {count:,} parameters"
    check_memory(copies * count * _FLOAT32_BYTES, what, "Free some, or use a smaller model or a larger machine.")


def build_on_meta_device(build: Callable[[], torch.nn.Module]) -> torch.nn.Module:
    """Call `build` on the meta device, for a model with shapes and no weights. Return an empty module if that fails."""
    with suppress(Exception), torch.device("meta"):
        return build()
    return torch.nn.Module()


def unmap_weights(model: torch.nn.Module) -> None:
    """Copy memory-mapped weights into memory. Each stays the same object, so patches and optimizers still hold it."""
    ranges = _list_mapped_ranges()
    mapped = [tensor for tensor in dict.fromkeys(_list_tensors(model)) if _is_mapped(tensor, ranges)]
    asked = f"Reading the weights of this {type(model).__name__}"
    check_memory(sum(tensor.nbytes for tensor in mapped), asked, "Free some, or use a larger machine.")
    copies: dict[tuple[object, ...], torch.Tensor] = {}
    for tensor in mapped:
        progress.report("reading the weights")
        # Two tensors on the same bytes are tied, and stay so.
        key = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        with torch.inference_mode(tensor.is_inference()):
            if key not in copies:
                copies[key] = tensor.detach().clone()
            tensor.data = copies[key]


def _list_tensors(model: torch.nn.Module) -> Iterator[torch.Tensor]:
    yield from model.parameters()
    yield from model.buffers()
    yield from (each for module in model.modules() for each in vars(module).values() if torch.is_tensor(each))


def _is_mapped(tensor: torch.Tensor, ranges: list[range] | None) -> bool:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not tensor.is_cpu or tensor.layout != torch.strided:
        return False
    # torch can resize only memory that it has allocated itself.
    if tensor.untyped_storage().resizable():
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
