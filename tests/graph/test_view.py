"""What a view shows, where its links lead, and what it sends."""

import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import nbtools as nb
from nbtools.graph import provenance
from nbtools.graph.view import View
from nbtools.graph.view.excerpt import excerpt
from nbtools.graph.view.folding import MAX_BOXES
from nbtools.render.results.sketch import sketch
from tests.graph.stacks import branching, marked_up, node_named, stack


def scene_of(view):
    return view.scene(view.spot, 0)


def names(view):
    return [box.name for box in scene_of(view).boxes]


def sent(view):
    return excerpt(scene_of(view), address=lambda place: place.module)


def reachable(view):
    """Every node that gets a box of its own once all that can be opened has been."""
    found, waiting = [], [view.spot]
    while waiting:
        boxes = view.scene(waiting.pop(), 0).boxes
        assert len(boxes) <= MAX_BOXES
        found += [box.content for box in boxes if isinstance(box.content, ir.Node)]
        waiting += [view.spot_of(0, place) for box in boxes for place in box.insides]
    return found


def test_repeated_blocks_and_their_caches_fold():
    view = View({"decoder": stack(12)})
    assert names(view) == ["embed:project", ":mask", "[model.h.*]", "head:project"]
    assert {wire.label for wire in scene_of(view).inputs} == {"x", "mask", "past.* (12)"}
    assert {wire.label for wire in scene_of(view).outputs} == {"head:project_out", "present.* (12)"}


def test_the_making_of_the_mask_folds_and_the_embedding_does_not():
    model = stack()
    mask = node_named(model, ":mask")
    for index in range(12):
        model.graph.insert_before(mask, step := ir.node("Abs", mask.inputs, name=f"step {index}"))
        mask.replace_input_with(0, step.outputs[0])
    view = View({"m": model})
    assert [box.title for box in scene_of(view).boxes] == ["MatMul", "Input preparation", "3 blocks", "MatMul"]
    assert set(reachable(view)) == set(model.graph)


def test_the_list_of_blocks_shows_each_block_folded():
    assert names(View({"m": stack(11)}, "model.h")) == [f"[model.h.{index}]" for index in range(11)]


def test_unlike_numbered_modules_do_not_fold():
    model = stack(1)
    for node in model.graph:
        module = provenance.module_of(node)
        node.metadata_props[provenance.MODULE] = "0" if "attn" in module else "1" if "mlp" in module else ""
    assert len(names(View({"m": model}))) == len(model.graph)


def test_a_module_does_not_take_in_names_that_only_start_alike():
    assert {name.split(":")[0].split(".")[2] for name in names(View({"m": stack(12)}, "model.h.1"))} == {"1"}


@pytest.mark.parametrize("name", ["model.h.5.mlp.act:erf", "model.h.5.mlp.act:erf_out"])
def test_a_neighbourhood_is_found_by_node_or_output(name):
    view = View({"m": stack(12)}, node=name)
    assert [box.name for box in scene_of(view).focus] == ["model.h.5.mlp.act:erf"]
    assert [box.title for box in scene_of(view).boxes] == ["Softmax", "MatMul", "Erf", "Tanh", "Mul"]


@pytest.mark.parametrize(
    "model", [stack(12), stack(500, modules=False), stack(1), branching()], ids=["blocks", "large", "one", "branches"]
)
def test_every_node_can_be_reached_once_and_the_model_is_untouched(model):
    before = ir.to_proto(model).SerializeToString()
    view = View({"m": model})
    nodes = [node for body in (model.graph, *model.functions.values()) for node in body.all_nodes()]
    assert sorted(map(id, reachable(view))) == sorted(map(id, nodes))
    sent(view)
    assert ir.to_proto(model).SerializeToString() == before


def test_a_value_with_many_readers_is_cut():
    graph = onnx.load_from_string(sent(View({"m": stack(12, modules=False)}))).graph
    assert [port.doc_string for port in graph.input].count(":mask_out") == 12
    assert max(sum(name in node.input for node in graph.node) for n in graph.node for name in n.output) <= 3


def test_a_branch_is_wired_to_the_outer_value_that_it_reads():
    outer, choice = scene_of(View({"m": branching()})).boxes
    assert outer.outputs[0] in choice.inputs


def test_a_node_in_a_subgraph_is_found_and_its_trail_leads_back():
    view = View({"encoder": stack(), "other": branching()}, node="double")
    trail = view.trail(view.spot, 0)
    assert [link.label for link in trail] == ["other", "If then_branch", "Twice function", "around Add"]
    view.go(trail[0].spot)
    assert names(view) == ["outer", "choice"]
    view.back()
    assert names(view) == ["double"]


