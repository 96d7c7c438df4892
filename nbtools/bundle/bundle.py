"""The state of a model at one point of its history."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

import onnx_ir as ir

from nbtools.base.display import Displayable
from nbtools.base.errors import Error, unknown_name_error
from nbtools.bundle.in_graph_search import InGraphSearch
from nbtools.bundle.roles import Port, Role
from nbtools.bundle.specs import ForwardSpec

DECODER = "decoder"
ENCODER = "encoder"
MODEL = "model"

Limit = Literal["rows", "length", "source_length"]


class _UnknownPart(Error, KeyError):
    """Also a `KeyError`, on which `in` and `get` depend."""


@dataclass(frozen=True)
class Origin:
    """Where the model came from. Only a hub id is kept: a folder's path means nothing on another machine."""

    family: str | None = None
    task: str | None = None
    model_class: str | None = None
    hub_id: str | None = None
    revision: str | None = None


@dataclass(frozen=True)
class EncoderInputSpec:
    """What an encoder-decoder reads."""

    name: str
    """The PyTorch model's keyword for it."""
    kind: Literal["text", "audio", "image"]
    is_masked: bool
    """Whether it varies in length, and so has a mask."""
    vocab_size: int | None = None
    longest: int | None = None
    shifted_after: int | None = None
    """Set if the decoder's default input is the source moved one place right, behind this token, as in BART."""


@dataclass(frozen=True)
class TextSpec:
    """What the host has to know about a decoder, to check its inputs and fill in their defaults."""

    vocab_size: int
    declared_positions: int | None = None
    has_position_table: bool = False
    default_positions: Literal["count", "mask"] | None = "count"
    """What the PyTorch model takes when given no positions: a plain count, a count of real tokens, or neither."""
    source: EncoderInputSpec | None = None
    thresholds: tuple[int, ...] = ()
    """The total lengths, in rising order, beyond which the config changes the model's behaviour: attention windows and
    chunks, RoPE switches, T5's largest distance. A test crosses one by going from that length to a greater one."""
    rope_changes_after: int | None = None
    """Set for longrope and dynamic RoPE. A forward pass takes its frequencies from the largest position in the whole
    batch, and they change once that position reaches this number. From there on, a token's logits depend on the other
    rows, and on how many tokens share its pass."""
    has_dynamic_rope: bool = False
    """Whether the frequencies go on changing with each further position. Longrope switches only once."""
    rebuilds_cache_after: int | None = None
    """Set if the model's own `generate` discards its KV cache on the way past this length, as Phi-3 does for longrope.
    When the cache holds at most this many tokens and a step would bring it to more, that step runs the whole sequence
    again as one prefill, with the same mask and positions. Padding counts, so all rows do it in the same step. A longer
    prompt never causes it. `Decoding` does the same by itself."""
    generate_positions: Literal["count", "mask"] = "mask"
    """The positions in the model's own `generate`. transformers counts them from the mask, but passes none to a
    `forward` that hides `position_ids` in `**kwargs`, and such a model then counts its padding too."""
    ignored_inputs: tuple[str, ...] = ()
    """Keywords that the PyTorch model accepts and ignores, such as a tokenizer's `token_type_ids` for Llama."""
    zero_default_inputs: tuple[str, ...] = ()
    """Keywords that it reads, and for which all zeros is the same as leaving them out, which is what the graph does."""
    verified_limits: Mapping[Limit, int] = field(default_factory=dict)
    """Where tracing assumed something of a size that was too large to try: the largest size known to keep it."""


@dataclass(frozen=True)
class PatchUse:
    name: str
    reason: str
    hits: int | None
    """How often it was called while tracing; `None` for a plain value, whose reads cannot be counted."""


@dataclass(frozen=True, repr=False)
class ExportRecord(Displayable):
    """How the export went: its patches, and what it has to say for itself."""

    patches: tuple[PatchUse, ...] = ()
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class ExtractedModule:
    """Where a module that stands alone was cut from."""

    module: str
    whole: Bundle
    part: str
    ports: Mapping[str, str]
    """For each of the module's inputs and outputs, the name of that value in the whole graph."""


@dataclass(frozen=True, eq=False, repr=False)
class Bundle(Displayable, Mapping[str, ir.Model]):
    """Named graphs with all that is needed to run them. It is never changed: a surgery makes a new one."""

    parts: Mapping[str, ir.Model]
    ports: Mapping[str, Mapping[str, Port]] = field(default_factory=dict)
    origin: Origin = Origin()
    text: TextSpec | None = None
    record: ExportRecord = ExportRecord()
    assets: Mapping[str, bytes] = field(default_factory=dict)
    """The model, generation and processor configs, by file name."""
    lossy: bool = False
    forward: ForwardSpec | None = None
    """Set in place of `text` for an export that does not generate text. A foreign file has neither."""
    search: InGraphSearch | None = None
    """Set if the one part is a whole generation. That part has no roles: they stay with `inner`."""
    inner: Bundle | None = None
    """With `search`: the graphs that were put into the one part. They share its weights."""
    extracted: ExtractedModule | None = None
    """Set by `extract`, so that parity can feed the module its real inputs. It is not saved."""

    def __getitem__(self, part: str) -> ir.Model:
        if not isinstance(part, str) or part not in self.parts:
            raise _UnknownPart(*unknown_name_error("part", part, self.parts).args)
        return self.parts[part]

    def __iter__(self) -> Iterator[str]:
        return iter(self.parts)

    def __len__(self) -> int:
        return len(self.parts)

    @property
    def inside(self) -> Bundle:
        """The graphs that run one pass at a time: those within a single file, or else these themselves."""
        return self if self.inner is None else self.inner

    def part_with(self, *roles: Role) -> str:
        """The first part that has a port with one of `roles`."""
        if part := next((part for part in self if self.named(part, *roles)), None):
            return part
        raise Error(f"No graph has a port for the {roles[0]} any more. Undo the surgery that removed it.")

    @property
    def decoder(self) -> str:
        """The part that gives the logits."""
        return self.part_with(Role.LOGITS, Role.LAST_LOGITS)

    def named(self, part: str, *roles: Role) -> dict[str, Port]:
        """The ports of `part` that have one of `roles`, by name."""
        return {name: port for name, port in self.ports.get(part, {}).items() if port.role in roles}
