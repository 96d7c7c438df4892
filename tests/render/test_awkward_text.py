"""Prompts, tokens and names stay text in every result and plot. tests/browser/test_awkward_text.py has MathJax."""

from dataclasses import replace
from html.parser import HTMLParser
from io import BytesIO

import numpy as np
import onnx_ir as ir
import pytest
from matplotlib.text import Text

import nbtools as nb
from nbtools import surgery as S
from nbtools.generation.result import Alignment, Generation, Generations, Segment, Stay
from nbtools.graph import provenance
from nbtools.parity.forward.embeddings import Similarities
from nbtools.parity.forward.general import Labels, Ranking, Scores, TokenLabel
from nbtools.parity.forward.transcripts import Transcripts
from nbtools.parity.locate.location import Depth, Location
from nbtools.parity.measurements import Trace
from nbtools.parity.result import Parity
from nbtools.render import to_text
from nbtools.render.page import Page, Table
from nbtools.session.breakage import Breakage
from nbtools.surgery.definition import SURGERIES
from tests.widgets.files import silu_file

FORMULA = r"$\q$"  # matplotlib raises if it takes this for a formula
MARKUP = "</script><b x=\"'>&lt;"
AWKWARD = f"{FORMULA}{MARKUP}\\\n模型\x1b[2J\u202e{FORMULA}"


def of_a_file(folder):
    model = ir.load(silu_file(folder / "toy.onnx", module=AWKWARD))
    for value in (model.graph.inputs[0], model.graph.outputs[0], model.graph.initializers["w"]):
        value.name = f"{AWKWARD}{value.name}{FORMULA}"
    for node in model.graph:
        node.name = AWKWARD + node.name
        node.metadata_props[provenance.SOURCE] = AWKWARD
    ir.save(model, folder / "toy.onnx")
    session = nb.load(folder / "toy.onnx")

    @S.define(promise="lossy")
    def scale(draft, label: str):
        (name,) = draft.graph.initializers
        draft.set_weight(name, draft.weight(name) * np.float32([1, 2]))
        draft.skip(draft.graph[1], label)

    scale.__doc__ = AWKWARD
    step = session.apply(SURGERIES.pop("scale")(AWKWARD))
    view = session.view(AWKWARD)
    view.select(f"{AWKWARD}project")
    results = [session, session.bundle, session.history, session.recipe, session.sizes(), session.profile(), step]
    results += [session.benchmark(repeats=1), Breakage(step, 1, step.parity()), step.surgery, step.diff, step.view()]
    return [*results, step.parity(), step.blame(), view, view.selection, nb.Patch("os.sep", "/", AWKWARD)]


def of_a_model(parity):
    """A real tokenizer would cut the text up, so these are made by hand."""
    texts, ones, depth = [AWKWARD, AWKWARD + "!"], np.ones(2), Depth(AWKWARD, 1.0)
    generation = Generation(
        np.ones((1, 2)),
        [AWKWARD],
        segments=[[Segment(0, 1, AWKWARD)]],
        alignments=[Alignment(texts, ones, np.eye(2), 1, None)],
    )
    said = {"summary": AWKWARD, "harm": 0}
    exhibits = [
        Labels(**said, rankings=[Ranking(texts, [1, 0], [1, 0], AWKWARD)]),
        Labels(**said, rankings=[Ranking(texts, [1, 0], [0, 1], AWKWARD, [TokenLabel(AWKWARD, *texts)], AWKWARD)]),
        Scores(**said, inputs=texts, expected=[1, -2], actual=[1, 2]),
        Similarities(**said, title="Cosines", rows=texts, columns=texts[::-1], expected=np.eye(2), actual=np.eye(2)),
        Transcripts(**said, expected=texts, actual=texts, sources=[ones, ones], inputs=texts),
    ]
    bundle = nb.load("tests/bundle/format_1").bundle
    return [
        generation,
        Generations([generation], [Stay(0, 0, 1, AWKWARD)], 1),
        (location := Location(AWKWARD, AWKWARD, "model", depth, (depth,), 0.1, bundle, AWKWARD, AWKWARD)),
        replace(location, reference=AWKWARD, first_nan=AWKWARD, non_finite=AWKWARD),
        Parity("broken", AWKWARD, (Trace(texts, 1, ones, ones, ones, 0.1, texts, texts, None),)),
        *(replace(parity, verdict=AWKWARD, exhibit=exhibit) for exhibit in exhibits),
    ]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    made = of_a_file(tmp_path_factory.mktemp("awkward"))
    return [*made, *of_a_model(next(each for each in made if isinstance(each, Parity)))]


class Reader(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_html_shows_it_and_keeps_mathjax_out(results):
    for result in results:
        page = Reader(result._repr_html_())
        assert "</script><b x=" in page.text, type(result)
        assert not {"b", "script"} & {tag for tag, _ in page.tags}, type(result)
        assert "mathjax_ignore" in page.tags[0][1]["class"].split()
        assert not {"\x1b", "\u202e"} & set(page.text), type(result)


def test_it_cannot_steer_a_terminal(results):
    shown = "".join(map(repr, results))
    assert "模型\\x1b[2J\\u202e" in shown
    assert not {"\x1b", "\u202e"} & set(shown)


@pytest.mark.filterwarnings("error:Glyph")
def test_plots_draw_it_as_it_is(results):
    for result in (each for each in results if hasattr(each, "plot")):
        figure = result.plot()
        figure.savefig(BytesIO(), format="raw", dpi=20)
        assert any("$\\" in text.get_text() for text in figure.findobj(Text) if not text.get_parse_math()), type(result)


def test_columns_line_up_in_a_terminal():
    table = Table(("", ""), [("模型", "a"), ("e\N{COMBINING ACUTE ACCENT}", "b"), ("\n", "c")])
    assert to_text(Page("", [table])).splitlines()[1:] == [
        "  模型  a",
        "  e\N{COMBINING ACUTE ACCENT}     b",
        "  \\n    c",
    ]
