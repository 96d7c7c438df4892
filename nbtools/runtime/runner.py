"""One graph in one ONNX Runtime session."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from nbtools.base import progress
from nbtools.base.errors import Error, summarize_error
from nbtools.data.inputs import cast_safely
from nbtools.graph.analysis.runtime_version import find_lowest_runtime
from nbtools.graph.io.writing import prepare_for_loading
from nbtools.graph.port_casts import find_cast_ports
from nbtools.graph.provenance import module_of, source_of
from nbtools.graph.snapshot import snapshot
from nbtools.graph.values import external_weights, name_of
from nbtools.runtime.memory import RunGuard
from nbtools.runtime.ort_values import needs_ort_values, run_with_ort_values
from nbtools.runtime.prepacking import prepare_prepacking, release_allocator_memory

_PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
# By default, CUDA's SkipLayerNormalization sums in half precision, where large residuals overflow, and float32 matrix
# products run in TF32, whose 10 bits of mantissa are far outside parity's tolerance.
_PROVIDER_OPTIONS = {"cuda": {"enable_skip_layer_norm_strict_mode": "1", "use_tf32": "0"}}
_WRONG_SIZE = re.compile(r"index: (\d+) Got: (\d+) Expected: (\d+)")
_NO_KERNEL = re.compile(r"Could not find an implementation for (\w+)")
_MAX_THREADS = 1024
_ONLY_FATAL_LOGS = 4


class RuntimeFailure(Error):
    """ONNX Runtime cannot load or run a graph. An export has its own advice, and so takes only the `finding`."""

    def __init__(self, finding: str, advice: str) -> None:
        super().__init__(finding, advice)
        self.finding, self.advice = finding, advice

    def __str__(self) -> str:
        return f"{self.finding} {self.advice}"


@dataclass(frozen=True)
class RuntimeOptions:
    """Where and how graphs run. No thread count means ONNX Runtime's own."""

    device: str = "cpu"
    threads: int | None = None
    packs_weights: bool = True
    """Whether ONNX Runtime keeps a rearranged copy of each matrix, which pays only over many runs."""
    packs_floats: bool = True
    """The same for large float32 matrices alone. Quantized kernels compute in another way without their copy."""
    has_growing_inputs: bool = False
    """Whether the inputs get longer from run to run, as with a KV cache. The engine sets it for each graph."""

    def __post_init__(self) -> None:
        if not isinstance(self.device, str) or self.device not in _PROVIDERS:
            raise Error(f"Unknown device {self.device!r}. Use 'cpu', or 'cuda' for a GPU.")
        if _PROVIDERS[self.device] not in ort.get_available_providers():
            raise Error(
                f"device={self.device!r} needs ONNX Runtime's {_PROVIDERS[self.device]}, which this installation "
                "lacks. Install onnxruntime-gpu in place of onnxruntime, or use device='cpu'."
            )
        if self.threads is not None and (type(self.threads) is not int or not 1 <= self.threads <= _MAX_THREADS):
            raise Error(f"threads must be a whole number from 1 to {_MAX_THREADS}, not {self.threads!r}.")


class Binding:
    """An IO binding, whose `fixed` inputs and outputs stay in place from one run to the next."""

    def __init__(
        self, session: ort.InferenceSession, outputs: Sequence[str], fixed: Mapping[str, ort.OrtValue]
    ) -> None:
        self._session = session
        self._io = session.io_binding()
        self._free = [name for name in outputs if name not in fixed]
        self._fed: dict[str, np.ndarray] = {}
        self._rebind_outputs()
        for name, value in fixed.items():
            (self._io.bind_ortvalue_output if name in outputs else self._io.bind_ortvalue_input)(name, value)

    def run(self, feeds: Mapping[str, np.ndarray], options: ort.RunOptions | None) -> dict[str, np.ndarray]:
        """Run the graph. An array that was also fed last time counts as unchanged, which spares a device the copy."""
        for name, array in feeds.items():
            if self._fed.get(name) is not array:
                self._io.bind_cpu_input(name, array)
                self._fed[name] = array
        self._session.run_with_iobinding(self._io, options)
        values = self._io.get_outputs_as_ortvaluevector()
        results = {name: values[index].numpy() for index, name in enumerate(self._free)}
        self._rebind_outputs()
        return results

    def _rebind_outputs(self) -> None:
        """Bind fresh outputs. Otherwise the next run would overwrite this one's results, and require their shapes."""
        for name in self._free:
            self._io.bind_output(name)


