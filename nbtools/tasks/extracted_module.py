"""A module that `extract` cut out of a model. It runs as a plain file, and is compared on the whole model's inputs."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from nbtools.base.errors import Error
from nbtools.bundle.bundle import Bundle
from nbtools.data.dummy_inputs import collect_arrays
from nbtools.graph.renames import original_names
from nbtools.parity import extracted
from nbtools.parity.result import Parity
from nbtools.runtime.engine import Engine
from nbtools.surgery.edits.extract import STATE
from nbtools.tasks.exported import ExportedTask
from nbtools.tasks.onnx_file import OnnxFileTask
from nbtools.tasks.task import Keywords, ParityContext


class ExtractedModuleTask(OnnxFileTask):
    """A module that still knows the model that it came from."""

    def parity(
        self, context: ParityContext, bundle: Bundle, before: Bundle, inputs: Any, reference: Any, keywords: Keywords
    ) -> Parity:
        """The module meets only the samples there, so a user's steps on it are also tried as on a plain file."""
        parity = _compare_in_whole_model(context, bundle, inputs, reference, keywords)
        steps = [step for step in context.log.list_steps(bundle) if step.before.extracted]
        if not parity.ok or all(step.surgery.definition.is_trusted for step in steps):
            return parity
        # Dummy inputs need not fit together in a module, and then say nothing.
        with suppress(Error):
            if not (on_dummy_inputs := super().parity(context, bundle, steps[0].before, None, None, {})).ok:
                return on_dummy_inputs
        return parity


def _compare_in_whole_model(
    context: ParityContext, bundle: Bundle, inputs: Any, reference: Any, keywords: Keywords
) -> Parity:
    """The inputs are those of the whole model or, for a module with one input, `hidden_states=`."""
    module = bundle.extracted
    assert module is not None
    task, engine = context.task_of(module.whole), Engine(bundle, context.engines.runtime_options)
    passed, originals = (
        {**(inputs if isinstance(inputs, Mapping) else {}), **keywords},
        original_names(*bundle.values()),
    )
    given = {originals.get(name, name): value for name, value in passed.items()}
    if not isinstance(task, ExportedTask):
        if reference is not None or not isinstance(inputs, Mapping | None):
            raise Error("This module came from a plain file. Pass only arrays, by that file's input names.")
        return extracted.compare(engine, module, None, collect_arrays(inputs, keywords))
    if STATE in given:
        return extracted.compare_alone(engine, module, context.load_reference(reference), given)
    samples = task.compare_samples(context, module.whole, inputs, reference, keywords)
    return extracted.compare(engine, module, task.as_single_pass(samples.parity.test_case), {})
