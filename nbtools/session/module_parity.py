"""Parity after `extract`, which needs the whole model for the module's inputs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from nbtools.base import progress
from nbtools.base.errors import Error
from nbtools.bundle.bundle import Bundle
from nbtools.parity import cutting
from nbtools.parity.result import Parity
from nbtools.runtime.engine import Engine
from nbtools.surgery.extract import STATE

if TYPE_CHECKING:
    from nbtools.session.workspace import Workspace


def module_parity(
    workspace: Workspace, bundle: Bundle, inputs: Any, reference: Any, keywords: dict[str, Any]
) -> Parity:
    """The inputs are those of the whole model or, for a module with one input, `hidden_states=`."""
    assert bundle.cutting is not None
    whole, engine = bundle.cutting.whole, Engine(bundle, workspace.placement)
    given = {**(inputs if isinstance(inputs, Mapping) else {}), **keywords}
    with progress.task("Parity"):
        if whole.text is None and whole.forward is None:
            if reference is not None or not isinstance(inputs, Mapping | None):
                raise Error("This module came from a plain file. Pass only arrays, by that file's input names.")
            return cutting.compare(engine, bundle.cutting, None, given)
        if STATE in given:
            return cutting.compare_alone(engine, bundle.cutting, workspace.pytorch(reference), given)
        trial: Any = workspace.parity(whole, whole, inputs, reference, keywords).trial
        return cutting.compare(engine, bundle.cutting, trial.in_one_pass() if whole.text else trial, {})
