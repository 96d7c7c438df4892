"""What a session and its steps share to run things: the one live runtime, the generator and the PyTorch model."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, cast

from nbtools.base import progress
from nbtools.base.errors import Error
from nbtools.bundle.bundle import Bundle
from nbtools.parity import graphs
from nbtools.parity.result import Parity
from nbtools.parity.verdict import DEFAULT_MAX_KL, judge_outputs, judge_traces
from nbtools.runtime.engine import Engine
from nbtools.runtime.runner import Placement
from nbtools.session.module_parity import module_parity

if TYPE_CHECKING:
    from nbtools.families.forward_family import ForwardFamily
    from nbtools.generation.configs import Configs
    from nbtools.generation.generator import Generator
    from nbtools.generation.result import Generation
    from nbtools.parity.tasks.trial import ForwardTrial


class Workspace:
    def __init__(self, start: Bundle, model: Any = None, engine: Engine | None = None) -> None:
        self.placement = Placement()
        self._start = start
        self._model = model
        self._engine = engine
        self._file: Engine | None = None

    @cached_property
    def generator(self) -> Generator:
        if self._start.forward:
            kind = self._start.origin.model_class
            if self._start.forward.sound:
                raise Error(f"{kind} makes sound, and has no slots. Pass the list of texts to generate().")
            raise Error(f"{kind} generates nothing. Use run() on what s.processor makes of your inputs.")
        if self._start.text is None:
            raise Error(
                "generate() needs a model that nbtools exported, since a plain file does not say what its inputs are "
                "for. Load the saved folder in place of its .onnx file, or use run()."
            )
        from nbtools.generation.choice import generator_for

        return generator_for(self._start.text, self._start.assets)

    @cached_property
    def configs(self) -> Configs:
        from nbtools.generation.configs import Configs

        facts = self._start.forward
        return Configs(self._start.assets, facts.processor) if facts else self.generator.configs

    def engine(self, bundle: Bundle) -> Engine:
        """For single passes, so of a single file the graphs inside. Only the latest is kept: each holds the weights."""
        self._engine = self._kept(self._engine, bundle.inside)
        return self._engine

    def generator_of(self, bundle: Bundle) -> Generator:
        """`generator`, or for a single file one that leaves the search to it."""
        if bundle.search is None:
            self._file = None
            return self.generator
        from nbtools.generation.single_file import searching_in

        self._file = self._kept(self._file, bundle)
        return searching_in(self._file, self.generator)

    def _kept(self, engine: Engine | None, bundle: Bundle) -> Engine:
        if engine is None or engine.bundle is not bundle or engine.placement != self.placement:
            return Engine(bundle, self.placement)
        return engine

    def generate(self, bundle: Bundle, inputs: Any, keywords: Mapping[str, Any]) -> Generation:
        if bundle.cutting:
            raise Error(f"This is {bundle.cutting.module} alone, which generates nothing. Use run(), or undo extract.")
        if bundle.forward and (generate := self._forward_family.generate):
            return generate(self.engine(bundle), self.configs, inputs, keywords)
        generator = self.generator_of(bundle)
        request = generator.request(bundle, inputs, keywords)
        return generator.run(generator.host(self.engine(bundle)), request)

    def parity(self, bundle: Bundle, before: Bundle, inputs: Any, reference: Any, keywords: dict[str, Any]) -> Parity:
        """`before` is what a foreign file is compared with, since it has no PyTorch model."""
        if bundle.cutting:
            return module_parity(self, bundle, inputs, reference, keywords)
        if bundle.forward:
            return self._forward_parity(bundle, inputs, reference, keywords)
        if bundle.text is None:
            return self._graph_parity(bundle, before, inputs, reference, keywords)
        from nbtools.parity import single_file, text

        budget = _budget(keywords, DEFAULT_MAX_KL if bundle.lossy else None)
        # Loaded anew, so that the verdict is on the graphs as they are, even if someone has edited them in place.
        self._engine = self._file = None
        generator, given = self.generator_of(bundle), single_file.without_chance(bundle, keywords)
        request = text.parity_request(generator, bundle.inside, inputs, given)
        with progress.task("Parity"):
            traces = text.measure(generator, self.engine(bundle), self.pytorch(reference), request)
        return single_file.attributed(judge_traces(traces, budget), bundle, keywords)

    def forward_trial(
        self, bundle: Bundle, inputs: Any, keywords: Mapping[str, Any], reference: Any = None, variant: int = 0
    ) -> ForwardTrial:
        """The PyTorch model is fetched only once the trial needs it."""
        fetch = partial(self.pytorch, reference)
        return self._forward_family.trial(bundle, self.configs, fetch, inputs, keywords, variant)

    @property
    def _forward_family(self) -> ForwardFamily:
        from nbtools.families import FAMILIES

        return cast("ForwardFamily", FAMILIES[str(self._start.origin.family)])

    def _forward_parity(self, bundle: Bundle, inputs: Any, reference: Any, keywords: dict[str, Any]) -> Parity:
        from nbtools.parity.forward import compare

        budget, self._engine = _budget(keywords, None), None
        with progress.task("Parity"):
            return compare(self.forward_trial(bundle, inputs, keywords, reference), self.engine(bundle), budget)

    def _graph_parity(
        self, bundle: Bundle, before: Bundle, inputs: Any, reference: Any, keywords: dict[str, Any]
    ) -> Parity:
        from nbtools.session.opening import parts_of

        if not isinstance(inputs, Mapping | None):
            raise Error("This file came with no tokenizer or processor. Pass arrays by the graph's input names.")
        if reference is None and before is bundle:
            raise Error(
                "This file has no PyTorch model behind it, and no step has changed it, so there is nothing to compare. "
                "Use step.parity() on a preview, or pass another ONNX model as reference=."
            )
        others = before if reference is None else parts_of(reference)
        if len(others) != 1:
            raise Error(f"The reference has {len(others)} graphs. Pass one of them: {', '.join(others)}.")
        (other,), (model,) = others.values(), bundle.values()
        with progress.task("Parity"):
            gaps, left_out = graphs.measure(other, model, {**(inputs or {}), **keywords}, self.placement)
        earlier = "the file as opened" if before is self._start else "the graph before this step"
        return judge_outputs(gaps, left_out, bundle.lossy, earlier if reference is None else "the reference")

    def pytorch(self, reference: Any) -> Any:
        from nbtools.session.exporting import pytorch_model

        origin = self._start.origin
        load = partial(pytorch_model, task=origin.task, family=origin.family if self._start.forward else None)
        if reference is not None:
            return load(reference)
        if self._model is None:
            if origin.hub_id is None:
                raise Error("This model did not come from the hub, so parity needs the PyTorch model: pass reference=.")
            self._model = load(origin.hub_id, revision=origin.revision)
        # The user may have converted their own model since the export.
        return load(self._model)


def _budget(keywords: dict[str, Any], default: float | None) -> float | None:
    budget = keywords.pop("max_kl", default)
    if budget is not None and not (isinstance(budget, int | float) and budget >= 0):
        raise Error(f"max_kl must be a number of 0 or more, not {budget!r}.")
    return budget
