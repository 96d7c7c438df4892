"""In a widget, advice names the button, field or tab, and not a Python call."""

import re
from pathlib import Path

import pytest

import nbtools as nb
from nbtools.render.page import Code, Page, Table, Text
from nbtools.surgery.definition import SURGERIES
from nbtools.widgets import advice
from nbtools.widgets.advice import CONTROLS, FIELDS, NEEDS_PYTHON, reword_advice
from nbtools.widgets.workbench.dom.elements import result_html
from tests.widgets.messages import list_messages

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("Apply S.static_cache() first.", "Apply static_cache (in the workbench's Surgeries tab) first."),
        (
            "Raise max_new_tokens, or use generation_loop().",
            "Raise New tokens, or use generation_loop (in the workbench's Surgeries tab).",
        ),
        ("For the modules, use step.blame().", "For the modules, click Blame in the workbench's Diagnose tab."),
        ("Parity needs the PyTorch model: pass reference=.", "Parity needs the PyTorch model: fill in Reference."),
        ("For plain int8, pass exclude=[].", "For plain int8, set exclude to []."),
        ("Export it without layout=.", "Export it without the export option layout."),
        (
            "Switch them on with patches.enable('a') and patches.enable('b').",
            "Switch them on under Patches, and click Run all.",
        ),
        ("It is lost. Export it with processor=.", "It is lost. Export it with processor= (only from Python)."),
    ],
)
def test_a_call_becomes_its_control(written, shown):
    assert reword_advice(written) == shown


@pytest.mark.parametrize(
    "text",
    [
        "The prompt 'Use s.parity() and pass reference=.' differs at its third token.",
        "Tracing failed in mlp (model.py:7: return self.run(x, part=1).view()): no such operator.",
        "The decoder does not match at batch_size=1, sequence_length=6.",
        "The last step is now quantize_weights(bits=4).",
        "Write each entry as name=..., with commas between them.",
        "out/s.save/nb.load does not exist.",
    ],
)
def test_the_users_text_and_plain_facts_stay(text):
    assert reword_advice(text) == text


def test_a_results_paragraphs_are_reworded_and_its_data_is_not():
    call = "Use step.blame()."
    html = result_html(Page("", [Page("", [Text(call)]), Table(("",), [(call,)]), Code(call)])).html
    assert (html.count("Click Blame"), html.count(call)) == (1, 2)


def test_every_message_of_the_library_names_a_control_or_says_that_it_takes_python():
    calls = "|".join([*SURGERIES, *CONTROLS, "configure", "benchmark", "inspect"])
    python = re.compile(rf"(?<![\w./])((s|S|nb|step)\.[a-z_]{{3,}}|({calls})\(\)|[a-z_]+=(?=[ .,;:]|$))")
    advising = [each for each in list_messages() if python.search(each)]
    sentences = [part for each in advising for part in re.split(r"(?<=\.) (?=[A-Z])", reword_advice(each))]
    assert len(advising) > 200
    assert [each for each in sentences if python.search(each) and NEEDS_PYTHON not in each] == []


def test_every_special_wording_still_has_its_message():
    # The calls in this message are put together, so its source does not show them.
    messages = [*list_messages(), "Switch it on with patches.enable('a')."]
    assert [phrase for phrase in advice.PHRASES if not any(re.search(phrase, each) for each in messages)] == []


def test_every_control_that_advice_names_is_drawn_by_a_panel():
    panels = "".join(file.read_text("utf-8") for file in Path(advice.__file__).parent.glob("workbench/**/*.py"))
    named = [*(label for pair in CONTROLS.values() for label in pair), *FIELDS.values()]
    named += ["Run all", "Patches", "Undo", "Replace the step", "Your data", "Speaker"]
    assert [label for label in named if f'"{label}' not in panels] == []


def test_the_workbench_shows_no_python_call_when_its_buttons_fail(session, mouse_on):
    mouse = mouse_on(nb.workbench(session))
    mouse.click("tab Diagnose", "Locate")
    assert "Preview a step in the workbench's Surgeries tab, or name another ONNX model in the Ref" in mouse.error
    mouse.click("tab Model")
    mouse.type("model", "hf://owner")
    mouse.click("Open")
    assert mouse.error.endswith("Write hf://owner/name/onnx/model.onnx.")


def test_a_view_shows_no_python_call_either(session):
    widget = session.view().widget
    widget.error = "Use s.inspect(...).view(), which also takes overlay=."
    assert widget.error == "Click Run in the view."
