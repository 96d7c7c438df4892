"""The bundle: a model's graphs and all that describes them, at one point of a session's history."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import onnx_ir as ir

from nbtools.base.display import Displayable
from nbtools.base.errors import Error, unknown_name_error
from nbtools.bundle.in_graph_search import InGraphSearch
from nbtools.bundle.roles import Port, Role
from nbtools.bundle.specs import ForwardSpec, ModelSpec, TextSpec
from nbtools.bundle.state import CacheSpec, StateSpec
from nbtools.graph.values import dims_of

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
    """One patch that was active while the model was traced."""

    name: str
    reason: str
    hits: int | None
    """How often it was called while tracing; `None` for a plain value, whose reads cannot be counted."""


@dataclass(frozen=True, repr=False)
class ExportRecord(Displayable):
    """How the export went.

    Attributes:
        patches: The patches that were active while tracing, each with its `name`, its `reason` and its `hits`.
        notes: What a user should know of the export, such as a fallback that it took.
    """

    patches: tuple[PatchUse, ...] = ()
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class ExtractedModule:
    """Where the graph that `extract` made came from."""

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
    """For each graph, the roles of its inputs and outputs, by their names."""
    origin: Origin = Origin()
    spec: ModelSpec = field(default_factory=ModelSpec)
    record: ExportRecord = ExportRecord()
    assets: Mapping[str, bytes] = field(default_factory=dict)
    """The model, generation and processor configs, by file name."""
    lossy: bool = False
    """Whether a lossy surgery has been applied."""
    search: InGraphSearch | None = None
    """Set for a single file, whose one graph runs a whole generation. Only the graphs in `inner` have roles then."""
    inner: Bundle | None = None
    """With `search`: the graphs that were put into the single file. They share its weights."""
    extracted: ExtractedModule | None = None
    """Set by `extract`, so that parity can feed the module its real inputs. It is not saved."""
    cache: CacheSpec = field(default_factory=CacheSpec)
    """The decoder's state, and the layout of its KV cache."""
    opened_from: str = ""
    """The name of the file or folder that it was loaded from. It is not saved."""

    def __post_init__(self) -> None:
        # A surgery may add or remove state inputs, and the declaration has to cover exactly those that exist.
        object.__setattr__(self, "cache", self.cache.for_ports(self.ports))

    def __getitem__(self, part: str) -> ir.Model:
        if not isinstance(part, str) or part not in self.parts:
            raise _UnknownPart(*unknown_name_error("part", part, self.parts).args)
        return self.parts[part]

    def __iter__(self) -> Iterator[str]:
        return iter(self.parts)

    def __len__(self) -> int:
        return len(self.parts)

    @property
    def title(self) -> str:
        """What headings call the model."""
        return self.origin.hub_id or self.origin.model_class or self.opened_from or "an ONNX model"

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

    @cached_property
    def states(self) -> Mapping[Port, StateSpec]:
        """The declared states, by the port of the input that takes each."""
        return {state.port: state for state in self.cache.states}

    def part_with(self, *roles: Role) -> str:
        """Return the name of the first graph that has an input or output with one of `roles`."""
        if part := next((part for part in self if self.named(part, *roles)), None):
            return part
        raise Error(f"No graph has an input or output for the {roles[0]} any more. Undo the surgery that removed it.")

    @property
    def decoder(self) -> str:
        """The name of the graph that runs a decode step."""
        for part in self:
            roles = {port.role for port in self.ports.get(part, {}).values()}
            # A decoder of audio has neither token ids nor logits, and is known by its state.
            if (
                Role.LOGITS in roles
                or Role.LAST_LOGITS in roles
                or (Role.PRESENT in roles and Role.TOKENS not in roles)
            ):
                return part
        return self.part_with(Role.LOGITS)

    def named(self, part: str, *roles: Role) -> dict[str, Port]:
        """Return the inputs and outputs of `part` that have one of `roles`, by name."""
        return {name: port for name, port in self.ports.get(part, {}).items() if port.role in roles}

    def find_fixed_size(self, part: str, role: Role, axis: int) -> int | None:
        """Return the size of `axis` in the first input of `part` that has `role`, or `None` if it is dynamic."""
        names = self.named(part, role)
        dims = next((dims_of(value) for value in self[part].graph.inputs if value.name in names), None) or []
        size = dims[axis] if -len(dims) <= axis < len(dims) else None
        return size if isinstance(size, int) else None
