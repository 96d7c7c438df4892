"""Decides whether a parity check passes a command, and prints why.

ONNX Runtime's search operators have known differences from transformers. If only the search differs, a control run in
which none of them applies tells such a difference from a wrong graph.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from nbtools.parity.result import Parity
from nbtools.session.session import Session
from nbtools.surgery import generation_op
from nbtools.surgery.in_graph.assembly import read_generation_config
from nbtools.surgery.in_graph.search_op.plan import OperatorPlan

# The control run switches these off, and so would not notice a reference model that has other values for them.
_DISABLED_IN_CONTROL_RUN = ("repetition_penalty", "length_penalty", "early_stopping")


def check_parity(session: Session, reference: str | None = None, max_kl: float | None = None) -> bool:
    """Run parity on the default inputs, print the result, and tell whether it passes."""
    parity = session.parity(reference=reference, **({} if max_kl is None else {"max_kl": max_kl}))
    print(parity)
    return is_acceptable(session, parity)


def is_acceptable(session: Session, parity: Parity, prompts: Any = None, **settings: Any) -> bool:
    """Tell whether `parity` passed, or shows only a known difference. It ran with `prompts` and `settings`."""
    search = session.bundle.search
    if parity.finding != "different search" or search is None or search.step.surgery != generation_op.name:
        return parity.ok
    is_known, explanation = _explain_difference(session, parity, prompts, settings)
    print(explanation)
    return is_known


def _explain_difference(session: Session, parity: Parity, prompts: Any, settings: dict[str, Any]) -> tuple[bool, str]:
    """Tell whether the difference is a known one of the operator, and say why."""
    bundle = session.bundle
    assert bundle.search is not None and parity.test_case is not None
    plan = OperatorPlan.from_single_file(bundle)
    model = parity.test_case.model
    overridden = {*bundle.search.settings, *settings}
    for name in _DISABLED_IN_CONTROL_RUN:
        if name not in overridden and read_generation_config(bundle).get(name) != getattr(
            model.generation_config, name
        ):
            return False, f"No known difference explains that: the reference has another {name}."
    if plan.vocab_size < plan.spec.vocab_size:
        return True, "That is a known difference: PyTorch also weighs the tokens beyond vocab_size."
    control_settings = {**settings, "repetition_penalty": 1.0}
    if plan.settings.num_beams > 1:
        control_settings["length_penalty"] = 0.0
    # Stopping early on the very last step would lose the beams that have not ended.
    control = session.preview(generation_op(**{**bundle.search.step.parameters, "early_stopping": False}))
    for prompt in _split_batch(session.task.build_default_inputs(bundle) if prompts is None else prompts):
        if not (result := control.parity(prompt, reference=model, **control_settings)).ok:
            return False, f"No known difference explains that. With one prompt and no penalty: {result.verdict}"
    return True, "That is a known difference of the operator. With one prompt and no penalty, the graph matches."


def _split_batch(batch: Any) -> Iterator[Any]:
    """Split a list of prompts, or a mapping of arrays, into single prompts."""
    if isinstance(batch, Mapping):
        for rows in zip(*batch.values(), strict=True):
            yield {name: row[None] for name, row in zip(batch, rows, strict=True)}
    else:
        yield from batch
