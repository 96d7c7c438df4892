"""Tells a stated difference of ONNX Runtime's search operators from a fault, by a run in which none applies."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from nbtools.parity.result import Parity
from nbtools.session.session import Session
from nbtools.surgery.in_graph import saved_settings
from nbtools.surgery.in_graph.search_op import generation_op
from nbtools.surgery.in_graph.search_op.running import plan_of

_SET_ASIDE = ("repetition_penalty", "length_penalty", "early_stopping")


def is_open_to_excuse(session: Session, parity: Parity) -> bool:
    """Whether the logits are right, and the search that differs is an operator's."""
    search = session.bundle.search
    return parity.finding == "different search" and search is not None and search.step.surgery == generation_op.name


def account_for(session: Session, parity: Parity, prompts: Any = None, **settings: Any) -> tuple[bool, str]:
    """Whether the graph is right all the same, and why. `prompts` and `settings` are those that `parity` ran with."""
    bundle, plan = session.bundle, plan_of(session.bundle)
    assert bundle.search is not None and parity.test_case is not None
    model, given = parity.test_case.model, {*bundle.search.settings, *settings}
    for name in (name for name in _SET_ASIDE if name not in given):
        if saved_settings(bundle).get(name) != getattr(model.generation_config, name):
            return False, f"No known difference explains that: the reference has another {name}."
    if plan.vocab_size < plan.spec.vocab_size:
        return True, "That is a known difference: PyTorch also weighs the tokens beyond vocab_size."
    plain = {**settings, "repetition_penalty": 1.0} | ({"length_penalty": 0.0} if plan.settings.num_beams > 1 else {})
    # Stopping early on the very last step would lose the beams that have not ended.
    patient = session.preview(generation_op(**{**bundle.search.step.parameters, "early_stopping": False}))
    for row in _one_by_one(session.task.build_default_inputs(bundle) if prompts is None else prompts):
        if not (control := patient.parity(row, reference=model, **plain)).ok:
            return False, f"No known difference explains that. With one prompt and no penalty: {control.verdict}"
    return True, "That is a known difference of the operator. With one prompt and no penalty, the graph matches."


def _one_by_one(batch: Any) -> Iterator[Any]:
    if isinstance(batch, Mapping):
        for rows in zip(*batch.values(), strict=True):
            yield {name: row[None] for name, row in zip(batch, rows, strict=True)}
    else:
        yield from batch
