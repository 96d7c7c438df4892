"""What holds for every family whose models make one forward pass. A new tiny model is tested by being registered."""

import numpy as np
import onnx
import pytest
import torch
from matplotlib.text import Text

import nbtools as nb
from tests.forward import inputs_for, outputs_of
from tests.models import ONE_PASS, altered, assert_close, exported
from tests.surgery.applicability import NOTHING_TO_OPTIMIZE

pytestmark = pytest.mark.quick(name=["bert", "resnet"])

LAYOUTS = [*((name, {}) for name in ONE_PASS), ("clip", {"layout": "split"}), ("sam", {"layout": "split"})]
each_layout = pytest.mark.parametrize(("name", "options"), LAYOUTS, ids=str)
each_model = pytest.mark.parametrize("name", ONE_PASS)


def test_no_tiny_model_drops_out_of_the_list_that_these_tests_run_over():
    text = {"bert", "sentence-transformers", "sentence-transformers-clip"}
    images = {"vit", "resnet", "clip", "sam", "mgp-str", "vitpose"}
    audio = {"wav2vec2", "wavlm", "wavlm-classification", "wavlm-xvector"}
    assert text | images | audio <= set(ONE_PASS)


@each_layout
@pytest.mark.parametrize(("rows", "length"), [(1, 1), (2, 17), (5, 2), (4, 41)])
def test_matches_pytorch_at_sizes_that_were_not_traced(name, options, rows, length):
    model, session = exported(name, **options)
    inputs = inputs_for(name, rows, length)
    expected, actual = outputs_of(model, inputs), session.run(**inputs)
    assert actual.keys() == expected.keys()
    for output in expected:
        assert_close(actual[output], expected[output])


@each_model
def test_what_is_left_out_has_pytorchs_default(name):
    model, session = exported(name)
    optional = ("attention_mask", "token_type_ids", "input_labels")
    inputs = {key: value for key, value in inputs_for(name, 2, 5).items() if key not in optional}
    actual = session.run(**inputs)
    for output, expected in outputs_of(model, inputs).items():
        assert_close(actual[output], expected)


@each_layout
def test_parity_passes_and_shows_the_task(name, options):
    parity = exported(name, **options)[1].parity()
    assert parity.finding == "rounding"
    assert parity.exhibit.harm < 1e-3
    assert parity.exhibit.summary in parity.verdict
    texts = {text.get_text() for text in parity.plot().findobj(Text)}
    assert {"PyTorch", "ONNX"} <= texts


@each_model
def test_parity_sees_a_fault_in_the_first_and_in_the_last_matrix(name):
    model, session = exported(name)
    used = {weight for graph in session.bundle.values() for weight in graph.graph.initializers}
    matrices = [path for path, w in model.named_parameters() if w.ndim > 1 and len(w) > 2 and path in used]
    for path in (matrices[0], matrices[-1]):
        parity = session.parity(reference=altered(model, path, lambda w: w * torch.linspace(1, 1.05, w.shape[-1])))
        assert parity.finding == "broken", path


@each_layout
def test_is_standard_onnx_with_each_weight_once_that_runs_again_after_a_save(name, options, tmp_path):
    model, session = exported(name, **options)
    assert session.sizes().wasted_bytes == 0
    assert {node.domain for graph in session.bundle.values() for node in graph.graph.all_nodes()} == {""}
    assert bool(session.optimize()) == (name not in NOTHING_TO_OPTIMIZE)
    files = list(session.save(tmp_path).glob("*.onnx"))
    assert len(files) == len(session.bundle)
    for file in files:
        onnx.checker.check_model(file)
    assert nb.load(tmp_path).parity(reference=model).finding == "rounding"


@each_layout
def test_needs_no_fallback(name, options):
    notes = " ".join(exported(name, **options)[1].record.notes)
    assert "plain trace" not in notes
    assert "takes only" not in notes


@each_model
def test_bad_input_is_refused_by_name(name):
    session, inputs = exported(name)[1], inputs_for(name, 2, 5)
    first, array = next((key, value.numpy()) for key, value in inputs.items())
    spoiled = np.full(array.shape, np.nan) if array.dtype.kind == "f" else array - 1000
    for wrong in (array[0], array[:0], spoiled, "text"):
        with pytest.raises(nb.Error, match=first):
            session.run(**{**inputs, first: wrong})
    with pytest.raises(nb.Error, match=f"Did you mean '{first}'"):
        session.run(**{first[:-1]: array})
    with pytest.raises(nb.Error, match="run\\(\\) needs"):
        session.run()
    with pytest.raises(nb.Error, match="output_attentions"):
        session.run(**inputs, output_attentions=True)
    with pytest.raises(nb.Error, match="generates nothing"):
        session.generate("Hello")
