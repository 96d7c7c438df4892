import onnx_ir as ir
import pytest

from nbtools.graph.diff import compare
from tests.graph.specimens import Builder, diff_of, fast_gelu, parsed, transformer

pytestmark = pytest.mark.quick


def test_the_story_has_the_totals_and_a_line_for_each_entry():
    before = parsed("{ s = Shape(x) r = Reshape(x, s) y = Relu(r) }")
    after = parsed("{ s = Constant<value_ints=[2]>() r = Reshape(x, s) t = Tanh(r) y = Neg(t) }")
    after.ir_version = 11
    assert str(diff_of(before, after)).splitlines() == [
        "Nodes: 3 -> 4. Weights: 0 B -> 8 B.",
        "  Relu -> Tanh, Neg",
        "  Shape plumbing: 1 node removed, 1 node rewired",
        "  Also: IR version 10 -> 11",
    ]


def test_no_differences():
    assert str(diff_of(parsed("{ y = Relu(x) }"), parsed("{ y = Relu(x) }"))).startswith("No differences")


def test_html_unfolds_an_entry_into_its_repeats():
    html = diff_of(transformer(), transformer(activation=fast_gelu))._repr_html_()
    assert "8 nodes -&gt; FastGelu, in h.*.act, x4</summary>" in html
    assert all(f"in h.{index}.act" in html for index in range(4))


def test_markup_in_names_stays_text():
    before, after = parsed("{ y = Relu(x) }"), parsed("{ y = Relu(x) }")
    before.graph.node[0].name, after.graph.node[0].op_type = "<i>name", "<b>op"
    html = diff_of(before, after)._repr_html_()
    assert "&lt;i&gt;name" in html and "&lt;b&gt;op" in html
    assert "<i>" not in html and "<b>" not in html


def test_entries_name_their_part_when_there_are_several():
    relu, tanh = (ir.from_proto(parsed(f"{{ y = {op}(x) }}")) for op in ("Relu", "Tanh"))
    assert "decoder: Relu -> Tanh" in str(
        compare({"encoder": relu, "decoder": relu}, {"encoder": relu, "decoder": tanh})
    )


def test_a_very_long_story_says_how_much_it_leaves_out():
    def leaky(slopes):
        op, x = Builder(), "x"
        for slope in slopes:
            x = op("LeakyRelu", x, alpha=float(slope))
        return op.model(x)

    diff = diff_of(leaky(range(100)), leaky(range(100, 200)))
    assert len(diff.groups) == 100
    assert str(diff).endswith("and 40 more, all of them in .groups")
    assert "alpha 99.0 -&gt; 199.0" in diff._repr_html_()
