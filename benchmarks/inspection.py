"""How long a search, a clicked value and an overlay take on SmolLM2, beside exposing the value in a whole session."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import onnx_ir as ir

import nbtools as nb
from benchmarks.common import MODELS, THREADS, Spread, print_table, seconds
from nbtools import surgery as S
from nbtools.graph.numbers.results import OVERLAYS
from nbtools.runtime.probe import ProbingEngine
from nbtools.runtime.runner import RuntimeOptions
from nbtools.session.inspection import Inspection

Row = tuple[str, str, str]

SENTENCE = "The lighthouse keeper climbed the stairs every evening, and counted the ships that passed. "
QUERIES = ("input_ids", "layers.15.mlp", "MatMul", "weight", "e")
CLICKED_NODES = 12


def run(rounds: int) -> None:
    print_table(("SmolLM2", "Measured", "Target"), list(measure(nb.export(MODELS["SmolLM2"]), rounds)))


def measure(session: nb.Session, rounds: int) -> Iterator[Row]:
    def repeat(take: Callable[[], float]) -> str:
        return f"{Spread([take() for _ in range(rounds)])} s"

    def search() -> float:
        view = session.view()
        return max(seconds(partial(view.search, text)) for text in QUERIES)

    def show_overlay(name: str) -> float:
        return seconds(lambda: session.view(overlay=name))

    session.configure(threads=THREADS)
    # This loads the tokenizer and the PyTorch model.
    session.view(overlay="error")
    yield "The slowest search in a new view", repeat(search), "0.2 s"
    for text in (SENTENCE, 16 * SENTENCE):
        inspect, tokens = partial(session.inspect, text), len(session.processor(text).input_ids)
        yield f"The first run, on {tokens} tokens", repeat(partial(seconds, inspect)), ""
        yield "The slowest click after it", repeat(partial(_click_around, session, inspect)), "1 s"
    yield "One value from a new session on the whole graph", repeat(partial(seconds, partial(_expose, session))), ""
    for name in OVERLAYS:
        yield f'`s.view(overlay="{name}")`, with its run', repeat(partial(show_overlay, name)), "3 s"
    session.apply(S.fuse_norms())
    yield "The error against the model before a step", repeat(partial(show_overlay, "error")), "3 s"
    session.undo()


def _click_around(session: nb.Session, inspect: Callable[[], Inspection]) -> float:
    """Time the cards of nodes all over the graph, the logits, the largest weight and an attention. Take the worst."""
    values, graph = inspect(), session.bundle["decoder"].graph

    def click(value: ir.Value) -> None:
        values.summarize_value(value)
        values.map_value(value)
        if node := value.producer():
            values.map_attention(node)

    weight = max(graph.initializers.values(), key=lambda value: value.const_value.size if value.const_value else 0)
    attention = next(node for node in graph if node.op_type == "Attention")
    nodes = [*list(graph)[:: len(graph) // CLICKED_NODES], attention]
    return max(seconds(partial(click, value)) for value in (*(n.outputs[0] for n in nodes), graph.outputs[0], weight))


def _expose(session: nb.Session) -> None:
    """What a click would cost without segments."""
    graph = session.bundle["decoder"].graph
    wanted = graph[len(graph) // 2].outputs[0]
    engine = ProbingEngine(
        session.bundle, RuntimeOptions(threads=THREADS), lambda value: value is wanted, lambda *_: None
    )
    session.task.run(engine, session.processor(SENTENCE, return_tensors="np"))
