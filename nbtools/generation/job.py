"""One prompt of `generate_many`, with the rules by which `generate` would continue it."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from nbtools.base.errors import explained
from nbtools.bundle.bundle import SourceFacts
from nbtools.generation.request import Request


class Job:
    def __init__(self, host: Any, request: Request, source: SourceFacts | None, label: str) -> None:
        self.request, self.label = request, label
        self.source = request.inputs[source.name][0] if source else None
        self.source_mask = request.inputs["attention_mask"][0] if source and source.is_masked else None
        # transformers prepares the call as ever, checks that it fits, and hands over where its own loop would start.
        with explained("Generation failed", "Check the settings that were passed."):
            prepared = host.generate(**request.arguments(), custom_generate=_handed_over)
        self._tokens, self._processors, self._criteria, self._samples = prepared

    @property
    def tokens(self) -> np.ndarray:
        """The prompt and what has been chosen since, as one row."""
        return np.asarray(self._tokens)

    def choose(self, logits: np.ndarray) -> bool:
        """Append the next token, and say whether it was the last."""
        scores = self._processors(self._tokens, torch.tensor(logits[None], dtype=torch.float32))
        token = torch.multinomial(scores.softmax(-1), 1) if self._samples else scores.argmax(-1, keepdim=True)
        self._tokens = torch.cat([self._tokens, token], dim=1)
        return bool(self._criteria(self._tokens, scores)[0])


def _handed_over(
    model: Any, input_ids: Any, logits_processor: Any, stopping_criteria: Any, generation_config: Any, **_: Any
) -> list[Any]:
    return [input_ids, logits_processor, stopping_criteria, generation_config.do_sample]
