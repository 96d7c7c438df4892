"""Judge one architecture in a forked process, with a cap on its CPU time and its memory."""

from __future__ import annotations

import multiprocessing
import resource
import signal
from multiprocessing.connection import Connection

import psutil

from benchmarks.sweep.judging import judge_architecture
from benchmarks.sweep.results import Outcome

# A process that waits forever uses no CPU time. The factor leaves room for a busy machine.
_WALL_TIME_FACTOR = 10


def judge_in_child(
    mapping: str, model_type: str, *, seconds: int, gigabytes: float, build_only: bool = False
) -> tuple[Outcome, str, float]:
    """Return the outcome, its cause and the CPU seconds. The child inherits this process's imports."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_work, args=(sender, mapping, model_type, seconds, gigabytes, build_only))
    before = _measure_child_seconds()
    child.start()
    sender.close()
    messages = []
    try:
        while receiver.poll(seconds * _WALL_TIME_FACTOR):
            messages.append(receiver.recv())
    except EOFError:
        child.join()
    finally:
        is_stuck = child.is_alive()
        child.kill()
        child.join()
        receiver.close()
    spent = round(_measure_child_seconds() - before, 1)
    if messages and messages[-1] is not None:
        return *messages[-1], spent
    is_late = is_stuck or child.exitcode == -signal.SIGXCPU
    cause = f"It took over {seconds} s." if is_late else f"Its process ended with the status {child.exitcode}."
    if not messages:
        return Outcome.NOT_RUN, cause, spent
    return Outcome.OVER_LIMIT if is_late else Outcome.CRASHED, cause, spent


def _work(sender: Connection, mapping: str, model_type: str, seconds: int, gigabytes: float, build_only: bool) -> None:
    """Send `None` once PyTorch has run the model, and then the outcome."""
    _lower_limit(resource.RLIMIT_CORE, 0)
    _lower_limit(resource.RLIMIT_CPU, seconds)
    _lower_limit(resource.RLIMIT_AS, psutil.Process().memory_info().vms + int(gigabytes * 2**30))
    sender.send(judge_architecture(mapping, model_type, lambda: sender.send(None), build_only=build_only))


def _lower_limit(kind: int, limit: int) -> None:
    _, hard = resource.getrlimit(kind)
    resource.setrlimit(kind, (limit if hard == resource.RLIM_INFINITY else min(limit, hard), hard))


def _measure_child_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
