"""The default target: the session's graphs as they are, for a program that calls ONNX Runtime itself."""

from __future__ import annotations

from nbtools.bundle.bundle import Bundle
from nbtools.targets.card.forward_program import write_forward_program, write_listing_program
from nbtools.targets.card.generation_program import can_write_generation_program, write_generation_program
from nbtools.targets.target import Target
from nbtools.tasks.task import Task


class OnnxRuntime(Target):
    """It takes every model."""

    name = "onnxruntime"
    library = "onnx"

    def write_program(self, bundle: Bundle, task: Task) -> str:
        if bundle.search is not None:
            return f"{bundle.search.snippet}\nprint(sequences)"
        if task.generates_text and can_write_generation_program(bundle):
            return write_generation_program(bundle)
        if task.is_single_pass and (program := write_forward_program(bundle)):
            return program
        return write_listing_program(bundle)
