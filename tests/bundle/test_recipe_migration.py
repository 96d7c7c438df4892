"""A recipe of format 1 replays with the defaults of its time."""

import hashlib
import json

import numpy as np
import onnx_ir as ir
import pytest

import nbtools as nb
from nbtools import surgery as S

# What release 0.1.0 makes of the graph below.
RELEASED = [
    ("quantize_weights", {}, "bd6b2a947cc8"),
    ("quantize_weights", {"bits": 8}, "80d1bf7b7124"),
    ("quantize_weights", {"block_size": 16, "eight_bits": "head"}, "5194d8e1d18d"),
    ("quantize_dynamic", {}, "b4b15eaa820f"),
    ("quantize_dynamic", {"exclude": None, "per_channel": False}, "c00ced13524d"),
    ("quantize_dynamic", {"blockwise": "first"}, "eb31deaea374"),
    ("to_float16", {}, "929b5828cb4d"),
]


def open_file(folder):
    """A tied embedding, and a layer that is fed an outlier. Today's defaults would spare both."""
    text = """<ir_version: 10, opset_import: ["": 18]> g (int64[N] ids) => (float[N, 512] y) {
        [embed] rows = Gather(table, ids)
        [first] hidden = MatMul(rows, weight)
        [head] y = Gemm<transB = 1>(hidden, table)
    }"""
    table, weight = (np.arange(64 * rows).reshape(rows, 64) ** 2 % 1009 / 512 - 1 for rows in (512, 64))
    table[:, 0], weight[0] = 200, 0
    weights = [ir.tensor(table.astype(np.float32), name="table"), ir.tensor(weight.astype(np.float32), name="weight")]
    ir.save(ir.from_onnx_text(text, weights), folder / "model.onnx")
    return nb.load(folder / "model.onnx")


def digest(session):
    graph = session.bundle["model"].graph
    nodes = [
        (node.op_type, sorted((name, str(each.value)) for name, each in node.attributes.items())) for node in graph
    ]
    weights = sorted(value.const_value.tobytes() for value in graph.initializers.values())
    return hashlib.sha256(repr((sorted(nodes), weights)).encode()).hexdigest()[:12]


def write_format_1(file, surgery, parameters):
    file.write_text(
        json.dumps({"format": 1, "steps": [{"surgery": surgery, "parameters": parameters}]}, indent=2) + "\n"
    )
    return file


@pytest.mark.quick
@pytest.mark.parametrize(("surgery", "parameters", "expected"), RELEASED)
def test_it_gives_the_released_bytes_also_after_being_saved_as_format_2(surgery, parameters, expected, tmp_path):
    first, second = open_file(tmp_path), open_file(tmp_path)
    first.replay(write_format_1(tmp_path / "old.json", surgery, parameters))
    first.recipe.save(tmp_path / "new.json")
    second.replay(tmp_path / "new.json")
    assert json.loads((tmp_path / "new.json").read_text())["format"] == 2
    assert digest(first) == digest(second) == expected


@pytest.mark.parametrize(("surgery", "parameters", "released"), [RELEASED[0], RELEASED[3]])
def test_the_recipe_in_a_folder_is_migrated_and_a_new_one_is_not(surgery, parameters, released, tmp_path):
    today, replayed = open_file(tmp_path), open_file(tmp_path)
    today.apply(getattr(S, surgery)())
    replayed.replay(today.save(tmp_path / "saved"))
    assert digest(replayed) == digest(today) != released
    write_format_1(tmp_path / "saved" / "recipe.json", surgery, parameters)
    replayed.undo()
    replayed.replay(nb.load(tmp_path / "saved").recipe)
    assert digest(replayed) == released


def test_a_program_that_runs_again_replaces_its_recipe_of_format_1(tmp_path):
    s, file = open_file(tmp_path), write_format_1(tmp_path / "recipe.json", "quantize_weights", {})
    with pytest.raises(nb.Error, match="holds other steps"):
        s.recipe.save(file)
    s.apply(S.quantize_weights())
    s.recipe.save(file)
    assert json.loads(file.read_text())["format"] == 2
