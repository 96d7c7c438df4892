"""The patches with which EnCodec's decoder traces at any length."""

from __future__ import annotations

from typing import Any

import torch

from nbtools.patching import Patch

# PyTorch stacks its gates as input, forget, cell, output, and ONNX as input, output, forget, cell.
_GATES = (0, 3, 1, 2)


def patches(model: torch.nn.Module) -> list[Patch]:
    """List the patches for EnCodec's convolutions and its LSTM."""
    module = "transformers.models.encodec.modeling_encodec"
    return [
        Patch(
            f"{module}.EncodecConv1d.forward",
            _convolve_with_padding,
            "The padding is computed from tensors, and a short input takes a Python branch. A trace follows neither.",
            name="plain_padding",
        ),
        Patch(
            f"{module}.EncodecLSTM.forward",
            _run_lstm,
            "PyTorch's LSTM freezes the length that it was traced at. ONNX has an LSTM that takes any.",
            name="onnx_lstm",
        ),
    ]


def _convolve_with_padding(self: Any, hidden_states: torch.Tensor) -> torch.Tensor:
    """Pad by fixed amounts and convolve. That suits the decoder's convolutions, which all have a stride of 1."""
    total = (self.conv.kernel_size[0] - 1) * self.conv.dilation[0]
    right = 0 if self.causal else total // 2
    hidden_states = self.conv(_pad(hidden_states, total - right, right, self.pad_mode) if total else hidden_states)
    return self.norm(hidden_states) if self.norm_type == "time_group_norm" else hidden_states


def _pad(states: torch.Tensor, left: int, right: int, mode: str) -> torch.Tensor:
    pad, length = torch.nn.functional.pad, states.shape[-1]
    if mode != "reflect":
        return pad(states, (left, right), mode)
    # A reflection needs more entries than it adds, so zeros stand in for those that a short input lacks.
    lengthened = pad(states, (0, torch.sym_max(0, left + 1 - length)))
    return pad(lengthened, (left, right), mode).narrow(-1, 0, left + length + right)


def _run_lstm(self: Any, hidden_states: torch.Tensor) -> torch.Tensor:
    states = residual = hidden_states.permute(2, 0, 1)
    if torch.compiler.is_exporting():
        for weights in self.lstm.all_weights:
            states = _emit_lstm_node(states, *map(_reorder_gates, weights))
    else:
        states = self.lstm(states)[0]
    return (states + residual).permute(1, 2, 0)


def _reorder_gates(weight: torch.Tensor) -> torch.Tensor:
    return weight.unflatten(0, (4, -1)).index_select(0, torch.tensor(_GATES)).flatten(0, 1)[None]


def _emit_lstm_node(states: Any, input_weight: Any, state_weight: Any, *biases: Any) -> Any:
    (length, rows, _), width = states.shape, state_weight.shape[-1]
    inputs = states, input_weight, state_weight, torch.cat(biases, dim=1)
    shape = length, 1, rows, width
    return torch.onnx.ops.symbolic("::LSTM", inputs, {"hidden_size": width}, dtype=states.dtype, shape=shape).squeeze(1)
