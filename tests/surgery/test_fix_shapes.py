import json

import numpy as np
import onnx_ir as ir
import pytest
import torch

import nbtools as nb
from nbtools import surgery as S
from nbtools.bundle.storage.manifest import MANIFEST
from nbtools.graph.values import dims_of
from tests.forward import inputs_for, outputs_of
from tests.models import assert_close, exported, op_types


@pytest.mark.parametrize(("name", "length"), [("wavlm", 8000), ("bert", 16), ("clip", 16)])
def test_every_size_is_a_number_and_smaller_input_gives_the_same(name, length, tmp_path):
    model, session = exported(name)
    session.apply(S.fix_shapes(batch_size=4, max_length=length))
    session.save(tmp_path)
    session = nb.load(tmp_path)
    values = [value for node in session.bundle["model"].graph for value in node.outputs if value.uses()]
    assert all(isinstance(dim, int) for value in values for dim in dims_of(value))
    assert "Shape" not in op_types(session)
    inputs = inputs_for(name, 2, 9)
    actual = session.run(**inputs)
    for output, expected in outputs_of(model, inputs).items():
        assert_close(actual[output], expected)
    assert "padded" not in session.parity(reference=model).verdict


def test_either_tower_of_an_embedder_gives_as_many_rows_as_it_got():
    session = exported("sentence-transformers-clip")[1]
    sides = [inputs_for("sentence-transformers-clip", 2, 9), {"pixel_values": torch.ones(1, 3, 16, 16)}]
    expected = [session.run(**inputs) for inputs in sides]
    session.apply(S.fix_shapes(batch_size=3, max_length=16))
    for inputs, outputs in zip(sides, expected, strict=True):
        assert_same(session.run(**inputs), outputs)


def test_larger_input_is_refused():
    session = exported("wav2vec2")[1]
    session.apply(S.fix_shapes(batch_size=2, max_length=4000))
    assert session.run(input_values=np.ones((2, 4000), np.float32))["logits"].shape == (2, 12, 32)
    for shape, message in (((1, 4001), "fixed it at 4000"), ((3, 900), "fixed it at 2")):
        with pytest.raises(nb.Error, match=message):
            session.run(input_values=np.ones(shape, np.float32))


def save_and_load(session, folder, *, has_record):
    """The first release did not record along which axes padding is exact."""
    session.save(folder)
    if not has_record:
        manifest = json.loads((folder / MANIFEST).read_text())
        del manifest["forward"]["fixed"]["paddable"]
        (folder / MANIFEST).write_text(json.dumps(manifest))
    return nb.load(folder)


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        assert_close(actual[name], array)


@pytest.mark.parametrize("has_record", [True, False])
@pytest.mark.parametrize("name", ["wav2vec2", "wavlm-xvector"])
def test_a_shorter_recording_is_refused_where_padding_changes_the_result(name, has_record, tmp_path):
    model, session = exported(name)
    step = session.apply(S.fix_shapes(batch_size=2, max_length=8000))
    assert len(step.notes) == 1
    assert "exactly 8000" in step.notes[0]
    session = save_and_load(session, tmp_path, has_record=has_record)
    recording = torch.randn(1, 8000, generator=torch.Generator().manual_seed(0))
    with pytest.raises(nb.Error, match="Padding it could change"):
        session.run(input_values=recording[:, :5000])
    assert_same(session.run(input_values=recording), outputs_of(model, {"input_values": recording}))


@pytest.mark.parametrize(("name", "length"), [("wavlm", 8000), ("bert", 16), ("clip", 16)])
def test_a_folder_with_no_record_is_still_padded_where_that_is_exact(name, length, tmp_path):
    model, session = exported(name)
    session.apply(S.fix_shapes(batch_size=3, max_length=length))
    inputs = inputs_for(name, 1, 9)
    assert_same(save_and_load(session, tmp_path, has_record=False).run(**inputs), outputs_of(model, inputs))


