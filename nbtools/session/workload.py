"""The work that is timed: a generation of a set length, or one pass. Every state of a model gets the same."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from nbtools.base.errors import Error
from nbtools.base.wording import format_count
from nbtools.bundle.bundle import Bundle
from nbtools.data.dummy_inputs import collect_arrays, make_dummy_feeds
from nbtools.runtime.engine import Engine
from nbtools.runtime.forward import build_feeds
from nbtools.session.workspace import Workspace

if TYPE_CHECKING:
    from nbtools.generation.generator import Generator
    from nbtools.generation.request import Request

_NEW_TOKENS = 32


@dataclass(frozen=True)
class Work:
    """Each call returns how many tokens its result holds, over all rows."""

    description: str
    whole: Callable[[], int]
    prompt: Callable[[], int] | None = None
    """For a generation: the same, up to the first new token."""


class Workload:
    def __init__(self, workspace: Workspace, last: Bundle, inputs: Any, keywords: Mapping[str, Any]) -> None:
        """Samples are made to fit `last`, since a later state may have fixed its shapes."""
        self._workspace, self._inputs, self._keywords = workspace, inputs, dict(keywords)
        self._last = last.extracted.whole if last.extracted else last

    def on_graphs(self, bundle: Bundle, engine: Engine) -> Work:
        """`engine` runs `bundle`, which may be a single file."""
        if bundle.text:
            generator, inside = self._workspace.generator, engine
            if bundle.search:
                from nbtools.generation.in_graph import create_in_graph_generator

                generator, inside = (
                    create_in_graph_generator(engine, generator),
                    Engine(bundle.inside, engine.runtime_options),
                )
            return self._generation(generator, bundle, lambda: generator.adapter(inside))
        if bundle.forward:
            test_case = self._workspace.forward_trial(self._last, self._inputs, self._keywords)
            return _work_of(test_case, engine.with_original_names())
        ((part, model),) = bundle.items()
        given = collect_arrays(self._inputs, self._keywords)
        feeds = build_feeds(model.graph, {**make_dummy_feeds(model.graph, given), **given})
        return Work(_passes([feeds]), _counting_nothing(lambda: engine.runner(part).run(feeds)))

    def on_pytorch(self, model: Any) -> Work:
        if self._last.text:
            return self._generation(self._workspace.generator, self._last, lambda: model)
        test_case = self._workspace.forward_trial(self._last, self._inputs, self._keywords, model)
        return _work_of(test_case, None)

    def _generation(self, generator: Generator, bundle: Bundle, model: Callable[[], Any]) -> Work:
        from nbtools.parity.text.samples import build_default_inputs, fit_new_tokens

        if refused := self._keywords.keys() & {"max_length", "min_length", "streamer", "generation_config"}:
            raise Error(f"Timing takes no {min(refused)}. Use max_new_tokens, and name each other setting.")
        # A single file may have its kind of search built in, and then the other states do the same.
        built_in = self._last.search.settings if self._last.search else {}
        search: dict[str, Any] = {name: built_in[name] for name in ("num_beams", "do_sample") if name in built_in}
        given: dict[str, Any] = {"do_sample": False, **search, **self._keywords}
        inputs = self._inputs
        if inputs is None and generator.input_names[0] not in given:
            inputs = _first_row(build_default_inputs(generator, self._last.inside))

        def request(length: int) -> Request:
            settings = {**given, "max_new_tokens": length, "min_new_tokens": length}
            return generator.comparable(generator.request(bundle.inside, inputs, settings))

        def running(request: Request) -> Callable[[], int]:
            return lambda: int(generator.run(model(), request).sequences.size)

        first = request(1)
        if (length := given.get("max_new_tokens")) is None:
            length = fit_new_tokens(_NEW_TOKENS, first, generator, self._last)
        whole = request(length)
        self._workspace.make_room(whole, bundle)
        beams = f", {first.settings['num_beams']} beams" if first.uses_beams else ""
        shape = next(iter(first.inputs.values())).shape
        source = f"{format_count(shape[0], 'row')} of {' x '.join(map(str, shape[1:]))}{' tokens' * (len(shape) == 2)}"
        return Work(f"{source}, {format_count(length, 'new token')}{beams}", running(whole), running(first))


def _work_of(test_case: Any, engine: Engine | None) -> Work:
    """With no engine, PyTorch does it. Speech and music are timed over a whole generation."""
    if test_case.spec.sound:
        shape = list(test_case.feeds[0]["input_ids"].shape)
        return Work(f"One generation from input_ids {shape}", _counting_nothing(lambda: test_case.freely(engine)))
    return Work(
        _passes(test_case.feeds),
        _counting_nothing(lambda: test_case.actual(engine) if engine else test_case.expected()),
    )


def _first_row(samples: Any) -> Any:
    return {name: array[:1] for name, array in samples.items()} if isinstance(samples, Mapping) else samples[:1]


def _passes(feeds: Any) -> str:
    shapes = ", ".join(f"{name} {list(np.shape(array))}" for name, array in list(feeds[0].items())[:3])
    return f"{'One pass' if len(feeds) == 1 else f'{len(feeds)} passes'}{f' on {shapes}' if shapes else ''}"


def _counting_nothing(run: Callable[[], object]) -> Callable[[], int]:
    def counting() -> int:
        run()
        return 0

    return counting
