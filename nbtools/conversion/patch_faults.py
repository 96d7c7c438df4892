"""Find out whether a patch is why a stage of the export failed: one that is off, or one of the user's own.

Nothing is guessed. The export is run again up to that stage, with the patch switched the other way.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from nbtools.base.errors import Error
from nbtools.conversion.tracing.capture import PATCH_ADVICE
from nbtools.graph.exporter_metadata import portable_path
from nbtools.patching import Patch, PatchSet

PassesWith = Callable[[Sequence[Patch]], bool]
"""Tells whether the failed stage passes with exactly these patches."""


class PatchFault(Error):
    """A patch is known to be the cause of a failure. No fallback would help."""


def strip_patch_advice(error: Error) -> str:
    """Return what `error` found, without the general advice on patches."""
    return str(error).removesuffix(PATCH_ADVICE).strip()


def blame_patch(patch: Patch, proof: str, error: Error) -> PatchFault:
    """Build the error for a wrong patch. `proof` says how that is known."""
    return PatchFault(
        f"The cause is the patch {patch.name!r}: {proof}. {strip_patch_advice(error)} "
        f"Fix the patch, or switch it off with patches.disable({patch.name!r}) of nb.stepwise."
    )


def explain_by_patches(error: Error, patches: PatchSet, suspects: Sequence[Patch], passes_with: PassesWith) -> Error:
    """Return an error that names the patch behind `error`, or `error` itself if there is none.

    Args:
        error: The failure of a stage.
        patches: The export's patches.
        suspects: Those of the enabled patches that may be wrong.
        passes_with: Runs the export again, up to the failed stage.
    """
    enabled = patches.enabled
    disabled = [patch for patch in patches if patch not in enabled]
    if needed := _find_needed(disabled, lambda added: passes_with([*enabled, *added])):
        causes = " ".join(f"The patch {each.name!r} is off, and this model needs it. {each.reason}" for each in needed)
        calls = " and ".join(f"patches.enable({each.name!r})" for each in needed)
        them = "them" if needed[1:] else "it"
        return PatchFault(f"{causes} Without {them}: {strip_patch_advice(error)} Switch {them} on with {calls}.")
    for patch in suspects:
        if passes_with([each for each in enabled if each is not patch]):
            return blame_patch(patch, "without it, this stage passes", error)
    # A model may need a patch, and so fail both with this one and without.
    if failing := next((each for each in suspects if _has_line_in(str(error), each)), None):
        return blame_patch(failing, "the line that fails is its own", error)
    return error


def _find_needed(disabled: Sequence[Patch], passes_with: PassesWith) -> list[Patch]:
    """Find the fewest of the `disabled` patches that make the stage pass. Return none if they cannot."""
    if alone := next((patch for patch in disabled if passes_with([patch])), None):
        return [alone]
    if len(disabled) < 2 or not passes_with(disabled):
        return []
    needed = list(disabled)
    for patch in disabled:
        others = [each for each in needed if each is not patch]
        if len(others) > 1 and passes_with(others):
            needed = others
    return needed


def _has_line_in(message: str, patch: Patch) -> bool:
    """Check whether the source location in `message` is a line of the patch's replacement."""
    if (code := getattr(patch.replacement, "__code__", None)) is None:
        return False
    file = portable_path(code.co_filename)
    return any(f"({file}:{line}: " in message for _, _, line in code.co_lines())