@pytest.mark.parametrize("fixes_first", [True, False])
def test_dynamic_int8_takes_its_scales_from_padded_tokens_but_not_from_copied_rows(fixes_first):
    session, fix = exported("bert")[1], S.fix_shapes(batch_size=4, max_length=16)
    inputs = inputs_for("bert", 2, 16)
    session.apply(S.quantize_dynamic())
    expected = session.run(**inputs)
    if fixes_first:
        session.undo()
    for surgery in [fix, S.quantize_dynamic()] if fixes_first else [fix]:
        session.apply(surgery)
    assert_same(session.run(**inputs), expected)
    with pytest.raises(nb.Error, match="Padding it could change"):
        session.run(**inputs_for("bert", 4, 9))


@pytest.mark.parametrize("lossy", [S.to_float16(), S.quantize_weights(bits=8)], ids=lambda each: each.name)
def test_other_lossy_steps_keep_the_padding(lossy):
    session, inputs = exported("bert")[1], inputs_for("bert", 2, 9)
    session.apply(lossy)
    expected = session.run(**inputs)
    assert not session.apply(S.fix_shapes(batch_size=4, max_length=16)).notes
    for name, array in session.run(**inputs).items():
        np.testing.assert_allclose(array, expected[name], atol=1e-2)


class Careless(torch.nn.Module):
    """Zeroes the padding but counts it in its mean, and centres each feature over the batch."""

    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(50, 8)

    def forward(self, input_ids, attention_mask):
        pooled = (self.embedding(input_ids) * attention_mask[..., None]).mean(dim=1)
        return pooled - pooled.mean(dim=0)


@pytest.mark.parametrize("has_record", [True, False])
def test_pooling_over_the_padding_and_rows_that_affect_each_other(has_record, tmp_path):
    ids = torch.arange(24).reshape(4, 6)
    session = nb.export(Careless(), sample={"input_ids": ids, "attention_mask": torch.ones_like(ids)})
    assert len(session.apply(S.fix_shapes(batch_size=4, max_length=6)).notes) == 2
    session = save_and_load(session, tmp_path, has_record=has_record)
    for smaller in (ids[:3], ids[:, :5]):
        with pytest.raises(nb.Error, match="Padding it could change"):
            session.run(input_ids=smaller, attention_mask=torch.ones_like(smaller))


def test_default_parity_works_where_padding_is_refused():
    assert exported("wav2vec2")[1].preview(S.fix_shapes(max_length=20_000)).parity().finding == "rounding"


def test_an_axis_with_no_mask_takes_its_size_alone():
    session = exported("resnet")[1]
    step = session.apply(S.fix_shapes(sizes={"height": 40}))
    assert "width still varies" in step.skipped[0].reason
    assert session.parity().finding == "rounding"
    with pytest.raises(nb.Error, match="no mask to pad by"):
        session.run(pixel_values=np.ones((1, 3, 32, 32), np.float32))


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("wav2vec2", {"max_length": 10}, "Choose from 392"),
        ("bert", {"max_length": 257}, "to 256"),
        ("bert", {"batch_size": 0}, "batch_size=0"),
        ("vit", {"max_length": 9}, "this model has none"),
        ("resnet", {"sizes": {"hight": 9}}, "Did you mean 'height'"),
    ],
)
def test_a_size_that_cannot_work_is_refused(name, arguments, message):
    with pytest.raises(nb.Error, match=message):
        exported(name)[1].preview(S.fix_shapes(**arguments))


def test_a_file_from_another_tool_is_sized_by_axis_position(tmp_path):
    text = '<ir_version: 10, opset_import: ["": 18]> g (float[n, t] x) => (float[n, t] y) { y = Relu(x) }'
    ir.save(ir.from_onnx_text(text), tmp_path / "relu.onnx")
    step = nb.load(tmp_path / "relu.onnx").preview(S.fix_shapes(3, 7))
    assert dims_of(step.after["model"].graph.outputs[0]) == [3, 7]
    assert step.parity().ok
