"""Compare an extracted module with its original, on the values that it receives inside the whole model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

from nbtools.base.errors import Error, explain_errors
from nbtools.bundle.bundle import ExtractedModule
from nbtools.data.dummy_inputs import make_dummy_feeds
from nbtools.data.inputs import Arrays
from nbtools.graph.renames import original_names
from nbtools.graph.snapshot import snapshot
from nbtools.graph.values import name_of
from nbtools.parity.case import ParityCase
from nbtools.parity.files import measure_gap
from nbtools.parity.port_rounding import count_port_roundings
from nbtools.parity.result import Parity
from nbtools.parity.verdict import judge_outputs
from nbtools.patching import apply_patches
from nbtools.patching.inference import inference_mode
from nbtools.runtime.engine import Engine, with_exported_names
from nbtools.runtime.feeds import build_feeds
from nbtools.runtime.runner import Runner, RuntimeOptions
from nbtools.surgery.edits.extract import STATE

if TYPE_CHECKING:
    import torch


def compare(
    engine: Engine, extracted: ExtractedModule, test_case: ParityCase | None, given: Mapping[str, Any]
) -> Parity:
    """Judge the module against PyTorch's on `test_case`.

    Without a `test_case` there is no PyTorch model. The module is then compared with its place in the whole graph,
    which runs on the inputs in `given`.
    """
    engine, roundings = _restore_names(engine), count_port_roundings(engine.bundle)
    ((part, model),) = engine.bundle.items()
    captured = capture_in_whole_model(extracted, engine.runtime_options, test_case, given)
    earlier = original_names(extracted.whole[extracted.part])
    inside = {earlier.get(name, name): array for name, array in captured.items()}
    inputs = [name_of(value) for value in model.graph.inputs]
    main = name_of(model.graph.outputs[0])
    feeds = {name: inside[name] for name in inputs if name in inside}
    actual = engine.runner(part).run(feeds)
    gaps = [measure_gap(name, array, inside[name], roundings) for name, array in actual.items() if name in inside]
    other = f"{extracted.module} in the whole graph"
    if test_case is not None and (call := _capture_pytorch_call(test_case, extracted.module, inside[main].size)):
        state, expected = call
        # It gets PyTorch's own input, so that an error in an earlier module is not held against it.
        if state is not None and inputs and inputs[0] == STATE and state.size == feeds[inputs[0]].size:
            feeds[inputs[0]] = state.reshape(feeds[inputs[0]].shape).astype(feeds[inputs[0]].dtype)
        ours = engine.runner(part).run(feeds)[main]
        real = _index_real_rows(ours.shape, test_case.masks)
        gaps = [measure_gap(main, ours[real], expected.reshape(ours.shape)[real], roundings), *gaps[1:]]
        other = "PyTorch" + " (and the whole graph, for its further outputs)" * (len(gaps) > 1)
    return judge_outputs(gaps, engine.bundle.lossy, other)


def compare_alone(
    engine: Engine, extracted: ExtractedModule, reference: torch.nn.Module, given: Mapping[str, Any]
) -> Parity:
    """Judge the module on the user's own input. It may have only one, since PyTorch takes masks in other forms."""
    import torch

    engine, roundings = _restore_names(engine), count_port_roundings(engine.bundle)
    ((part, model),) = engine.bundle.items()
    if len(model.graph.inputs) > 1:
        raise Error(f"{extracted.module} takes more than {STATE}. Pass the inputs of the whole model, or none.")
    feeds = build_feeds(model.graph, given)
    main = name_of(model.graph.outputs[0])
    actual = engine.runner(part).run(feeds)[main]
    advice = "Pass the inputs of the whole model, or none."
    with (
        apply_patches(inference_mode(reference)),
        torch.no_grad(),
        explain_errors(f"{extracted.module} cannot run alone", advice),
    ):
        result = reference.get_submodule(extracted.module)(torch.tensor(feeds[STATE]).float())
    gap = measure_gap(main, actual, _find_float_tensor([result]), roundings)
    return judge_outputs([gap], engine.bundle.lossy, "PyTorch")


