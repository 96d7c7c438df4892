"""Time every state of a history, and PyTorch, on the same work."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import median
from typing import TYPE_CHECKING, Any

from nbtools.base import progress
from nbtools.base.arguments import refuse_misspelt, to_python
from nbtools.base.display import Displayable, present
from nbtools.base.errors import Error
from nbtools.bundle.bundle import Bundle
from nbtools.graph.weights import weight_bytes
from nbtools.runtime.engine import Engine
from nbtools.runtime.runner import RuntimeOptions
from nbtools.session.step import Step
from nbtools.session.workspace import Workspace
from nbtools.tasks.task import Work, Workload

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PYTORCH = "PyTorch"
_MOST_REPEATS = 1000
# The rate comes from the difference of two timings. Below this share of the call, that difference is noise.
_LEAST_DECODE_SHARE = 0.05


@dataclass(frozen=True)
class Timing:
    """One row of a benchmark. Times are in seconds, each the best of its repeats, and `None` if not measured.

    Attributes:
        name: `"PyTorch"`, `"start"`, or a step's number and surgery.
        size: The bytes of the weights, with shared ones counted once.
        latency: The time of the whole call.
        prompt_time: The time to the first new token, which includes the encoder and the prefill.
        tokens_per_second: The decoding speed after the first token, over all rows.
        noise: By what fraction the median repeat was slower than the best.
        remark: Why the state was not timed, or how its work differed.
    """

    name: str
    size: int
    latency: float | None = None
    prompt_time: float | None = None
    tokens_per_second: float | None = None
    noise: float = 0.0
    remark: str = ""


@dataclass(frozen=True, repr=False)
class Benchmark(Displayable):
    """The time and size of each state of a history.

    Attributes:
        rows: A `Timing` for PyTorch if it is at hand, for the start of the history, and for each step.
        work: What was timed.
        notes: What is missing from the table, and why.
    """

    rows: tuple[Timing, ...]
    work: str
    notes: tuple[str, ...]

    def plot(self) -> Figure:
        """Plot a bar for each row, in one panel for each measure.

        Returns:
            A matplotlib `Figure`.
        """
        figure: Figure = present("figure", self)
        return figure


def benchmark(
    workspace: Workspace,
    start: Bundle,
    steps: Sequence[Step],
    inputs: Any,
    reference: Any,
    repeats: int,
    keywords: Mapping[str, Any],
) -> Benchmark:
    if workspace.task.has_pytorch_model:
        refuse_misspelt(keywords, "inputs", "reference", "repeats")
    if type(repeats := to_python(repeats)) is not int or not 1 <= repeats <= _MOST_REPEATS:
        raise Error(f"repeats must be a whole number from 1 to {_MOST_REPEATS}, not {repeats!r}.")
    states = [("start", start), *((f"{n} {step.surgery.name}", step.after) for n, step in enumerate(steps, 1))]
    # What is cut from an export no longer says which samples fit the model.
    last = next(state for _, state in reversed(states) if state.spec.task_name == start.spec.task_name)
    workload = Workload.of(workspace.engines, last, inputs, keywords)
    runtime_options = workspace.engines.runtime_options
    rows, works, failures = list[Timing](), list[str](), list[Error]()
    with progress.task("Benchmark"):
        model, notes = _find_pytorch_model(workspace, start, reference)
        for name, bundle in states:
            size = weight_bytes(bundle)
            try:
                work = workspace.task_of(bundle).build_work(workload, Engine(bundle, runtime_options))
                works.append(work.description)
                rows.append(_time_work(name, size, work, repeats, "" if works[-1] == works[0] else works[-1]))
                del work
            except Error as error:
                failures.append(error)
                rows.append(Timing(name, size, remark=f"Not timed. {error}"))
        if len(failures) == len(states):
            raise failures[0]
        if model is not None:
            size = sum(weight.numel() * weight.element_size() for weight in model.parameters())
            with _use_runtime_options(model, runtime_options):
                rows.insert(0, _time_work(PYTORCH, size, workspace.task.build_pytorch_work(workload, model), repeats))
    if model is not None and runtime_options.device != "cpu":
        notes.append(f"PyTorch ran on the CPU, and the graphs on {runtime_options.device}.")
    threads = f"threads={runtime_options.threads}" if runtime_options.threads else "default threads"
    return Benchmark(tuple(rows), f"{works[0]}; {runtime_options.device}, {threads}, best of {repeats}", tuple(notes))


def _find_pytorch_model(workspace: Workspace, start: Bundle, reference: Any) -> tuple[Any, list[str]]:
    if not workspace.task.has_pytorch_model:
        if reference is not None:
            raise Error("This file does not say how its inputs map to a PyTorch model's. Leave reference= out.")
        return None, ["There is no row for PyTorch, since this file has no PyTorch model behind it."]
    try:
        return workspace.load_reference(reference), []
    except Error as error:
        if reference is not None:
            raise
        cause = "the model is not from the hub" if start.origin.hub_id is None else str(error).rstrip(".")
        return None, [f"There is no row for PyTorch: {cause}. Pass reference= to add it."]


@contextmanager
def _use_runtime_options(model: Any, runtime_options: RuntimeOptions) -> Iterator[None]:
    import torch

    from nbtools.patching import apply_patches
    from nbtools.patching.inference import inference_mode

    threads = torch.get_num_threads()
    torch.set_num_threads(runtime_options.threads or threads)
    try:
        with apply_patches(inference_mode(model)):
            yield
    finally:
        torch.set_num_threads(threads)


def _time_work(name: str, size: int, work: Work, repeats: int, remark: str = "") -> Timing:
    progress.report(name)
    # The first call loads the graphs and grows their memory.
    tokens = work.whole()
    calls = [work.whole, *([work.prompt] if work.prompt else [])]
    # In turns, so that other load on the machine slows both alike.
    wholes, *others = zip(*([_time_call(call, name) for call in calls] for _ in range(repeats)), strict=True)
    latency, noise = min(wholes), median(wholes) / min(wholes) - 1
    if work.prompt is None:
        return Timing(name, size, latency, noise=noise, remark=remark)
    prompt, later = min(others[0]), tokens - work.prompt()
    if later <= 0 or latency - prompt <= _LEAST_DECODE_SHARE * latency:
        return Timing(name, size, latency, prompt, None, noise, "Too few tokens for a rate. Raise max_new_tokens.")
    return Timing(name, size, latency, prompt, later / (latency - prompt), noise, remark)


def _time_call(call: Callable[[], object], name: str) -> float:
    progress.report(name)
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
