"""What a user can ask of an export."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from nbtools.base.errors import Error, unknown_name_error
from nbtools.patching import Patch

_OPSETS = range(18, 24)
_LAYOUTS = ("monolith", "merged", "split")
_FOR_SINGLE_FAMILIES = {
    "sample": "a model with a plain forward pass; task='forward' exports any model that way",
    "vocoder": "SpeechT5",
}
# What users of transformers and optimum expect among the options.
_ELSEWHERE = {
    **dict.fromkeys(("dtype", "torch_dtype", "fp16"), "An export is float32. Apply S.to_float16() afterwards."),
    **dict.fromkeys(("device", "device_map"), "An export runs on the CPU. Call s.configure(device=...) afterwards."),
    **dict.fromkeys(("output", "output_dir"), "Call s.save(folder) afterwards."),
    "token": "Log in with `hf auth login`, or set HF_TOKEN.",
    "tokenizer": "Pass it as processor=.",
}


@dataclass(frozen=True)
class Options:
    task: str | None = None
    processor: Any = None
    opset: int = 23
    layout: str | None = None
    patches: Sequence[Patch] = ()
    copy_blocks: bool = True
    revision: str | None = None
    trust_remote_code: bool = False
    cache_dir: str | os.PathLike[str] | None = None
    sample: Any = None
    vocoder: Any = None

    @property
    def hub(self) -> dict[str, Any]:
        """The keywords for `from_pretrained`."""
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code, "cache_dir": self.cache_dir}

    @property
    def for_single_families(self) -> dict[str, str]:
        """Those given that only some families take, each with what it is for."""
        return {name: use for name, use in _FOR_SINGLE_FAMILIES.items() if getattr(self, name) is not None}

    @classmethod
    def of(cls, **given: Any) -> Options:
        known = [field.name for field in fields(cls)]
        if stray := [name for name in given if name not in known]:
            if advice := _ELSEWHERE.get(stray[0]):
                raise Error(f"Unknown export option {stray[0]!r}. {advice}")
            raise unknown_name_error("export option", stray[0], known)
        return cls(**given)

    def __post_init__(self) -> None:
        if type(self.opset) is not int or self.opset not in _OPSETS:
            raise Error(f"opset={self.opset!r} is not supported. Choose from {_OPSETS[0]} to {_OPSETS[-1]}.")
        if not isinstance(self.layout, str | None) or self.layout not in (None, *_LAYOUTS):
            raise unknown_name_error("layout", self.layout, _LAYOUTS)
        if not isinstance(self.patches, Sequence):
            raise Error("patches= takes a list, such as patches=[nb.Patch(target, replacement, reason)].")
        for name in ("copy_blocks", "trust_remote_code"):
            if not isinstance(getattr(self, name), bool):
                raise Error(f"{name} must be True or False, not {getattr(self, name)!r}.")
        for name in ("task", "revision"):
            if not isinstance(getattr(self, name), str | None):
                raise Error(f"{name} must be text, not {getattr(self, name)!r}.")
        if not isinstance(self.cache_dir, str | os.PathLike | None):
            raise Error(f"cache_dir must be the path of a folder, not {self.cache_dir!r}.")