def _restore_names(engine: Engine) -> Engine:
    """Undo the renames since the extraction."""
    return Engine(with_exported_names(engine.bundle), engine.runtime_options)


def capture_in_whole_model(
    extracted: ExtractedModule, runtime_options: RuntimeOptions, test_case: ParityCase | None, given: Mapping[str, Any]
) -> Arrays:
    """Run the whole model, and return the module's inputs and outputs under the module's names for them."""
    engine = _CapturingEngine(extracted, runtime_options)
    if test_case is None:
        graph = extracted.whole[extracted.part].graph
        engine.runner(extracted.part).run(build_feeds(graph, {**make_dummy_feeds(graph, given), **given}))
    else:
        test_case.actual(engine)
    if not engine.captured:
        raise Error(f"These inputs do not reach the {extracted.part}, which holds {extracted.module}. Pass others.")
    return engine.captured


class _CapturingEngine(Engine):
    """Runs the whole model, and keeps the module's values from the first run of the graph that holds it."""

    runs_in_chunks = False

    def __init__(self, extracted: ExtractedModule, runtime_options: RuntimeOptions) -> None:
        super().__init__(extracted.whole, runtime_options)
        self.captured: Arrays = {}
        self._runners[extracted.part] = _CapturingRunner(extracted, runtime_options, self.captured)


class _CapturingRunner(Runner):
    """Runs a copy of a graph with the module's inputs and outputs exposed, and moves those into `captured`."""

    def __init__(self, extracted: ExtractedModule, runtime_options: RuntimeOptions, captured: Arrays) -> None:
        tapped = snapshot(extracted.whole[extracted.part])
        values = ir.convenience.create_value_mapping(tapped.graph)
        self._taps = {f"tapped {name}": name for name in extracted.ports}
        self._captured = captured
        for tap, name in self._taps.items():
            value = values[extracted.ports[name]]
            tapped.graph.append(ir.node("Identity", [value], outputs=[ir.Value(name=tap, type=value.type)]))
            tapped.graph.outputs.append(tapped.graph[-1].outputs[0])
        super().__init__(tapped, runtime_options, extracted.part)
        self.model = extracted.whole[extracted.part]

    def run(self, *args: Any, **kwargs: Any) -> Arrays:
        results = super().run(*args, **kwargs)
        for tap, name in self._taps.items():
            self._captured.setdefault(name, np.array(results.pop(tap)))
        return results


def _capture_pytorch_call(test_case: ParityCase, module: str, size: int) -> tuple[np.ndarray | None, np.ndarray] | None:
    """Capture the main input and output of the module's last call. A `ModuleList` is never called, and gives `None`."""
    calls = []

    def keep(_: Any, arguments: Any, keywords: Any, result: Any) -> None:
        state = _find_float_tensor([keywords.get("hidden_states"), *arguments])
        output = _find_float_tensor([result])
        if output is not None and output.size == size:
            calls.append((state, output))

    if (target := dict(test_case.model.named_modules(remove_duplicate=False)).get(module)) is not None:
        with target.register_forward_hook(keep, with_kwargs=True):
            test_case.expected()
    return calls[-1] if calls else None


def _find_float_tensor(candidates: Any) -> np.ndarray | None:
    """Return the first floating-point tensor in nested `candidates`, as an array."""
    for each in candidates:
        if isinstance(each, Mapping | tuple | list):
            return _find_float_tensor(each.values() if isinstance(each, Mapping) else each)
        if hasattr(each, "is_floating_point") and each.is_floating_point():
            return np.array(each.detach().float().numpy())
    return None


def _index_real_rows(shape: tuple[int, ...], masks: list[np.ndarray]) -> Any:
    """Return an index that leaves out the padding, at which the two sides need not agree."""
    fitting = (mask for mask in masks if shape[:2] == mask.shape or shape[:-1] == (mask.size,))
    return next(((mask if shape[:2] == mask.shape else mask.ravel()) == 1 for mask in fitting), ...)
