"""The result of `s.inspect`: every value of one run by name, and the numbers that a view asks for."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import onnx_ir as ir

from nbtools.base import progress
from nbtools.base.display import Displayable
from nbtools.base.errors import Error, unknown_name_error
from nbtools.bundle.roles import Role
from nbtools.graph.numbers.attention import get_input
from nbtools.graph.numbers.results import Deviation, HeatMap, Overlay, StepSummary, ValueSummary, validate_overlay
from nbtools.graph.numbers.statistics import complete_index, map_array, summarize_array
from nbtools.graph.numbers.weights import find_tensor, map_weight, read_weight, summarize_weight
from nbtools.graph.provenance import is_inside, module_of
from nbtools.graph.snapshot import values_of
from nbtools.graph.values import dims_of, name_of
from nbtools.graph.view import View
from nbtools.graph.view.hosts import ModelRunner
from nbtools.graph.weights import stored_tensors
from nbtools.parity.locate.location import Location
from nbtools.parity.locate.nodes import locate_node
from nbtools.runtime.recording.attention import compute_attention_weights, is_attention
from nbtools.runtime.recording.graph_run import GraphRun
from nbtools.runtime.recording.recorder import UNKNOWN_TOKEN, RecordedStep, Recorder
from nbtools.session.inspection import overlays
from nbtools.session.inspection.references import GraphReference, Reference
from nbtools.session.inspection.token_labels import TokenLabels, find_capacity, find_token_input
from nbtools.tasks.task import Task

_WITHOUT_REFERENCE = {
    "time": overlays.measure_time,
    "flops": overlays.measure_flops,
    "bytes": overlays.measure_bytes,
    "range": overlays.measure_range,
}


class _UnknownValue(Error, KeyError):
    """Also a `KeyError`, on which `get` depends."""

    __str__ = Error.__str__


class Recording:
    """What the steps of one inspected call share."""

    def __init__(
        self,
        recorder: Recorder,
        description: str,
        task: Task,
        reference: Reference | None,
        inspector: ModelRunner,
    ) -> None:
        self.recorder = recorder
        self.bundle = recorder.bundle
        self.description = description
        self.reference = reference
        self.inspector = inspector
        self.owners = {run: step for step in recorder.steps for run in step.runs}
        self._task = task
        # Weak, so that the arrays are freed as soon as the last step is dropped.
        self._inspections: WeakValueDictionary[RecordedStep, Inspection] = WeakValueDictionary()

    def inspect_step(self, step: RecordedStep) -> Inspection:
        return self._inspections.setdefault(step, Inspection(self, step))

    @property
    def first(self) -> Inspection:
        """The step that ends the prefill, or else the first."""
        steps = self.recorder.steps
        return self.inspect_step(next((step for step in reversed(steps) if step.is_prefill), steps[0]))

    def decode_token(self, token_id: int) -> str:
        """Without a tokenizer, and beyond its vocabulary, a token shows as its id."""
        if token_id == UNKNOWN_TOKEN:
            return "(cached)"
        tokenizer = self._task.configs.tokenizer if self.bundle.assets else None
        return (
            tokenizer is not None and 0 <= token_id < len(tokenizer) and tokenizer.decode([token_id])
        ) or f"#{token_id}"


class Inspection(Displayable, Mapping[str, Any]):
    """The values of one run, by name: inputs, weights, intermediates and outputs. Each is fetched when asked for.

    Where several graphs have a value of one name, that name gives the first graph's, and `"decoder/name"` another's.
    The arrays are read-only.

    Attributes:
        source: What was run.
        step: This step's `.label`, its `.tokens` so far, how many are `.new_tokens`, and the KV cache's filled
            `.cache_length` and its `.cache_capacity`.
        steps: An `Inspection` of each step of a generation: the prefill, and then each decode step.
    """

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(self, recording: Recording, step: RecordedStep) -> None:
        self._recording = recording
        self._step = step
        self._overlays: dict[str, Overlay] = {}
        self._attention: tuple[ir.Node, np.ndarray] | None = None

    def __getitem__(self, name: str) -> Any:
        value = self._find_value(name)
        if find_tensor(value) is None or any(value in run for run in self._runs):
            return self._find_run(value).fetch(value)
        weight = read_weight(value).view()
        weight.flags.writeable = False
        return weight

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    @property
    def source(self) -> str:
        """What was run, and for a generation which of its steps this is."""
        description = self._recording.description
        return f"{description} ({self._label})" if len(self._recording.recorder.steps) > 1 else description

    @property
    def steps(self) -> Sequence[Inspection]:
        """Each step of the call, with this one."""
        return tuple(map(self._recording.inspect_step, self._recording.recorder.steps))

    @cached_property
    def step(self) -> StepSummary:
        """The tokens and the KV cache at this step."""
        step, bundle, run = self._step, self._recording.bundle, self._step.runs[-1]
        token_ids, past = step.tokens, step.past_length
        if token_ids is None and step.length is None:
            inputs = ((each, find_token_input(bundle, each)) for each in step.runs)
            token_ids = next((each.fetch(value) for each, value in inputs if value is not None), None)
        tokens = () if token_ids is None else tuple(map(self._recording.decode_token, token_ids[:1].ravel().tolist()))
        new_tokens = (len(tokens) if step.length is None else step.length) - past
        filled = step.length if bundle.named(run.part, Role.PAST, Role.PRESENT) else None
        return StepSummary(self._label, tokens, new_tokens, filled, find_capacity(bundle, run))

    def attention(self, name: str) -> np.ndarray:
        """Compute the attention weights of each head, also where attention is one fused node.

        Args:
            name: The path of a module with one attention, such as `"transformer.h.0.attn"`, or the name of a fused
                attention node or of the `Softmax` in a spelled-out one.

        Returns:
            The weights as (batch, head, query, key).
        """
        nodes = [node for run in self._runs for node in run.nodes if is_attention(node)]
        found = [node for node in nodes if name in (node.name, node.outputs[0].name)]
        found = found or [node for node in nodes if isinstance(name, str) and is_inside(module_of(node), name)]
        known = [module_of(node) or node.name or name_of(node.outputs[0]) for node in found or nodes]
        if not found:
            raise unknown_name_error("attention", name, known)
        if len(found) > 1:
            choices = known if len(set(known)) > 1 else [name_of(node.outputs[0]) for node in found]
            raise Error(f"{name!r} holds {len(found)} attentions. Name one, such as {choices[0]!r} or {choices[1]!r}.")
        return self._compute_attention(found[0]).copy()

    def locate(self) -> Location | None:
        """Find the first node that departs from the reference graphs, or else the first that gives a NaN or infinity.

        Every step of a generation is searched, in order. PyTorch is not needed.

        Returns:
            A `Location` with the `.node`, or `None` if the outputs match and every value is finite.
        """
        recording = self._recording
        with progress.task("Locating"):
            for run, step in recording.owners.items():
                reference = recording.reference
                found = (
                    reference.locate(recording.recorder, step, run) if reference else locate_node(recording.bundle, run)
                )
                if found:
                    return replace(found, show=recording.inspect_step(step).view_errors)
        return None

    def view(
        self, module: str | None = None, *, node: str | None = None, part: str | None = None, overlay: str | None = None
    ) -> View:
        """Show the graphs in Netron, where a click on a node or an edge gives its numbers in this run.

        Args:
            module: The path of a module to open.
            node: The name of a node to show with its neighbours.
            part: Which graph to show, if there are several.
            overlay: Colour the nodes by `"time"`, `"flops"`, `"bytes"`, `"range"` or `"error"`.

        Returns:
            A `View`, which displays itself in a notebook.
        """
        recording = self._recording
        return View(
            recording.bundle, module, node=node, part=part, overlay=overlay, numbers=self, inspector=recording.inspector
        )

    def view_errors(self, *, node: str, part: str) -> View:
        """Show a located node under the error overlay, or under the range where there is no graph to compare with."""
        view = self.view(node=node, part=part, overlay="range")
        if isinstance(self._recording.reference, GraphReference):
            # Graphs whose outputs differ in shape may have no value in common.
            with suppress(Error):
                view.set_overlay("error")
        return view

    def list_interface(self) -> list[ValueSummary]:
        """Summarize the inputs and outputs of this step's graphs, without the KV cache."""
        bundle = self._recording.bundle
        return [
            self.summarize_value(value)
            for run in self._runs
            for value in dict.fromkeys((*run.inputs, *run.model.graph.outputs))
            if value.name not in bundle.named(run.part, Role.PAST, Role.PRESENT, Role.CROSS)
        ]

    def summarize_value(self, value: ir.Value | str) -> ValueSummary:
        """Compute a value's statistics and histogram. A quantized weight is dequantized."""
        value = self._resolve(value)
        if self._is_weight(value):
            return summarize_weight(value)
        return summarize_array(name_of(value), self._find_run(value).fetch(value))

    def measure_deviation(self, value: ir.Value | str) -> Deviation | None:
        """Measure a value against the reference. Return `None` if there is none, or it has no counterpart there."""
        recording, value = self._recording, self._resolve(value)
        if recording.reference is None or self._is_weight(value):
            return None
        run = self._find_run(value)
        return recording.reference.measure(recording.recorder, recording.owners[run], run, value)

    def map_value(self, value: ir.Value | str, index: Sequence[int] = ()) -> HeatMap | None:
        """Map the last two axes of a value, at `index` of the others."""
        value = self._resolve(value)
        if self._is_weight(value):
            return map_weight(value, index)
        run = self._find_run(value)
        if not (shape := run.get_shape(value)) or 0 in shape or value in run.plan.constants:
            return map_array(run.fetch(value), index)
        labels = self._create_labels(run).label_value(value, shape, complete_index(index, shape))
        return map_array(run.fetch(value), index, *labels)

    def map_attention(self, node: ir.Node, index: Sequence[int] = ()) -> HeatMap | None:
        """Map the attention weights of the (batch, head) at `index`. Return `None` if `node` is no attention."""
        if not is_attention(node):
            return None
        weights, labels = self._compute_attention(node), self._create_labels(self._find_run(node.outputs[0]))
        if weights.ndim != 4:
            return self.map_value(node.outputs[0], index)
        row = complete_index(index, weights.shape)[0]
        is_softmax = node.op_type == "Softmax"
        keys = node.outputs[0] if is_softmax else get_input(node, 1)
        # Only the name of the keys' axis tells cross-attention from self-attention on as many tokens.
        dim = ((keys and dims_of(keys)) or [None, None])[-1 if is_softmax else -2]
        queries, seen = (
            labels.label(weights.shape[2], None, row),
            labels.label(weights.shape[3], dim if isinstance(dim, str) else None, row),
        )
        return map_array(weights, index, queries, seen, ("batch", "head"))

    def compute_overlay(self, name: str) -> Overlay:
        """Compute one number for each node that ran in this step."""
        if validate_overlay(name) not in self._overlays:
            with progress.task(f"Measuring the {name}"):
                measure = _WITHOUT_REFERENCE.get(name) or self._choose_error_measure()
                self._overlays[name] = measure(self._runs if self._step.is_prefill else self._step.runs, self.source)
        return self._overlays[name]

    def _choose_error_measure(self) -> Callable[[Sequence[GraphRun], str], Overlay]:
        if (reference := self._recording.reference) is None:
            raise Error(
                "The error overlay needs a reference, and there is none: no PyTorch model is at hand, and no step has "
                "changed the graphs. Apply a step, or use s.inspect(reference=other).view(overlay='error')."
            )
        return partial(
            overlays.measure_error,
            measure_deviation=self.measure_deviation,
            reference=reference.name,
            note=reference.note,
        )

    @cached_property
    def _label(self) -> str:
        step, steps = self._step, self._recording.recorder.steps
        earlier = steps[: steps.index(step) + 1]
        if step.length is None:
            return f"pass {sum(each.length is None for each in earlier)}"
        if step.is_prefill:
            is_whole = not any(each.is_prefill and each.past_length for each in steps[1:])
            return "prefill" if is_whole else f"prefill, up to token {step.length}"
        return f"decode step {len({each.length for each in earlier if each.length and not each.is_prefill})}"

    @cached_property
    def _runs(self) -> list[GraphRun]:
        """This step's runs. In a generation, also the nearest of each graph that is no decoder, such as the encoder."""
        steps, runs = self._recording.recorder.steps, {run.part: run for run in self._step.runs}
        at = steps.index(self._step)
        for step in (*reversed(steps[:at]), *steps[at:]) if any(each.length for each in steps) else ():
            for run in step.runs[: None if step.length is None else -1]:
                runs.setdefault(run.part, run)
        return [runs[part] for part in self._recording.bundle if part in runs]

    @cached_property
    def _values(self) -> dict[str, ir.Value]:
        """The values by name. A graph that did not run still has its weights."""
        by_part = {run.part: run.list_values() for run in self._runs}
        for part, model in self._recording.bundle.items():
            by_part[part] = [*by_part.get(part, ()), *(value for value, _ in stored_tensors(model))]
        values: dict[str, ir.Value] = {}
        for part, own in by_part.items():
            earlier = set(values)
            for name, value in ((name_of(value), value) for value in own):
                # Two branches of an `If` may use one name. That of the branch taken comes first.
                values.setdefault(f"{part}/{name}" if name in earlier else name, value)
        return values

    def _find_value(self, name: str) -> ir.Value:
        if name in self:
            return self._values[name]
        for part, model in self._recording.bundle.items():
            for value in (value for value in values_of(model) if name in (value.name, f"{part}/{value.name}")):
                if value in self._values.values():
                    return value
                raise _UnknownValue(*self._explain_absence(value).args)
        raise _UnknownValue(*unknown_name_error("value", name, self._values).args)

    def _resolve(self, value: ir.Value | str) -> ir.Value:
        return value if isinstance(value, ir.Value) else self._find_value(value)

    def _is_weight(self, value: ir.Value) -> bool:
        return find_tensor(value) is not None and not any(value in run.inputs for run in self._runs)

    def _find_run(self, value: ir.Value) -> GraphRun:
        if (run := next((run for run in self._runs if value in run), None)) is None:
            raise self._explain_absence(value)
        return run

    def _explain_absence(self, value: ir.Value) -> Error:
        for part, model in self._recording.bundle.items():
            if value not in values_of(model):
                continue
            if all(run.part != part for run in self._runs):
                return Error(
                    f"{value.name} belongs to the {part}, which did not run in this step. "
                    "See the other .steps, or pass max_new_tokens=2."
                )
            if value in model.graph.inputs:
                return Error(f"The input {value.name} was left out. Pass it by keyword.")
            return Error(
                f"{value.name} has no one array: it lies in a branch that was not taken, or inside a loop or a "
                "function. Look at the outputs of the node that holds it."
            )
        return Error(f"{value.name} is not in the graphs that ran. For a single file, s.inspect().view() shows those.")

    def _create_labels(self, run: GraphRun) -> TokenLabels:
        recording = self._recording
        return TokenLabels(recording.bundle, run, recording.owners[run], self._runs, recording.decode_token)

    def _compute_attention(self, node: ir.Node) -> np.ndarray:
        """The latest are kept, since a view goes through their heads one by one."""
        if self._attention is None or self._attention[0] is not node:
            self._attention = node, compute_attention_weights(self._find_run(node.outputs[0]), node)
        return self._attention[1]
