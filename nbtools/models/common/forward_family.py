"""The family of models that make one forward pass, and the choice of their head."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import transformers

from nbtools.base.errors import Error
from nbtools.compat.transformers_models import list_model_classes
from nbtools.conversion.family import ANY_HEAD, Family
from nbtools.conversion.loading.assets import get_config, is_placeholder_tokenizer
from nbtools.conversion.loading.checkpoints import needs_remote_code
from nbtools.parity.forward.case import ForwardCase
from nbtools.parity.forward.general import GeneralCase
from nbtools.patching import Patch

HEADS = {
    "feature-extraction": "AutoModel",
    "fill-mask": "AutoModelForMaskedLM",
    "text-classification": "AutoModelForSequenceClassification",
    "token-classification": "AutoModelForTokenClassification",
    "question-answering": "AutoModelForQuestionAnswering",
    "image-classification": "AutoModelForImageClassification",
    "image-segmentation": "AutoModelForSemanticSegmentation",
    "object-detection": "AutoModelForObjectDetection",
    "depth-estimation": "AutoModelForDepthEstimation",
    "automatic-speech-recognition": "AutoModelForCTC",
    "audio-classification": "AutoModelForAudioClassification",
    "audio-frame-classification": "AutoModelForAudioFrameClassification",
    "audio-xvector": "AutoModelForAudioXVector",
}


def load_any_processor(name: str, **options: Any) -> Any:
    """Load a processor, or else whichever of feature extractor, image processor and tokenizer is there."""
    kinds = transformers.AutoProcessor, transformers.AutoFeatureExtractor, transformers.AutoImageProcessor
    for kind in kinds:
        try:
            found = kind.from_pretrained(name, **options)
        except (OSError, ValueError, TypeError) as error:
            if needs_remote_code(error):
                raise
        else:
            if not is_placeholder_tokenizer(getattr(found, "tokenizer", found)):
                return found
    return transformers.AutoTokenizer.from_pretrained(name, **options)


def match_classes(model_type: str, *class_names: str) -> Callable[[Any, Sequence[str]], bool]:
    """Return a `Family.matches` for checkpoints of `model_type` that name one of these classes, or no class."""
    return lambda config, classes: (
        config.model_type == model_type and bool({*class_names} & {*(classes or class_names)})
    )


@dataclass(frozen=True, kw_only=True)
class ForwardFamily(Family):
    """A family of models that make one forward pass.

    Attributes:
        class_name: The transformers class of a family with one head. Without it, the tasks are keys of `HEADS`. It is
            a name because importing every model class would slow down each export.
        test_case: How parity compares the model with PyTorch.
    """

    class_name: str | None = None
    test_case: type[ForwardCase] = GeneralCase
    patches: Callable[[Any], Sequence[Patch]] = lambda model: []
    load_processor: Callable[..., Any] = load_any_processor
    layouts: Sequence[str] = ()

    def task_of(self, model: transformers.PreTrainedModel) -> str:
        return self.tasks[0] if self.class_name else self._task_for(get_config(model), type(model).__name__)

    def model_class(self, config: transformers.PreTrainedConfig, task: str | None) -> Any:
        if self.class_name:
            return getattr(transformers, self.class_name)
        stated = next(iter(config.architectures or []), "")
        if task in (None, ANY_HEAD, self._task_for(config, stated)):
            if hasattr(transformers, stated):
                return getattr(transformers, stated)
            own = [auto for auto, name in getattr(config, "auto_map", {}).items() if str(name).endswith(f".{stated}")]
            if own:
                return getattr(transformers, own[0])
            if stated and task in (None, ANY_HEAD):
                raise Error(
                    f"transformers has no class {stated}. Load the model yourself, or name its head with task=."
                )
        return getattr(transformers, HEADS.get(str(task), "AutoModel"))

    def _task_for(self, config: transformers.PreTrainedConfig, class_name: str) -> str:
        return next((task for task in self.tasks if class_name in _classes_for(task, config)), self.tasks[0])


def _classes_for(task: str, config: transformers.PreTrainedConfig) -> list[str]:
    return [kind.__name__ for kind in list_model_classes(HEADS[task], config)] if task in HEADS else []
