"""Estimate the memory and the disk for a model's whole job: export, optimize, parity, quantize, parity and save.

docs/benchmarks.md has the measurements behind it.
"""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from pathlib import Path

import torch

from nbtools.base import memory
from nbtools.base.mapped_arrays import DISK_ADVICE, check_disk, find_temporary_folder, free_disk
from nbtools.base.wording import format_bytes
from nbtools.conversion.mapped_weights import count_parameters, describe_model
from nbtools.data.cases import LONG_TEXT

_FLOAT32_BYTES = 4
# These are in float32 copies of the weights. ONNX Runtime prepacks the 8-bit matrices, with scales and sums in float32.
_QUANTIZED_IN_MEMORY = 0.55
# The graphs, the packed queries, keys and values, and the 8-bit weights.
_GRAPHS_ON_DISK = 1.6
# Parity holds one side's logits of its long test case at a time, and the activations that lead to them.
_COPIES_OF_LOGITS = 2
# The system needs some of the free memory for itself, and for the files that are being written.
_USABLE_PAGE_CACHE = 0.8
_JOB = "export, optimize, parity, quantize and save"


class LargeModelWarning(UserWarning):
    """A model can be exported and quantized here, but is too large to generate in float32."""


@dataclass(frozen=True)
class JobEstimate:
    """What a model needs, beside what was free when it was estimated. All sizes are in bytes."""

    model: str
    """Its class and size, in words."""
    parameters: int
    largest_weight: int
    logits: int
    is_loaded: bool
    """Whether the PyTorch model has its weights already, which then need no more room."""
    is_users: bool
    """Whether it is the user's own object, whose weights stay where they are."""
    folder: Path | None
    """Where the temporary files go. With `None` the weights stay in memory."""
    free_memory: int
    free_disk: int

    @property
    def weights(self) -> int:
        return _FLOAT32_BYTES * self.parameters

    @property
    def shares_matrices(self) -> bool:
        """Whether PyTorch should read the graphs' transposed matrices, since there is no room for its own beside them.

        Two copies that do not fit in the page cache would be read from the disk for every test case.
        """
        separate = self.weights * (_GRAPHS_ON_DISK + (not self.is_loaded)) + self.largest_weight
        is_tight = 2 * self.weights > _USABLE_PAGE_CACHE * self.free_memory or separate > self.free_disk
        return is_tight and not self.is_users

    @property
    def disk(self) -> float:
        """The most that the temporary files take at a time, with those of a model that is loaded already."""
        return self.weights * (_GRAPHS_ON_DISK + (not self.shares_matrices and not self.is_users)) + self.largest_weight

    @property
    def memory(self) -> float:
        """The peak of the memory that the system cannot drop, on top of what the process has."""
        stored = 0 if self.folder else self.weights * (_GRAPHS_ON_DISK + (not self.is_loaded))
        passing = max(self.largest_weight, _COPIES_OF_LOGITS * self.logits)
        return stored + _QUANTIZED_IN_MEMORY * self.weights + passing

    @property
    def memory_to_run(self) -> float:
        """The same for `generate` or `run` in float32, for which ONNX Runtime prepacks every matrix."""
        return self.weights + self.largest_weight + (0 if self.folder else self.memory)

    def check(self) -> None:
        """Raise unless the whole job fits."""
        what = f"Exporting {self.model}, with the later steps (optimize, parity, quantize and save),"
        remedy = "Free some, or use a larger machine." if self.folder else "Set TMPDIR to a folder on a disk."
        memory.check_memory(self.memory, what, f"{self._describe_what_fits()} {remedy}")
        if self.folder:
            further = self.disk - (self.weights if self.is_loaded and not self.is_users else 0)
            check_disk(further, what, self.folder, f"{self._describe_what_fits()} {DISK_ADVICE}")
            memory.check_address_space(self.memory + further, what)

    def warn_if_too_large_to_run(self) -> None:
        if self.memory_to_run > max(memory.LITTLE, self.free_memory):
            message = (
                f"There is room to export {self.model}, and to optimize, compare, quantize and save it. Running it in "
                f"float32 needs about {format_bytes(self.memory_to_run)} of memory, and "
                f"{format_bytes(self.free_memory)} is free, so quantize it before you call generate or run."
            )
            warnings.warn(message, LargeModelWarning, stacklevel=1)

    def summarize(self) -> str:
        disk = f" and {format_bytes(self.disk)} of disk" if self.folder else ""
        return f"about {format_bytes(self.memory)} of memory{disk} to {_JOB}"

    def tabulate(self) -> list[tuple[str, str]]:
        """List the estimate as rows of a label and a text."""
        free, job, running = map(format_bytes, (self.free_memory, self.memory, self.memory_to_run))
        rows = [("Memory", f"about {job} to {_JOB}, and {running} to run in float32; {free} is free")]
        if self.folder:
            disk = f"about {format_bytes(self.disk)} in {self.folder}; {format_bytes(self.free_disk)} is free"
            rows.append(("Temporary files", disk))
        return [*rows, ("What fits", self._describe_what_fits())]

    def _describe_what_fits(self) -> str:
        fraction = self.free_memory / max(self.memory, 1)
        if self.folder:
            fraction = min(fraction, self.free_disk / max(_GRAPHS_ON_DISK * self.weights + self.largest_weight, 1))
        count = fraction * self.parameters
        size = f"{count / 1e9:.1f} billion" if count >= 1e9 else f"{count / 1e6:.0f} million"
        return f"A model like this one fits here with up to about {size} parameters."


def estimate_job(model: torch.nn.Module, is_loaded: bool, is_users: bool = False) -> JobEstimate:
    """Estimate the job for `model`, which may be on the meta device."""
    folder = find_temporary_folder()
    largest = max((weight.numel() for weight in model.parameters()), default=0)
    return JobEstimate(
        model=describe_model(model),
        parameters=count_parameters(model),
        largest_weight=_FLOAT32_BYTES * largest,
        logits=_FLOAT32_BYTES * LONG_TEXT * _count_logits(model),
        is_loaded=is_loaded,
        is_users=is_users,
        folder=folder,
        free_memory=memory.free_memory(),
        free_disk=free_disk(folder) if folder else 0,
    )


def _count_logits(model: torch.nn.Module) -> int:
    """Count the logits for one token. A model with no language model head has none to speak of."""
    try:
        return int(model.get_output_embeddings().out_features)
    except (AttributeError, NotImplementedError):
        return 0
