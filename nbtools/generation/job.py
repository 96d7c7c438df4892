"""One prompt of `generate_many`, with the rules by which `generate` would continue it."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from nbtools.base.errors import explained
from nbtools.bundle.bundle import TextFacts
from nbtools.generation.lean.rules import Rules, chosen
from nbtools.generation.request import Request


class Job:
    def __init__(self, host: Any, request: Request, facts: TextFacts, label: str) -> None:
        self.request, self.label, source = request, label, facts.source
        self.source = request.inputs[source.name][0] if source else None
        self.source_mask = request.inputs["attention_mask"][0] if source and source.is_masked else None
        # transformers prepares the call as ever, checks that it fits, and hands over where its own loop would start.
        with explained("Generation failed", "Check the settings that were passed."):
            prepared = host.generate(**request.arguments(), custom_generate=_handed_over)
        prompt, processors, self._criteria, self._samples = prepared
        self._rules = Rules(processors, self._criteria, facts.vocab_size)
        self.tokens: np.ndarray = prompt.numpy()
        """The prompt and what has been chosen since, as one row."""

    def choose(self, logits: np.ndarray) -> bool:
        """Append the next token, and say whether it was the last."""
        scores = self._rules.scored(self.tokens, logits[None].astype(np.float32, copy=False))
        token = chosen(scores, self._samples)
        self.tokens = np.hstack([self.tokens, token[None]])
        if self._rules.are_plain:
            return bool(self._rules.ends(token, self.tokens.size)[0])
        return bool(self._criteria(torch.tensor(self.tokens), torch.tensor(scores))[0])


def _handed_over(
    model: Any, input_ids: Any, logits_processor: Any, stopping_criteria: Any, generation_config: Any, **_: Any
) -> list[Any]:
    return [input_ids, logits_processor, stopping_criteria, generation_config.do_sample]
