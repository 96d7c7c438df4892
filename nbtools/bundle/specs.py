"""What the host has to know about a model that does not generate text, to check its inputs and fill in the rest."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

Plain = bool | int | float | str


@dataclass(frozen=True)
class Axis:
    typical: int
    """A size at which to make up a sample."""
    least: int = 1
    longest: int | None = None


@dataclass(frozen=True)
class InputSpec:
    kind: Literal["ids", "mask", "values"]
    """Ids index a table, and are refused outside `span`. A mask holds ones, and zeros for padding."""
    shape: tuple[int | str, ...]
    dtype: str = "float32"
    span: tuple[float, float] = (-1, 2)
    """The least and the greatest value of a sample."""
    default: int | None = None
    """What fills it when it is left out."""
    empty_along: int | None = None
    """Set if, left out, it reaches the graph with no entries along this axis."""


@dataclass(frozen=True)
class FixedShapes:
    sizes: dict[str, int]
    outputs: dict[str, tuple[int | str | None, ...]]
    """Each output's shape as formulas over the axes, by which the padding is cut off again."""
    paddable: dict[str, bool] = field(default_factory=dict)
    """For each axis that `fix_shapes` tried: whether padding along it left the outputs as they were."""


@dataclass(frozen=True)
class AudioSpec:
    """What the host has to know about a model that makes sound from text, a step at a time."""

    kind: Literal["speech", "music"]
    sampling_rate: int | None
    """`None` for speech that ends at the spectrogram."""
    codebooks: int = 0
    keep_rate: float = 0
    """The share of its units that the prenet's dropout keeps."""
    vocoder_id: str | None = None
    vocoder_revision: str | None = None


@dataclass(frozen=True)
class ForwardSpec:
    inputs: dict[str, InputSpec]
    """By the model's keywords, which are also the graphs' names for them."""
    axes: dict[str, Axis]
    outputs: tuple[str, ...]
    """Those of the model. What only passes from one part to the next is not among them."""
    settings: dict[str, tuple[Plain, ...]] = field(default_factory=dict)
    """Other keywords of the model, each with the values at which the graphs honour it."""
    passed: dict[str, Plain] = field(default_factory=dict)
    """Those that the model got while it was traced, and that the reference needs too."""
    ignored: tuple[str, ...] = ()
    """Keywords that come from the processor, and that the model does not read either."""
    processor: str | None = None
    """The name of its class in transformers."""
    rounding: dict[str, float] = field(default_factory=dict)
    """For outputs too narrow to show their own scale: what rounding explains over all the export's samples."""
    fixed: FixedShapes | None = None
    sound: AudioSpec | None = None
