"""Turn transformers' report on missing, unused and misshapen weights into an error or notes, instead of a table."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from nbtools.base.errors import Error
from nbtools.compat.transformers_models import LOAD_REPORT_LOGGER
from nbtools.conversion.loading.dummy_inputs import make_dummy_inputs, try_forward
from nbtools.conversion.quiet import NO_BARS
from nbtools.patching import Patch, apply_patches

# Many encoders are built with a pooler that nothing reads, so a checkpoint may lack it.
_POOLER = ".pooler."
# The embedding of masked audio frames, which only training uses.
_FOR_TRAINING = "masked_spec_embed"


@contextmanager
def check_loaded_weights(name: str, from_adapter: Collection[str] = ()) -> Iterator[list[str]]:
    """Check the weights of each model that is loaded inside the block. Afterwards the yielded list holds the notes.

    `from_adapter` names the weights that an adapter is going to replace, which may be missing or have another shape.
    """
    reports: list[tuple[Any, Any]] = []
    notes: list[str] = []

    def keep(model: torch.nn.Module, loading_info: Any, **_: Any) -> None:
        reports.append((model, loading_info))

    with apply_patches([NO_BARS, Patch(LOAD_REPORT_LOGGER, keep, "The report becomes an error or notes.")]):
        yield notes
    # An adapter that lies beside the weights has a report of its own, and has filled its head by now.
    for model, report in reports:
        _refuse_mismatches(name, report, from_adapter)
        missing = sorted(set(report.missing_keys) - {*from_adapter, *_list_replaced(model)})
        notes += _check_missing(name, model, missing)
        if extra := sorted(report.unexpected_keys):
            notes.append(f"{type(model).__name__} does not use the checkpoint's {_summarize_keys(extra)}.")


def _list_replaced(model: torch.nn.Module) -> list[str]:
    """List the weights of which an adapter holds whole copies (peft's `modules_to_save`)."""
    return [name.replace(".original_module.", ".") for name in model.state_dict() if ".original_module." in name]


def _summarize_keys(keys: list[str]) -> str:
    """Summarize weight names for a message, with one example for each module."""
    firsts = {tuple(key.split(".")[:-1][:2]): key for key in reversed(keys)}
    return f"{', '.join(sorted(firsts.values()))} ({len(keys)} in all)"


def _refuse_mismatches(name: str, report: Any, from_adapter: Collection[str]) -> None:
    """Raise if a weight has the wrong shape, or could not be converted or loaded."""
    faults = [
        *(
            f"{key} is {list(found)} there, where the config makes it {list(wanted)}"
            for key, found, wanted in sorted(report.mismatched_keys)
            if key not in from_adapter
        ),
        *(f"{key} cannot be made from them" for key in report.conversion_errors),
        *report.error_msgs,
    ]
    if faults:
        raise Error(
            f"The weights of {name} do not fit its config: {faults[0]} ({len(faults)} in all). "
            "Use the config.json that was saved with them."
        )


def _check_missing(name: str, model: torch.nn.Module, missing: list[str]) -> list[str]:
    """Raise if a missing weight affects an output. A bare encoder only loses its pooler, with a note."""
    missing = [key for key in missing if _FOR_TRAINING not in key]
    if missing and model.base_model is model and all(key.startswith("pooler.") for key in missing):
        # A bare encoder that was trained without one. Its other outputs are valid.
        model.pooler = None
        return [f"The checkpoint has no weights for the pooler, so {type(model).__name__} gives no pooler_output."]
    needed = [key for key in missing if _POOLER not in key]
    if needed or (missing and _affects_an_output(model, missing)):
        needed = needed or missing
        raise Error(
            f"{name} has no weights for {needed[0]} ({len(needed)} in all), so {type(model).__name__} would run "
            "on random ones. Choose a checkpoint that was trained for this task, or the task that it was trained for."
        )
    return []


def _affects_an_output(model: torch.nn.Module, keys: list[str]) -> bool:
    """Check whether these weights affect an output, by filling them with NaN.

    They are left as zeros, so that every load gives the same model.
    """
    weights = [each for key, each in model.state_dict().items() if key.replace(".base_layer.", ".") in keys]
    for weight in weights:
        weight.fill_(np.nan)
    outputs = try_forward(model, make_dummy_inputs(model))
    for weight in weights:
        weight.zero_()
    return not outputs or any(np.isnan(each).any() for each in outputs.values())
