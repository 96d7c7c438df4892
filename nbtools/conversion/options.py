"""The options of an export, and their validation."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from nbtools.base.errors import Error, unknown_name_error
from nbtools.patching import Patch

_OPSETS = range(18, 24)
_LAYOUTS = ("monolith", "merged", "split")
# Options that users know from transformers and optimum, each with what to do here instead.
_ALTERNATIVES = {
    **dict.fromkeys(("dtype", "torch_dtype", "fp16"), "An export is float32. Apply S.to_float16() afterwards."),
    **dict.fromkeys(("device", "device_map"), "An export runs on the CPU. Call s.configure(device=...) afterwards."),
    **dict.fromkeys(("output", "output_dir"), "Call s.save(folder) afterwards."),
    "token": "Log in with `hf auth login`, or set HF_TOKEN.",
    "tokenizer": "Pass it as processor=.",
}


@dataclass(frozen=True)
class Options:
    """The keyword arguments of `nb.export`, which documents them."""

    task: str | None = None
    processor: Any = None
    opset: int = 23
    layout: str | None = None
    patches: Sequence[Patch] = ()
    copy_blocks: bool = True
    revision: str | None = None
    trust_remote_code: bool = False
    cache_dir: str | os.PathLike[str] | None = None
    family_options: Mapping[str, Any] = field(default_factory=dict)
    """All other keywords. Each must be one that the model's family declares in `Family.own_options`."""

    @classmethod
    def of(cls, **keywords: Any) -> Options:
        """Sort the keywords of `nb.export` into the common options and those of single families."""
        common = {name: keywords.pop(name) for name in _list_common_options() if name in keywords}
        return cls(**common, family_options=keywords)

    @property
    def hub(self) -> dict[str, Any]:
        """The keywords for `from_pretrained`."""
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code, "cache_dir": self.cache_dir}

    @property
    def sample(self) -> Any:
        """The user's example input, if any. Loading uses it before the family is known, to check a merged adapter."""
        return self.get_family_option("sample")

    def get_family_option(self, name: str, default: Any = None) -> Any:
        """Return an option that a family declares, or `default` if it was left out or is `None`."""
        value = self.family_options.get(name)
        return default if value is None else value

    def validate_names(self, declared: Collection[str]) -> None:
        """Refuse any keyword that is neither a common option nor among those that the families have `declared`."""
        for name in self.family_options:
            if name in _ALTERNATIVES and name not in declared:
                raise Error(f"Unknown export option {name!r}. {_ALTERNATIVES[name]}")
            if name not in declared:
                raise unknown_name_error("export option", name, [*_list_common_options(), *declared])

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


def _list_common_options() -> list[str]:
    return [each.name for each in fields(Options) if each.name != "family_options"]