def test_no_weight_is_sent_wherever_it_is_kept():
    secret = np.linspace(1, 2, 32, dtype=np.float32)
    tape, x = ir.tape.Tape(), ir.val("x", ir.DataType.FLOAT, [32])
    held = tape.initializer(ir.tensor(secret, name="held"))
    constant = tape.op("Constant", [], {"value": ir.tensor(secret)})
    y = tape.op("Scaler", [tape.op("Sum", [x, held, constant])], {"scale": secret.tolist()}, domain="ai.onnx.ml")
    graph = ir.Graph([x], [y, constant], nodes=tape.nodes, initializers=[held], opset_imports={"": 23})
    data = sent(View({"m": ir.Model(graph, ir_version=10)}))
    assert not any(number.tobytes() in data for number in secret)
    assert list(onnx.load_from_string(data).graph.initializer[0].dims) == [32]


def test_nodes_with_no_name_or_the_same_name_can_each_be_selected():
    model = stack(1)
    for index, node in enumerate(model.graph):
        node.name = "same" if index % 2 else ""
    view = View({"m": model})
    for name, node in zip(names(view), model.graph, strict=True):
        view.select(name)
        assert view.selection.node is node


def test_a_selection_has_provenance_and_shapes():
    view = View({"m": stack(fused=True)}, "model.h.1")
    view.select("model.h.1.mlp.act:gelu")
    found = view.selection
    assert (found.module, found.step) == ("model.h.1.mlp.act", "fuse_activations")
    assert found.source == "toy/modeling.py:7: gelu(x)"
    assert (found.outputs[0].dtype, found.outputs[0].shape) == ("float32", ("batch", 16))
    view.show()
    assert view.selection is None


def select_head(tensor):
    model = stack(1)
    model.graph.initializers["head.weight"].const_value = tensor
    view = View({"m": model})
    view.select("head:project")
    return view


@pytest.mark.parametrize("dtype", [ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16])
def test_weight_statistics_equal_numpys(dtype):
    weight = np.linspace(-1, 5, 1_500_000).astype(dtype.numpy())
    weight[:3] = [np.nan, np.inf, 0]
    finite = weight[2:].astype(np.float64)
    found = select_head(ir.tensor(weight)).selection.weights[0].statistics
    assert [found.min, found.max, found.mean, found.std] == pytest.approx(
        [f(finite) for f in (min, max, np.mean, np.std)]
    )
    assert (found.zeros, found.not_finite) == (np.sum(finite == 0), 2)


@pytest.mark.parametrize("size", [2, 200])
def test_a_weight_whose_file_has_gone_still_draws_and_says_so(tmp_path, size):
    shape = ir.Shape([size])
    view = select_head(
        ir.ExternalTensor("gone", 0, 4 * size, ir.DataType.FLOAT, shape=shape, name="w", base_dir=tmp_path)
    )
    assert b"head.weight" in sent(view)
    assert "cannot be read" in str(view.selection)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"module": "model.h.1.mpl"}, "Did you mean 'model.h.1.mlp'"),
        ({"node": "head:projet"}, "Did you mean 'head:project'"),
        ({"part": "decodr"}, "Did you mean 'decoder'"),
        ({"part": "other", "module": "head"}, "records no modules"),
        ({"module": "head", "node": "head:project"}, "Leave one out"),
    ],
)
def test_wrong_arguments_are_explained(arguments, message):
    with pytest.raises(nb.Error, match=message):
        View({"decoder": stack(), "other": branching()}, **arguments)


def test_without_a_kernel_there_is_text_and_a_picture():
    view = View({"decoder": stack(12)})
    assert str(view).startswith("decoder: 111 nodes")
    assert "Folded: model.h.*" in str(view)
    assert "image/svg+xml" in view._repr_html_()


def test_markup_stays_text_in_the_picture_and_the_details():
    view = View({"m": marked_up("<b>&\x01")})
    view.select("<b>&\x01")
    texts = [element.text for element in ElementTree.fromstring(sketch([("", scene_of(view))])).iter()]
    assert "<b>&" in texts
    assert "<b>" not in view._repr_html_() + view.selection._repr_html_()


def test_a_constant_is_a_row_unless_it_is_asked_for():
    model = ir.from_onnx_text("""
        <ir_version: 10, opset_import: ["": 23]>
        scale (float[4] x) => (float[4] y) { [two] c = Constant<value_float=2.0>() [times] y = Mul(x, c) }
    """)
    view = View({"m": model})
    view.select("times")
    assert (names(view), view.selection.weights[0].values) == (["times"], 2.0)
    assert node_named(model, "two") in reachable(View({"m": model}, node="two"))


def test_text_constants_and_outputs_that_no_node_makes_are_drawn():
    model = ir.from_onnx_text("""
        <ir_version: 10, opset_import: ["": 23]>
        odd (float[4] x) => (float[4] x, string word) { [text] word = Constant<value_string="é">() }
    """)
    graph = onnx.load_from_string(sent(View({"m": model}))).graph
    assert [[port.name for port in ports] for ports in (graph.input, graph.output)] == [["x"], ["word", "x"]]


def test_viewing_imports_neither_torch_nor_transformers():
    code = (
        "import sys; from nbtools.base.display import present; from nbtools.graph.view import View\n"
        "from tests.graph.stacks import stack\n"
        "view = View({'m': stack()}); view._repr_mimebundle_(); present('document', [view], 'title')\n"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=nb.__path__[0] + "/..")
