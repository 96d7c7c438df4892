"""The patch for rotary embeddings that are computed with complex numbers, as in Llama 4 and DeepSeek-V2."""

from __future__ import annotations

import inspect
import sys
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch

from nbtools.patching import Patch

_REASON = "ONNX has no complex arithmetic. The patch rotates with the real and imaginary parts as two tensors."


@dataclass(frozen=True)
class _Complex:
    """Stands in for a complex tensor, as far as a rotation needs: products, indexing and a few methods."""

    real: torch.Tensor
    imag: torch.Tensor

    def __mul__(self, other: Any) -> _Complex:
        if not isinstance(other, _Complex) and not (torch.is_tensor(other) and other.is_complex()):
            return _Complex(self.real * other, self.imag * other)
        return _Complex(
            self.real * other.real - self.imag * other.imag, self.real * other.imag + self.imag * other.real
        )

    __rmul__ = __mul__

    def __getitem__(self, index: Any) -> _Complex:
        return _Complex(self.real[index], self.imag[index])

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "ndim", "device"):
            return getattr(self.real, name)
        if name not in ("to", "unsqueeze", "view", "reshape", "expand", "transpose"):
            raise AttributeError(f"The patch complex_rotation does not support {name} on a complex tensor.")
        return lambda *args, **kwargs: _Complex(
            *(getattr(part, name)(*args, **kwargs) for part in (self.real, self.imag))
        )


class _RealTorch:
    """Reads like the module `torch`, but makes a `_Complex` where that would make a complex tensor."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def polar(self, magnitude: torch.Tensor, angle: torch.Tensor) -> _Complex:
        return _Complex(magnitude * angle.cos(), magnitude * angle.sin())

    def view_as_complex(self, pairs: torch.Tensor) -> _Complex:
        return _Complex(pairs[..., 0], pairs[..., 1])

    def view_as_real(self, number: _Complex) -> torch.Tensor:
        return torch.stack([number.real, number.imag], dim=-1)


def list_complex_rotation_patches(model: torch.nn.Module) -> list[Patch]:
    """List a patch for the model's source file, if one of its functions makes complex numbers out of pairs."""
    sources = dict.fromkeys(sys.modules.get(type(module).__module__) for module in model.modules())
    found = (source for source in sources if source and vars(source).get("torch") is torch and _uses_complex(source))
    patches = [Patch((source, "torch"), _RealTorch(), _REASON, name="complex_rotation") for source in found]
    for module in model.modules() if patches else ():
        # Llama 4's vision encoder keeps its frequencies in a complex buffer, which its module only hands out.
        for table in (each for each in module.buffers(recurse=False) if each.is_complex()):
            pair = _Complex(table.real.clone(), table.imag.clone())
            patches.append(Patch((module, "forward"), lambda *_, pair=pair: pair, _REASON, name="complex_frequencies"))
    return patches


def _uses_complex(source: ModuleType) -> bool:
    functions = (inspect.unwrap(each) for each in vars(source).values() if inspect.isfunction(each))
    return any("view_as_complex" in each.__code__.co_names for each in functions if inspect.isfunction(each))
