"""One forward pass through the parts of a model that does not generate text, each feeding the next by name."""

from __future__ import annotations

from nbtools.base.errors import Error
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.forward import ForwardFacts
from nbtools.graph.values import name_of, required_inputs
from nbtools.runtime.engine import Engine
from nbtools.runtime.feeding import Arrays, sizes_of, with_defaults
from nbtools.runtime.padding import cropped, padded


def run_chain(engine: Engine, facts: ForwardFacts, arrays: Arrays) -> Arrays:
    """Runs the parts that the inputs suffice for, so that one tower of several can be used alone.

    `arrays` have been checked. Where shapes are fixed they are padded, whether or not that changes the result.
    """
    bundle, known = engine.bundle, with_defaults(facts, arrays)
    parts = _runnable(bundle, facts, set(arrays), set(known))
    known, results = padded(facts, known), Arrays()
    for part in parts:
        taken = _inputs(bundle, part)
        made = engine.runner(part).run({name: known[name] for name in taken})
        results = {name: array for name, array in results.items() if name in facts.outputs or name not in taken} | made
        known |= made
    return cropped(facts, results, sizes_of(facts, arrays))


def _runnable(bundle: Bundle, facts: ForwardFacts, given: set[str], known: set[str]) -> list[str]:
    parts, unused = [], set(given)
    for part in bundle:
        taken, made = set(_inputs(bundle, part)), set(map(name_of, bundle[part].graph.outputs))
        if taken <= known:
            if twice := made & known:
                raise Error(
                    f"The {part} would make {min(twice)} from {', '.join(sorted(taken & given))}, and the other "
                    "inputs give that already. Pass one or the other."
                )
            parts.append(part)
            known, unused = known | made, unused - taken
    if unused or not parts:
        raise _lacking(bundle, facts, unused, known)
    return parts


def _lacking(bundle: Bundle, facts: ForwardFacts, unused: set[str], known: set[str]) -> Error:
    readers = [part for part in bundle if not unused or unused & set(_inputs(bundle, part))]
    if not readers:
        return Error(f"No graph takes {min(unused)} any more. Leave it out.")
    missing = [name for name in _inputs(bundle, readers[0]) if name not in known]
    required = [name for name in missing if name not in facts.inputs or facts.inputs[name].default is None]
    either = [name for name, each in facts.inputs.items() if each.empty_along]
    wanted = " and ".join(required) or " or ".join(either or missing)
    return Error(f"run() needs {wanted}, by keyword. s.processor makes the inputs from texts, images or audio.")


def _inputs(bundle: Bundle, part: str) -> list[str]:
    return [name_of(value) for value in required_inputs(bundle[part].graph)]
