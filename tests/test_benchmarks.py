"""The benchmarks' arithmetic. Nothing here is timed."""

from benchmarks.cases import Case
from benchmarks.common import Spread, alternate


def test_contenders_take_turns_in_both_orders():
    order = []
    results = alternate({name: lambda name=name: order.append(name) or len(order) for name in "abc"}, 3)
    assert "".join(order) == "abccbaabc"
    assert results["a"] == [1, 6, 7]


def test_a_ratio_is_taken_round_by_round():
    assert f"{Spread([2, 30, 4]) / Spread([1, 10, 8])}" == "2.00 (0.50 to 3.00)"


def test_the_lead_is_over_the_fastest_peer_and_not_over_our_own_files():
    times = {"nbtools": 10, "PyTorch": 40, "genai": 15, "CTranslate2": 20, "`generation_op`": 5}
    case = Case("", {name: Spread([time]) for name, time in times.items()}, ["genai"])
    assert (case.lead().median, case.cell("genai"), case.cell("optimum")) == (1.5, "15*", "")
