"""What a front end should ask a user for: texts, images or audio where a processor can prepare them, else tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from nbtools.bundle.storage.assets import CUSTOM_PROCESSOR

InputKind = Literal["text", "audio", "image"]
MediaKind = Literal["audio", "image"]

_PROCESSOR_CONFIGS = ("preprocessor_config.json", "processor_config.json")
# What marks each kind's processor in those files. Older image processors call themselves feature extractors.
_PROCESSOR_KEYS = {"image": (b'"image_processor_type"', b'"do_resize"'), "audio": (b'"sampling_rate"',)}


@dataclass(frozen=True)
class TensorInput:
    """An input that is given as an array. `type` is such as "int64 [batch_size, 8]"."""

    name: str
    type: str
    is_optional: bool = False

    @classmethod
    def of(cls, name: str, dtype: str, shape: Sequence[object] | None, is_optional: bool = False) -> TensorInput:
        axes = "" if shape is None else f" [{', '.join('?' if dim is None else str(dim) for dim in shape)}]"
        return cls(name, dtype + axes, is_optional)


@dataclass(frozen=True)
class SecondText:
    """Text that goes with the main inputs, under the keyword `keyword`: one on each line, or else one in all."""

    keyword: str
    label: str
    is_per_line: bool = True
    is_required: bool = True


@dataclass(frozen=True)
class AcceptedInputs:
    """The inputs of one model.

    Attributes:
        kind: What it takes, or `None` if it takes only `tensors`.
        label: What those inputs are called, such as "Prompts" or "Questions".
        media_kind: What a prompt may hold beside its text.
        second_text: The text that goes with each input, as the context of a question does.
        is_chat: Whether it is a decoder with a chat template.
        tensors: Its inputs by keyword, if it has no `kind`.
    """

    kind: InputKind | None = None
    label: str = ""
    media_kind: MediaKind | None = None
    second_text: SecondText | None = None
    is_chat: bool = False
    tensors: Sequence[TensorInput] = ()


LABELS = {"text": "Prompts", "audio": "Audio", "image": "Images"}


def has_processor(assets: Mapping[str, bytes], kind: InputKind) -> bool:
    """Tell from the saved files whether inputs of this kind can be prepared. Loading them would import transformers."""
    # A processor that is custom code lives only in the session that exported it.
    if CUSTOM_PROCESSOR in assets and not hasattr(assets, "processor"):
        return False
    if kind == "text":
        return "tokenizer_config.json" in assets or "tokenizer.json" in assets
    return any(key in assets.get(name, b"") for name in _PROCESSOR_CONFIGS for key in _PROCESSOR_KEYS[kind])


def has_chat_template(assets: Mapping[str, bytes]) -> bool:
    """A template has a file of its own, or in older checkpoints stands in the tokenizer's config."""
    is_in_config = b'"chat_template": "' in assets.get("tokenizer_config.json", b"")
    return is_in_config or bool(assets.keys() & {"chat_template.jinja", "chat_template.json"})
