"""Remember which states of a model have failed parity, so that a save can say so."""

from __future__ import annotations

import os
import pickle
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nbtools.base.paths import hash_file
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.storage.identity import hash_state
from nbtools.bundle.storage.manifest import FailedParity
from nbtools.parity.result import Parity

_DEFAULT_TEST = "default"
_OUTDATED = "Not measured since the graphs last changed. Before that:"
_PRIVATE_INPUTS = "inputs or settings that were passed in and are not recorded"
_NO_BUDGET_EXCUSES = ("broken", "different search")
_OWN_REFERENCE, _UNKNOWN_REFERENCE = "<own>", "<unknown>"


@dataclass(frozen=True)
class ParityCall:
    """The arguments of one parity check. They are never saved, since even a digest of a prompt reveals something."""

    test: str | None
    """Equal for calls with equal inputs and settings; `None` where that cannot be told."""
    reference: str
    is_private: bool
    """Whether the verdict may quote the user's data."""

    @classmethod
    def of(cls, inputs: Any, reference: Any, keywords: Mapping[str, Any]) -> ParityCall:
        is_private = inputs is not None or not all(isinstance(value, int | float) for value in keywords.values())
        if reference is None:
            name = _OWN_REFERENCE
        else:
            name = os.fspath(reference) if isinstance(reference, str | os.PathLike) else f"object {id(reference)}"
        return cls(_hash_arguments(inputs, keywords), name, is_private)


@dataclass(frozen=True)
class _Failure:
    """A failed parity check, and the call that found it."""

    record: FailedParity
    call: ParityCall


class VerdictLog:
    """The failed parity checks of a session. States are keyed by digest, so that the log keeps no weights alive.

    A failure holds for its state and for those that follow from it. Only a pass on the same inputs clears it: on a
    later state, which has then fixed the fault, or against another reference, which puts the fault on the reference.
    """

    def __init__(self) -> None:
        self._failures: list[_Failure] = []
        self._passes: set[tuple[str, str, ParityCall]] = set()
        self._measurements: dict[int, tuple[weakref.ref[Bundle], str]] = {}

    def add_measurement(self, bundle: Bundle, description: str) -> None:
        """Keep the latest parity of a state, for as long as the state exists."""
        self._measurements[id(bundle)] = weakref.ref(bundle), description

    def describe_last_parity(self, history: Sequence[Bundle]) -> str | None:
        """Describe the parity of the latest state of `history` that has had one, and say if steps have followed."""
        for later_steps, bundle in enumerate(reversed(history)):
            state, description = self._measurements.get(id(bundle), (None, ""))
            if state is not None and state() is bundle:
                return mark_outdated(description) if later_steps else description
        return None

    def add_failure(self, bundle: Bundle, parity: Parity, call: ParityCall) -> None:
        # A folder holds no path of this machine.
        is_private = call.is_private or call.reference in parity.verdict
        record = FailedParity(
            finding=parity.finding,
            verdict=_summarize(parity) if is_private else parity.verdict,
            state=hash_state(bundle),
            default_inputs=call.test == _DEFAULT_TEST,
            given_reference=call.reference != _OWN_REFERENCE,
        )
        self._add(_Failure(record, call))

    def add_pass(self, bundle: Bundle, parity: Parity, call: ParityCall) -> None:
        """Record a pass of the whole history. A step that matches the state before it does not count."""
        # Hashing reads all the weights, which a session with no failure is spared.
        if self._failures and call.test is not None:
            self._passes.add((hash_state(bundle), parity.finding, call))

    def add_saved(self, records: Iterable[FailedParity], is_export: bool) -> None:
        """Add a folder's recorded failures. A file from another tool has lost what it was compared with."""
        known = [failure.record for failure in self._failures]
        for record in records:
            # The session knows more about a failure that it saved itself.
            if any(
                each.verdict == record.verdict and (record.inherited or each.state == record.state) for each in known
            ):
                continue
            test = _DEFAULT_TEST if record.default_inputs and is_export else None
            reference = _UNKNOWN_REFERENCE if record.given_reference else _OWN_REFERENCE
            self._add(_Failure(record, ParityCall(test, reference, is_private=False)))

    def find_failures(self, history: Sequence[Bundle]) -> list[FailedParity]:
        """Find the failures that hold for the last state of `history`."""
        if not self._failures:
            return []
        states, is_export = list(map(hash_state, history)), history[0].spec.is_exported
        found = [
            replace(failure.record, state=states[-1], inherited=failure.record.inherited or state != states[-1])
            for failure in self._failures
            if (state := failure.record.state) in states and not self._is_refuted(failure, states, is_export)
        ]
        return list(dict.fromkeys(found))

    def _add(self, failure: _Failure) -> None:
        if failure not in self._failures:
            self._failures.append(failure)

    def _is_refuted(self, failure: _Failure, states: list[str], is_export: bool) -> bool:
        failed = failure.record.state
        last_seen = max(index for index, state in enumerate(states) if state == failed)
        later = states[last_seen + (not failure.record.inherited) :]
        for state, finding, call in self._passes:
            if call.test != failure.call.test:
                continue
            is_same_reference = call.reference == failure.call.reference
            is_as_strict = finding != "within budget" or failure.record.finding not in _NO_BUDGET_EXCUSES
            # A file from another tool has no model of its own, and would pass against a copy of itself.
            if state in later and is_as_strict and (is_export or is_same_reference):
                return True
            if state == failed and is_export and failure.record.given_reference and not is_same_reference:
                return True
        return False


def _hash_arguments(inputs: Any, keywords: Mapping[str, Any]) -> str | None:
    if inputs is None and not keywords:
        return _DEFAULT_TEST
    try:
        return hash_file(pickle.dumps((inputs, sorted(keywords.items()))))
    except Exception:
        # A generator, a lambda or an open file: each refuses in its own way.
        return None


def describe_measurement(parity: Parity, call: ParityCall, has_pytorch_model: bool) -> str:
    """Describe a parity for the model card, which may be published."""
    own = "PyTorch" if has_pytorch_model else "the graph before the steps"
    reference = own if call.reference == _OWN_REFERENCE else "a reference that was passed in"
    inputs = _PRIVATE_INPUTS if call.is_private else "the built-in samples"
    return _add_figures(
        f"{'Passed' if parity.ok else 'Failed'} ({parity.finding}) against {reference}, on {inputs}", parity
    )


def mark_outdated(description: str) -> str:
    return description if description.startswith(_OUTDATED) else f"{_OUTDATED} {description}"


def _summarize(parity: Parity) -> str:
    """Give the verdict's figures without its text, which quotes the user's tokens."""
    return _add_figures(f"{parity.finding.capitalize()}, on {_PRIVATE_INPUTS}", parity)


def _add_figures(finding: str, parity: Parity) -> str:
    figures = [f"the largest error is {parity.max_error:.2g}"] if parity.traces or parity.outputs else []
    if parity.kl is not None:
        figures.append(f"the KL is {parity.kl:.2g}")
    return f"{finding}: {' and '.join(figures)}." if figures else f"{finding}."
