"""What transformers finds when it fills a model from a checkpoint, as an error or a note in place of its table."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from nbtools.base.errors import Error
from nbtools.conversion.quiet import NO_BARS
from nbtools.patching import Patch, applied

# Weights that a checkpoint may lack: many encoders are built with a pooler that nothing reads, and the other is the
# stand-in for masked frames in training.
_UNUSED = (".pooler.", "masked_spec_embed")


@contextmanager
def checked_weights(name: str) -> Iterator[list[str]]:
    """Judge each model that is loaded inside the block. Afterwards the list holds the notes on them."""
    reports: list[tuple[Any, Any]] = []
    notes: list[str] = []

    def keep(model: Any, loading_info: Any, **_: Any) -> None:
        reports.append((model, loading_info))

    with applied([NO_BARS, Patch("transformers.modeling_utils.log_state_dict_report", keep, "It is judged here.")]):
        yield notes
    for model, report in reports:
        _refuse_misfits(name, report)
        _refuse_gaps(name, model, report)
        if extra := sorted(report.unexpected_keys):
            notes.append(f"{type(model).__name__} does not use the checkpoint's {extra[0]} ({len(extra)} in all).")


def _refuse_misfits(name: str, report: Any) -> None:
    faults = [
        *(
            f"{key} is {list(found)} there, where the config makes it {list(wanted)}"
            for key, found, wanted in sorted(report.mismatched_keys)
        ),
        *(f"{key} cannot be made from them" for key in report.conversion_errors),
        *report.error_msgs,
    ]
    if faults:
        raise Error(
            f"The weights of {name} do not fit its config: {faults[0]} ({len(faults)} in all). "
            "Use the config.json that was saved with them."
        )


def _refuse_gaps(name: str, model: Any, report: Any) -> None:
    missing = sorted(key for key in report.missing_keys if not any(each in key for each in _UNUSED))
    if missing and all(key.startswith("pooler.") for key in missing):
        # A bare encoder that was trained without one. Its other outputs are sound.
        model.pooler = None
    elif missing:
        raise Error(
            f"{name} has no weights for {missing[0]} ({len(missing)} in all), so {type(model).__name__} would run "
            "on random ones. Choose a checkpoint that was trained for this task."
        )
