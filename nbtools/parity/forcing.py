"""Teacher forcing: both sides are fed the same tokens, so that their logits can be compared at every position."""

from __future__ import annotations

import inspect
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from nbtools.base import progress
from nbtools.base.errors import explained
from nbtools.bundle.bundle import TextFacts
from nbtools.bundle.roles import Role
from nbtools.generation.request import Request
from nbtools.parity.measurements import KL
from nbtools.patching import applied
from nbtools.patching.inference import inference_mode
from nbtools.runtime.decoding import Decoding, encode
from nbtools.runtime.engine import Engine
from nbtools.runtime.inputs import positions_from


@dataclass(frozen=True, eq=False)
class Forcing:
    """The `Trial` of a model that generates text."""

    tokens: np.ndarray
    mask: np.ndarray
    source: dict[str, np.ndarray]
    width: int
    """How many of the tokens the graph takes in one pass. Each later one is a cached step."""
    model: Any = None

    measure = KL

    @classmethod
    def of(cls, sequences: np.ndarray, request: Request, facts: TextFacts, model: Any = None) -> Forcing:
        """On what `request` generated. The last token is fed too, so that a cached step is always measured."""
        rows, width = len(sequences), request.prompt_width(sequences)
        inputs = {name: np.repeat(array, rows // len(array), axis=0) for name, array in request.inputs.items()}
        mask = np.ones_like(sequences)
        if (given := inputs.get("decoder_attention_mask" if facts.source else "attention_mask")) is not None:
            mask[:, width - given.shape[1] : width] = given
        source = {name: array for name, array in inputs.items() if facts.source and not name.startswith("decoder_")}
        end = -1 if facts.has_position_table and mask.sum(axis=1).max() > (facts.declared_positions or 0) else None
        return cls(sequences[:, :end], mask[:, :end], source, width, model)

    @property
    def masks(self) -> list[np.ndarray]:
        return [self.mask, *(array for name, array in self.source.items() if name == "attention_mask")]

    def in_one_pass(self) -> Forcing:
        return replace(self, width=self.tokens.shape[1])

    def expected(self) -> dict[str, np.ndarray]:
        """From one pass with no cache, so that the oracle shares nothing with the path under test."""
        prefix = "decoder_" if self.source else ""
        inputs = {**self.source, f"{prefix}input_ids": self.tokens, f"{prefix}attention_mask": self.mask}
        if f"{prefix}position_ids" in inspect.signature(self.model.forward).parameters:
            inputs[f"{prefix}position_ids"] = positions_from(self.mask)
        with (
            applied(inference_mode(self.model)),
            torch.no_grad(),
            explained("The reference cannot run", "Pass the model that this graph came from."),
        ):
            tensors = {name: torch.tensor(array) for name, array in inputs.items()}
            return {"logits": np.asarray(self.model(**tensors, use_cache=False, return_dict=True).logits)}

    def actual(self, engine: Engine) -> dict[str, np.ndarray]:
        """The prompt in one pass, then a token a step. Last-token logits leave out the prompt's start."""
        tokens, mask = self.tokens, self.mask
        decoding = Decoding(engine, encode(engine, *self.source.values()) if self.source else None)
        positions, pieces = positions_from(mask), []
        for end in range(self.width, tokens.shape[1] + 1):
            progress.report(f"teacher-forcing token {end}")
            new = slice(decoding.length, end)
            pieces.append(decoding.step(tokens[:, new], mask[:, :end], positions[:, new]))
        logits = np.concatenate(pieces, axis=1) if pieces[1:] else pieces[0]
        missing = tokens.shape[1] - logits.shape[1]
        if missing and not engine.bundle.named(engine.bundle.decoder, Role.LAST_LOGITS):
            # Any other graph owes logits for every token, and what it leaves out counts as wrong.
            logits = np.pad(logits, ((0, 0), (missing, 0), (0, 0)), constant_values=np.nan)
        return {"logits": logits}

    def harm(self, expected: dict[str, np.ndarray], actual: dict[str, np.ndarray]) -> float:
        """Blame calls this for every module, and PyTorch is several times quicker at it than NumPy."""
        is_real = self.mask[:, -actual["logits"].shape[1] :] == 1
        sides = (side["logits"][:, -is_real.shape[1] :][is_real] for side in (expected, actual))
        log_p, log_q = (torch.from_numpy(logits).log_softmax(-1, dtype=torch.float64) for logits in sides)
        kl = float(torch.where(log_p.isneginf(), 0, log_p.exp() * (log_p - log_q)).sum(-1).mean())
        return np.inf if np.isnan(kl) else max(kl, 0.0)