class Runner:
    """Loads one graph into ONNX Runtime, runs it, and turns its errors into ones that name a module."""

    def __init__(self, model: ir.Model, runtime_options: RuntimeOptions, part: str) -> None:
        progress.report(f"loading the {part} into ONNX Runtime")
        _check_installed_runtime(model, part)
        self.model = model
        self._part = part
        self._device = runtime_options.device
        self._guard = RunGuard(model.graph, part, runtime_options.device, runtime_options.has_growing_inputs)
        options = self._create_options(runtime_options)
        stripped = snapshot(model)
        self._defaults = _extract_defaults(stripped)
        if runtime_options.device == "cpu":
            prepare_prepacking(stripped.graph, part, runtime_options.packs_weights, runtime_options.packs_floats)
        # The session may point into these arrays for as long as it lives.
        self._weights = _extract_weights(stripped)
        if self._weights:
            buffers = list(self._weights.values())
            sizes = [len(buffer) for buffer in buffers]
            options.add_external_initializers_from_files_in_memory(list(self._weights), buffers, sizes)
        provider = _PROVIDERS[runtime_options.device]
        with (
            prepare_for_loading(stripped) as graph,
            self._explain_errors("load", "If a surgery made this graph, undo it."),
        ):
            providers = [(provider, _PROVIDER_OPTIONS.get(runtime_options.device, {}))]
            self._session = ort.InferenceSession(graph, options, providers=providers, enable_fallback=False)
        release_allocator_memory(model.graph)
        self._run_session = (
            partial(run_with_ort_values, self._session) if needs_ort_values(model.graph) else self._session.run
        )
        if provider not in self._session.get_providers():
            raise Error(f"ONNX Runtime could not start its {provider}. Check the driver, or use device='cpu'.")
        self._outputs = [name_of(value) for value in model.graph.outputs]
        cast = (value for value in find_cast_ports(model) if value.is_graph_input())
        self._cast_inputs = {name_of(value): value.dtype.numpy() for value in cast if value.dtype}

    def run(
        self, feeds: Mapping[str, np.ndarray], *, binding: Binding | None = None, is_step: bool = False
    ) -> dict[str, np.ndarray]:
        """Return the outputs by name, except those in `binding`. With `is_step` the run is short and needs no guard."""
        # An export's inputs are prepared in the types that it was exported with.
        cast = {name: cast_safely(name, feeds[name], to) for name, to in self._cast_inputs.items() if name in feeds}
        call = partial(self._run, {**self._defaults, **feeds, **cast}, binding)
        return call(None) if is_step else self._guard.run(call, feeds)

    def bind(self, fixed: Mapping[str, ort.OrtValue]) -> Binding:
        """Bind the `fixed` values. An input and an output that get the same value are updated in place."""
        return Binding(self._session, self._outputs, fixed)

    def _run(
        self, feeds: Mapping[str, np.ndarray], binding: Binding | None, options: ort.RunOptions | None
    ) -> dict[str, np.ndarray]:
        with self._explain_errors("run", "Check the shapes and values of the inputs."):
            if binding:
                return binding.run(feeds, options)
            return dict(zip(self._outputs, self._run_session(self._outputs, feeds, options), strict=True))

    def _create_options(self, runtime_options: RuntimeOptions) -> ort.SessionOptions:
        options = ort.SessionOptions()
        options.intra_op_num_threads = runtime_options.threads or 0
        # A memory pattern serves one set of input shapes, and each decode step would make a new one.
        options.enable_mem_pattern = not runtime_options.has_growing_inputs
        options.log_severity_level = _ONLY_FATAL_LOGS
        options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
        options.add_session_config_entry("session.disable_prepacking", "0" if runtime_options.packs_weights else "1")
        options.add_session_config_entry("session.intra_op.spin_duration_us", "2000")
        return options

    @contextmanager
    def _explain_errors(self, verb: str, advice: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            place = _locate_node(self.model, str(error))
            if missing := _NO_KERNEL.search(str(error)):
                raise RuntimeFailure(
                    f"ONNX Runtime has no {self._device.upper()} kernel for the {missing[1]} of the {self._part}"
                    f"{place}.",
                    "The graph can be viewed and saved, but not run here. If it was made for another device, "
                    "choose that with configure(device=...); or undo the surgery that made it.",
                ) from error
            # The sizes of a misshapen input stand on the later lines.
            sizes = "".join(
                f" Axis {axis} has the size {got}, and must have {expected}."
                for axis, got, expected in _WRONG_SIZE.findall(str(error))
            )
            raise RuntimeFailure(
                f"ONNX Runtime cannot {verb} the {self._part}{place}: {summarize_error(error)}{sizes}", advice
            ) from error


def _check_installed_runtime(model: ir.Model, part: str) -> None:
    """Refuse a graph that this ONNX Runtime is too old for. On some, it would crash the process."""
    lowest = find_lowest_runtime([model])
    if tuple(map(int, ort.__version__.split(".")[:2])) < lowest.release:
        raise Error(
            f"The {part} needs {lowest}, and {ort.__version__} is installed. "
            "Upgrade onnxruntime, or undo the step that raised the lowest runtime."
        )


def _extract_defaults(stripped: ir.Model) -> dict[str, np.ndarray]:
    """Remove and return the defaults of inputs such as `largest_position`. IO binding refuses an input that has one."""
    defaults = {}
    for value in stripped.graph.inputs:
        if (tensor := value.const_value) is not None and tensor.size == 1 and tensor.dtype == ir.DataType.INT64:
            defaults[name_of(value)] = tensor.numpy()
            stripped.graph.initializers.pop(name_of(value), None)
    return defaults


def _extract_weights(stripped: ir.Model) -> dict[str, np.ndarray]:
    """Turn each large weight into external data in memory, which is read in place and has no 2 GB limit."""
    weights: dict[str, np.ndarray] = {}
    for value, tensor in external_weights(stripped.graph):
        # Only numpy's own types lie in memory as they would in a file, so int4 and the like are left in the graph.
        if tensor.dtype.numpy().isbuiltin == 1:
            name, file = name_of(value), f"weight-{len(weights)}"
            weights[file] = np.ascontiguousarray(tensor.numpy()).reshape(-1).view(np.uint8)
            value.const_value = ir.ExternalTensor(
                file, 0, tensor.nbytes, tensor.dtype, shape=ir.Shape(tensor.shape.numpy()), name=name
            )
    return weights


def _locate_node(model: ir.Model, message: str) -> str:
    """Describe the module and source line of the node that ONNX Runtime's message names."""
    words = set(re.split(r"""[\s'"(),:]+""", message))
    node = next((node for node in model.graph.all_nodes() if node.name and node.name in words), None)
    if node is None or not source_of(node):
        return ""
    return f", in {module_of(node) or 'the top module'} ({source_of(node)})"
