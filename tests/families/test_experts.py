"""Mixtures of experts: each expert is a matrix of its own, and sees only the tokens that chose it."""

import numpy as np
import pytest

from nbtools import surgery as S
from nbtools.graph.values import dims_of
from tests.architectures import EXPERTS
from tests.models import altered, batch, exported


@pytest.mark.quick(name=["mixtral"])
@pytest.mark.parametrize("name", EXPERTS)
def test_the_tokens_are_pytorchs_fresh_and_optimized(name):
    model, session = exported(name)
    for _ in range(2):
        for prompts, beams in ((batch(1, 1), 1), (batch(3, 20, padded=True), 2)):
            settings = {**prompts, "num_beams": beams, "max_new_tokens": 6}
            np.testing.assert_array_equal(session.generate(**settings).sequences, model.generate(**settings))
        session.optimize()


def test_no_value_holds_a_weight_for_each_token():
    _, session = exported("mixtral")
    nodes = [node for node in session.bundle["decoder"].graph if ".experts" in node.name]
    shapes = [dims_of(value) for node in nodes for value in node.outputs if value.shape is not None]
    assert sum(node.op_type == "Gemm" for node in nodes) == 3 * 6 * 2
    assert max(np.prod([dim for dim in shape if isinstance(dim, int)]) for shape in shapes) <= 2 * 48


@pytest.mark.parametrize("definition", [S.quantize_weights, S.quantize_dynamic, S.to_float16], ids=lambda d: d.name)
@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_lossy_surgeries_shrink_every_expert(name, definition):
    _, session = exported(name)
    session.apply(definition())
    weights = session.bundle["decoder"].graph.initializers
    matrices = [each for key, each in weights.items() if "_proj." in key and ".experts." in key and "scale" not in key]
    assert matrices and all(each.dtype.itemsize < 4 for each in matrices)
    assert session.parity(max_kl=0.2).finding == "within budget"


def test_parity_finds_a_fault_in_one_expert():
    model, session = exported("mixtral")

    def swap_the_last_two(weight):
        return weight[[0, 1, 2, 3, 5, 4]]

    parity = session.parity(reference=altered(model, "model.layers.2.mlp.experts.down_proj", swap_the_last_two))
    assert (parity.finding, parity.locate().module) == ("broken", "model.layers.2.mlp.experts")


def test_a_static_cache_and_a_single_file_take_experts():
    model, session = exported("mixtral")
    settings = {**batch(2, 5, padded=True), "max_new_tokens": 6}
    for surgery in (S.static_cache(slots=2, max_length=16), S.generation_loop()):
        session.apply(surgery)
        np.testing.assert_array_equal(session.generate(**settings).sequences, model.generate(**settings))
        session.undo()
