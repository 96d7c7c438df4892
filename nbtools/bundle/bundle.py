"""The state of a model at one point of its history."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from nbtools.base.display import Displayable
from nbtools.base.errors import Error, unknown_name_error
from nbtools.bundle.in_graph_search import InGraphSearch
from nbtools.bundle.roles import Port, Role
from nbtools.bundle.specs import ForwardSpec, ModelSpec, TextSpec

DECODER = "decoder"
ENCODER = "encoder"
MODEL = "model"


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
    spec: ModelSpec = field(default_factory=ModelSpec)
    record: ExportRecord = ExportRecord()
    assets: Mapping[str, bytes] = field(default_factory=dict)
    """The model, generation and processor configs, by file name."""
    lossy: bool = False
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
    def text_spec(self) -> TextSpec:
        """`spec`, for code that works only on a model that generates text."""
        if not isinstance(self.spec, TextSpec):
            raise Error("This needs an export of a model that generates text. Load its saved folder, or export one.")
        return self.spec

    @property
    def forward_spec(self) -> ForwardSpec:
        """`spec`, for code that works only on a model that does not generate text."""
        if not isinstance(self.spec, ForwardSpec):
            raise Error("This needs an export of a model that does not generate text. Load its folder, or export one.")
        return self.spec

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
