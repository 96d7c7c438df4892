"""What transformers finds when it fills a model from a checkpoint, as an error or a note in place of its table."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from nbtools.base.errors import Error
from nbtools.conversion.loading.dummy_inputs import make_dummy_inputs, try_forward
from nbtools.conversion.quiet import NO_BARS
from nbtools.patching import Patch, apply_patches

# Weights that a checkpoint may lack if they reach no output: many encoders are built with a pooler that nothing reads,
# and the other is the stand-in for masked frames in training.
_POOLER, _FOR_TRAINING = ".pooler.", "masked_spec_embed"


@contextmanager
def checked_weights(name: str, from_adapter: Collection[str] = ()) -> Iterator[list[str]]:
    """Judge each model that is loaded inside the block. Afterwards the list holds the notes on them.

    `from_adapter` names the weights that an adapter is going to replace.
    """
    reports: list[tuple[Any, Any]] = []
    notes: list[str] = []

    def keep(model: Any, loading_info: Any, **_: Any) -> None:
        reports.append((model, loading_info))

    with apply_patches(
        [NO_BARS, Patch("transformers.modeling_utils.log_state_dict_report", keep, "It is judged here.")]
    ):
        yield notes
    # An adapter that lies beside the weights has a report of its own, and has filled its head by now.
    for model, report in reports:
        _refuse_misfits(name, report, from_adapter)
        missing = sorted(set(report.missing_keys) - {*from_adapter, *_list_replaced(model)})
        notes += _settle_missing(name, model, missing)
        if extra := sorted(report.unexpected_keys):
            notes.append(f"{type(model).__name__} does not use the checkpoint's {_name_each_module(extra)}.")


def _list_replaced(model: Any) -> list[str]:
    """The weights for which an adapter holds whole copies."""
    return [name.replace(".original_module.", ".") for name in model.state_dict() if ".original_module." in name]


def _name_each_module(keys: list[str]) -> str:
    firsts = {tuple(key.split(".")[:-1][:2]): key for key in reversed(keys)}
    return f"{', '.join(sorted(firsts.values()))} ({len(keys)} in all)"


def _refuse_misfits(name: str, report: Any, from_adapter: Collection[str]) -> None:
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


def _settle_missing(name: str, model: Any, missing: list[str]) -> list[str]:
    """Refuse unless the missing weights reach no output. Returns a note on an output that goes with them."""
    missing = [key for key in missing if _FOR_TRAINING not in key]
    if missing and model.base_model is model and all(key.startswith("pooler.") for key in missing):
        # A bare encoder that was trained without one. Its other outputs are sound.
        model.pooler = None
        return [f"The checkpoint has no weights for the pooler, so {type(model).__name__} gives no pooler_output."]
    needed = [key for key in missing if _POOLER not in key]
    if needed or (missing and _reaches_an_output(model, missing)):
        needed = needed or missing
        raise Error(
            f"{name} has no weights for {needed[0]} ({len(needed)} in all), so {type(model).__name__} would run "
            "on random ones. Choose a checkpoint that was trained for this task, or the task that it was trained for."
        )
    return []


def _reaches_an_output(model: Any, keys: list[str]) -> bool:
    """Found by filling them with NaN. They are zeros afterwards, the same on every load."""
    weights = [each for key, each in model.state_dict().items() if key.replace(".base_layer.", ".") in keys]
    for weight in weights:
        weight.fill_(np.nan)
    outputs = try_forward(model, make_dummy_inputs(model))
    for weight in weights:
        weight.zero_()
    return not outputs or any(np.isnan(each).any() for each in outputs.values())
