"""What the families share whose models make one forward pass, with a choice of heads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import transformers

from nbtools.base.errors import Error
from nbtools.compat.transformers_models import list_model_classes
from nbtools.conversion.family import ANY_HEAD, Family
from nbtools.conversion.loading.assets import config_of, is_made_up
from nbtools.conversion.loading.checkpoints import wants_trust
from nbtools.parity.forward.case import ForwardCase
from nbtools.parity.forward.general import GeneralCase
from nbtools.patching import Patch

if TYPE_CHECKING:
    pass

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


def any_processor(name: str, **options: Any) -> Any:
    """Many checkpoints have only one half of the processor that their model type names."""
    kinds = transformers.AutoProcessor, transformers.AutoFeatureExtractor, transformers.AutoImageProcessor
    for kind in kinds:
        try:
            found = kind.from_pretrained(name, **options)
        except (OSError, ValueError, TypeError) as error:
            if wants_trust(error):
                raise
        else:
            if not is_made_up(getattr(found, "tokenizer", found)):
                return found
    return transformers.AutoTokenizer.from_pretrained(name, **options)


def only(model_type: str, *class_names: str) -> Callable[[Any, Sequence[str]], bool]:
    return lambda config, classes: (
        config.model_type == model_type and bool({*class_names} & {*(classes or class_names)})
    )


@dataclass(frozen=True, kw_only=True)
class ForwardFamily(Family):
    """With a `class_name` it has one head. Without, its tasks are among `HEADS`."""

    class_name: str | None = None
    """By name, since importing every model's class would slow each export down."""
    test_case: type[ForwardCase] = GeneralCase
    """How parity compares it with PyTorch."""
    patches: Callable[[Any], Sequence[Patch]] = lambda model: []
    load_processor: Callable[..., Any] = any_processor
    layouts: Sequence[str] = ()

    def task_of(self, model: Any) -> str:
        return self.tasks[0] if self.class_name else self._task_for(config_of(model), type(model).__name__)

    def model_class(self, config: Any, task: str | None) -> Any:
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

    def _task_for(self, config: Any, class_name: str) -> str:
        return next((task for task in self.tasks if class_name in _classes_for(task, config)), self.tasks[0])


def _classes_for(task: str, config: Any) -> list[str]:
    return [kind.__name__ for kind in list_model_classes(HEADS[task], config)] if task in HEADS else []
