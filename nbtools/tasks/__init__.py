"""One task for each kind of model. It owns how that kind is run, generated from, verified, compared and timed.

No other package asks which kind a bundle is. Importing a task does not import torch.
"""

from nbtools.bundle.bundle import Bundle
from nbtools.tasks.causal_lm import CausalLMTask
from nbtools.tasks.extracted_module import ExtractedModuleTask
from nbtools.tasks.forward import ForwardTask
from nbtools.tasks.multimodal import MultimodalTask
from nbtools.tasks.onnx_file import OnnxFileTask
from nbtools.tasks.seq2seq import Seq2SeqTask
from nbtools.tasks.task import Task
from nbtools.tasks.text_to_audio import TextToAudioTask

TASKS: dict[str, type[Task]] = {
    "causal_lm": CausalLMTask,
    "multimodal": MultimodalTask,
    "seq2seq": Seq2SeqTask,
    "text_to_audio": TextToAudioTask,
    "forward": ForwardTask,
    "onnx_file": OnnxFileTask,
}
"""By the `task_name` of a bundle's spec."""


def find_task_type(bundle: Bundle) -> type[Task]:
    return ExtractedModuleTask if bundle.extracted else TASKS[bundle.spec.task_name]
