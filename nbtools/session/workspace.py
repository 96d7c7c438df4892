"""What a session and its steps share to run things: the one live runtime, the generator and the PyTorch model."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, cast
from weakref import WeakValueDictionary

from nbtools.base.errors import Error
from nbtools.base.imports import preload
from nbtools.bundle.bundle import Bundle
from nbtools.graph.provenance import EXTRACTED
from nbtools.parity.result import Parity
from nbtools.runtime.engine import Engine
from nbtools.runtime.runner import RuntimeOptions
from nbtools.session.comparing import parity_of
from nbtools.session.verdicts import ParityCall, VerdictLog

if TYPE_CHECKING:
    from nbtools.generation.configs import Configs
    from nbtools.generation.generator import Generator
    from nbtools.generation.request import Request
    from nbtools.generation.result import Generation
    from nbtools.models.common.forward_family import ForwardFamily
    from nbtools.parity.forward.case import ForwardCase
    from nbtools.patching import Patch
    from nbtools.session.step import Step


class Workspace:
    def __init__(self, start: Bundle, model: Any = None) -> None:
        self.runtime_options = RuntimeOptions()
        self.start = start
        self.verdicts = VerdictLog()
        self.makers: WeakValueDictionary[int, Step] = WeakValueDictionary()
        """The step that made each state, by the state's id. `Step` enters itself."""
        self.earlier_steps: tuple[str, ...] = ()
        """The surgeries that a loaded folder was saved with."""
        self.patches: tuple[Patch, ...] = ()
        """Those that the export was traced with, so that parity can tell whether one is at fault."""
        self._model = model
        self._engine: Engine | None = None
        self._file: Engine | None = None

    @cached_property
    def generator(self) -> Generator:
        if self.start.forward:
            kind = self.start.origin.model_class
            if self.start.forward.sound:
                raise Error(f"{kind} makes sound, and has no slots. Pass the list of texts to generate().")
            raise Error(f"{kind} generates nothing. Use run() on what s.processor makes of your inputs.")
        if self.start.text is None:
            raise Error(
                "generate() needs a model that nbtools exported, since a plain file does not say what its inputs are "
                "for. Load the saved folder in place of its .onnx file, or use run()."
            )
        preload("nbtools.generation.choice")
        from nbtools.generation.choice import generator_for

        return generator_for(self.start.text, self.start.assets)

    @cached_property
    def configs(self) -> Configs:
        preload("nbtools.generation.configs")
        from nbtools.generation.configs import Configs

        spec = self.start.forward
        return Configs(self.start.assets, spec.processor) if spec else self.generator.configs

    def engine(self, bundle: Bundle) -> Engine:
        """For single passes, so of a single file the graphs inside. Only the latest is kept: each holds the weights."""
        if self._file and self._file.bundle.inside is not bundle.inside:
            self._file = None
        self._engine = self._kept(self._engine, bundle.inside)
        return self._engine

    def generator_of(self, bundle: Bundle) -> Generator:
        """`generator`, or for a single file one that leaves the search to it."""
        if bundle.search is None:
            self._file = None
            return self.generator
        preload("nbtools.generation.in_graph")
        from nbtools.generation.in_graph import create_in_graph_generator

        self._file = self._kept(self._file, bundle)
        return create_in_graph_generator(self._file, self.generator)

    def keep_only(self, bundle: Bundle) -> None:
        """Let go of any runtime that was loaded for another state."""
        if self._engine and self._engine.bundle is not bundle.inside:
            self._engine = None
        if self._file and self._file.bundle is not bundle:
            self._file = None

    def unload(self) -> None:
        self._engine = self._file = None

    def _kept(self, engine: Engine | None, bundle: Bundle) -> Engine:
        if engine is None or engine.bundle is not bundle or engine.runtime_options != self.runtime_options:
            return Engine(bundle, self.runtime_options)
        return engine

    def generate(self, bundle: Bundle, inputs: Any, keywords: Mapping[str, Any]) -> Generation:
        if module := next(iter(bundle.values())).metadata_props.get(EXTRACTED):
            raise Error(f"This is {module} alone, as extract cut it out, and generates nothing. Use run().")
        if bundle.forward and (generate := self._forward_family.generate):
            return generate(self.engine(bundle).with_original_names(), self.configs, inputs, keywords)
        generator = self.generator_of(bundle)
        request = generator.request(bundle, inputs, keywords)
        self.make_room(request, bundle)
        return generator.run(generator.adapter(self.engine(bundle)), request)

    def make_room(self, request: Request, bundle: Bundle) -> None:
        """Refuse what cannot fit. A runtime keeps the working memory of earlier calls, so that is given up first."""
        from nbtools.generation.limits import check_size

        try:
            check_size(request, bundle, self.runtime_options)
        except Error:
            self.unload()
            check_size(request, bundle, self.runtime_options)

    def parity(self, bundle: Bundle, before: Bundle, inputs: Any, reference: Any, keywords: dict[str, Any]) -> Parity:
        """`before` is what a foreign file is compared with, since it has no PyTorch model."""
        parity = parity_of(self, bundle, before, inputs, reference, dict(keywords))
        if not parity.ok:
            self.verdicts.add_failure(bundle, parity, self.describe_call(inputs, reference, keywords))
        return parity

    def describe_call(self, inputs: Any, reference: Any, keywords: Mapping[str, Any]) -> ParityCall:
        is_own = reference is self._model or (isinstance(reference, str) and reference == self.start.origin.hub_id)
        return ParityCall.of(inputs, None if is_own else reference, keywords)

    def forward_trial(
        self, bundle: Bundle, inputs: Any, keywords: Mapping[str, Any], reference: Any = None, variant: int = 0
    ) -> ForwardCase:
        """The PyTorch model is fetched only once the trial needs it."""
        fetch = partial(self.pytorch, reference)
        return self._forward_family.test_case(bundle, self.configs, fetch, inputs, keywords, variant)

    @property
    def _forward_family(self) -> ForwardFamily:
        preload("nbtools.models")
        from nbtools.models import FAMILIES

        return cast("ForwardFamily", FAMILIES[str(self.start.origin.family)])

    def pytorch(self, reference: Any) -> Any:
        preload("nbtools.session.exporting")
        from nbtools.session.exporting import pytorch_model

        origin = self.start.origin
        load = partial(pytorch_model, task=origin.task, family=origin.family if self.start.forward else None)
        if hasattr(type(reference), "named_parameters") and type(reference).__name__ != origin.model_class:
            return _of_another_class(load, reference, str(origin.model_class))
        if reference is not None:
            return load(reference)
        if self._model is None:
            if origin.hub_id is None:
                raise Error("This model did not come from the hub, so parity needs the PyTorch model: pass reference=.")
            self._model = load(origin.hub_id, revision=origin.revision)
        # The user may have converted their own model since the export.
        return load(self._model)


def _of_another_class(load: Callable[[Any], Any], reference: Any, exported: str) -> Any:
    try:
        return load(reference)
    except Error as error:
        raise Error(
            f"The reference is a {type(reference).__name__}, which cannot stand in for the {exported} that was "
            "exported. Pass the model that this graph came from."
        ) from error
