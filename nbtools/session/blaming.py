"""What a step is blamed on, for each kind of model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from nbtools.base import progress
from nbtools.base.errors import Error
from nbtools.base.imports import preload
from nbtools.bundle.bundle import Bundle
from nbtools.data.dummy_inputs import collect_arrays, make_dummy_feeds
from nbtools.parity.kinds import is_several, kind_read_by
from nbtools.parity.sensitivity.blame import Blame, blame
from nbtools.parity.sensitivity.evaluation_set import EvaluationSet, FilePass, TaskPass
from nbtools.runtime.engine import Engine, restore_names
from nbtools.runtime.forward import build_feeds
from nbtools.session.workspace import Workspace
from nbtools.surgery import Surgery


def blame_step(surgery: Surgery, before: Bundle, after: Bundle, workspace: Workspace, inputs: Any) -> Blame:
    before, after = restore_names(before.inside), restore_names(after.inside)
    if _interface(before) != _interface(after):
        raise Error(
            f"blame() switches between the graphs before and after a step, and {surgery.name} changed their inputs or "
            "outputs. Use step.parity().locate()."
        )
    ranked, spare = _split(before, _prepared(before, inputs))

    def checks(held_out: Any) -> list[EvaluationSet]:
        return _evidence(
            before, workspace, spare if held_out is None else _prepared(before, held_out), is_held_out=True
        )

    with progress.task("Blaming"):
        evidence = _evidence(before, workspace, ranked, is_held_out=False)[0]
        return blame(surgery, before, after, workspace.runtime_options, evidence, checks)


def _interface(bundle: Bundle) -> object:
    names = {part: [v.name for v in (*model.graph.inputs, *model.graph.outputs)] for part, model in bundle.items()}
    return names, {part: ports for part, ports in bundle.ports.items() if ports}


def _prepared(bundle: Bundle, inputs: Any) -> Any:
    """Rows of token ids may differ in length, as texts do."""
    if isinstance(inputs, list | tuple) and any(each is None for each in inputs):
        raise Error("The list of inputs holds None. Leave that entry out.")
    if kind_read_by(bundle) != "text":
        return inputs
    from nbtools.data.text import id_rows, padded_rows

    is_ids_alone = isinstance(inputs, Mapping) and inputs.keys() == {"input_ids"}
    if (rows := id_rows(inputs["input_ids"] if is_ids_alone else inputs)) is None:
        return inputs
    if bundle.text and bundle.text.source:
        return [{"input_ids": row[None]} for row in rows]
    if is_ids_alone and len(set(map(len, rows))) == 1:
        return {"input_ids": rows}
    return dict(zip(("input_ids", "attention_mask"), padded_rows(rows, 0, pad_left=False), strict=True))


def _split(bundle: Bundle, inputs: Any) -> tuple[Any, Any]:
    """Built-in text can check a repair. Built-in tones and drawings cannot, so some of a user's are set aside."""
    if not is_several(inputs) or len(inputs) == 1 or kind_read_by(bundle) == "text":
        return inputs, None
    count = max(1, len(inputs) // 4)
    return list(inputs[:-count]), list(inputs[-count:])


def _evidence(bundle: Bundle, workspace: Workspace, inputs: Any, is_held_out: bool) -> list[EvaluationSet]:
    """For text there are two: in one pass, and through the cache. Dynamic scales make them differ."""
    if bundle.text:
        preload("nbtools.parity.sensitivity.text_evaluation")
        from nbtools.parity.sensitivity.text_evaluation import evidence, forcings

        engine = Engine(bundle, workspace.runtime_options)
        passes = forcings(workspace.generator, engine, inputs, is_held_out)
        return [evidence(passes, engine, is_cached) for is_cached in (False, True)]
    if bundle.forward:
        test_case = workspace.forward_trial(bundle, inputs, {}, variant=int(is_held_out))
        outputs = test_case.actual(Engine(bundle, workspace.runtime_options))
        count = sum(len(next(iter(feeds.values()))) for feeds in test_case.feeds)
        return [EvaluationSet([TaskPass(test_case, test_case.exhibit(outputs, outputs).measure)], [count], "sample")]
    given = [inputs or {}] if isinstance(inputs, Mapping | None) else inputs
    if not isinstance(given, list | tuple) or not given or not all(isinstance(each, Mapping) for each in given):
        raise Error("This file came with no tokenizer. Pass a dict of arrays by its input names, or a list of such.")
    (graph,) = (model.graph for model in bundle.values())
    arrays = [collect_arrays(each, {}) for each in given]
    runs = [
        FilePass(build_feeds(graph, {**make_dummy_feeds(graph, each, int(is_held_out)), **each})) for each in arrays
    ]
    return [EvaluationSet(runs, [1] * len(runs), "run")]
