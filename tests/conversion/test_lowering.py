import sys

import pytest
import torch

import nbtools as nb
from nbtools import compat
from nbtools.compat import torch_onnx
from nbtools.conversion.tracing import exporter, lowering
from tests.models import assert_close


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def adds_in_place(x):
    y = x * 2
    y += x
    return y.relu_()


def reshapes_a_transpose(x):
    return x.transpose(0, 1).reshape(-1).to(torch.float64).float()


def splits(x):
    first, second = x.chunk(2, dim=-1)
    return torch.nn.functional.dropout(first, training=False) - second.contiguous()


def writes_into_a_view(x):
    y = x * 2
    y[:, 0].add_(1)
    return y


def writes_under_a_view(x):
    y = x * 2
    column = y[:, 0]
    y += 1
    return column


def writes_twice_into_slices(x):
    y = torch.stack([x, x + 1, x * 3])
    first = y[0]
    first[..., 1::2] = y[1, ..., 1::2]
    kept = first[:, :2].mul_(2)
    first[..., 0:3:2] = y[2, :1, 0:3:2]
    return torch.cat([first, kept, y.sum(0)], dim=-1)


def writes_into_a_transpose(x):
    y = x * 2
    y.transpose(0, 1)[0].add_(1)
    return y


def mixes_types_of_numbers(x):
    return (1.0 - (x > 0).long()) + x.clamp(0.5, 2)


def rounds_in_place(x):
    y = x * 2
    y += x.double()
    return y


@pytest.fixture
def retraced(monkeypatch):
    programs, original = [], torch.export.ExportedProgram.run_decompositions

    def noted(self, *args):
        programs.append(self)
        return original(self, *args)

    monkeypatch.setattr(torch.export.ExportedProgram, "run_decompositions", noted)
    return programs


@pytest.mark.parametrize(
    ("function", "needs_retracing"),
    [
        (adds_in_place, False),
        (reshapes_a_transpose, False),
        (splits, False),
        (mixes_types_of_numbers, False),
        (writes_into_a_view, False),
        (writes_under_a_view, False),
        (writes_twice_into_slices, False),
        (writes_into_a_transpose, True),
        (rounds_in_place, True),
    ],
)
def test_only_what_cannot_be_settled_by_node_is_traced_again(function, needs_retracing, retraced):
    session, x = nb.export(Function(function), sample=torch.randn(2, 4)), torch.randn(5, 4)
    assert_close(session.run(x=x)["output"], function(x).numpy())
    assert bool(retraced) == needs_retracing
    notes = [note for note in session.record.notes if "slower" in note]
    assert len(notes) == needs_retracing
    assert all("Traced the model again" in note and "because aten.add_" in note for note in notes)


def drop_an_import(monkeypatch):
    monkeypatch.delattr(compat, "torch_onnx")
    monkeypatch.setitem(sys.modules, "nbtools.compat.torch_onnx", None)


def drop_a_patch_target(monkeypatch):
    monkeypatch.setattr(torch_onnx, "PROMOTE_NODE", (torch.fx.Interpreter, "renamed_method"))


def break_the_lowering(monkeypatch):
    monkeypatch.setattr(lowering, "lower_program", lambda *_: 1 / 0)


@pytest.mark.parametrize(
    ("change", "cause"),
    [(drop_an_import, "torch_onnx"), (drop_a_patch_target, "renamed_method"), (break_the_lowering, "division by zero")],
)
def test_the_record_says_why_the_fast_path_failed(change, cause, retraced, monkeypatch):
    change(monkeypatch)
    session, x = nb.export(Function(adds_in_place), sample=torch.randn(2, 4)), torch.randn(5, 4)
    assert_close(session.run(x=x)["output"], adds_in_place(x).numpy())
    (note,) = session.record.notes
    assert "the fast path failed" in note
    assert cause in note
    assert retraced


def test_an_unexpected_error_in_the_fast_path_is_not_swallowed(monkeypatch):
    monkeypatch.setattr(exporter, "_list_fast_path_patches", lambda *_: 1 / 0)
    with pytest.raises(nb.Error, match="Translating to ONNX failed: division by zero"):
        nb.export(Function(adds_in_place), sample=torch.randn(2, 4))


def test_the_fast_path_gives_the_exporters_own_graph_and_leaves_the_program_as_it_is(retraced, monkeypatch):
    model = nb.tiny("llama", num_hidden_layers=1)
    export = nb.stepwise(model)
    while export.next().name != "capture":
        pass
    captured = str(export.programs["decoder"].graph)
    quick = export.finish()
    assert not retraced
    assert str(export.programs["decoder"].graph) == captured
    monkeypatch.setattr(exporter, "_list_fast_path_patches", lambda *_: [])
    assert not nb.diff(nb.export(model), quick)
    assert retraced
