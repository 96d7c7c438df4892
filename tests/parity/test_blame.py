import numpy as np
import onnx_ir as ir
import pytest

import nbtools as nb
from nbtools import surgery as S
from nbtools.data.metrics import kl_divergence
from nbtools.data.samples import HELD_OUT_TEXTS, RANKING_TEXTS
from nbtools.graph.provenance import is_inside
from nbtools.parity.sensitivity.repair import Mixture, find_pareto_front
from tests.checkpoints import real_session
from tests.models import batch, exported

IDS = batch(1, 40)["input_ids"]


def kl_of(session, surgery, ids=IDS):
    expected = session.run(input_ids=ids)["logits"]
    session.apply(surgery)
    actual = session.run(input_ids=ids)["logits"]
    session.undo()
    return kl_divergence(expected, actual).mean()


@pytest.fixture(scope="module")
def blamed():
    _, session = exported("gpt2")
    return session, session.preview(S.quantize_weights(bits=4)).blame()


def test_a_module_s_sensitivity_is_that_of_quantizing_it_alone():
    _, session = exported("llama")
    step = session.preview(S.quantize_dynamic(exclude=[]))
    blame = step.blame(IDS)
    assert blame.count == 40
    assert blame.kl == pytest.approx(kl_of(session, step.surgery), rel=0.05)
    assert [share.kl for share in blame.ranking] == sorted((share.kl for share in blame.ranking), reverse=True)
    for share in [each for each in blame.ranking if "layers" in each.module][::9]:
        others = [each.module for each in blame.ranking if each is not share]
        assert share.kl == pytest.approx(kl_of(session, S.quantize_dynamic(exclude=others)), rel=0.05)


def test_the_curve_runs_from_the_step_to_the_model_before_it(blamed):
    session, blame = blamed
    after = nb.Session(session.preview(blame.surgery).after, None).sizes().total_bytes
    assert blame.curve[0].nbytes == pytest.approx(after, rel=0.02)
    assert (blame.curve[-1].nbytes, blame.curve[-1].kl) == (pytest.approx(session.sizes().total_bytes, rel=0.02), 0)
    assert blame.ranking[0].module in str(blame)
    assert "256 positions" in str(blame)
    assert blame.ranking[0].module.replace(".", " / ") in str(blame.view())
    assert len(blame.plot().axes) == 2


def test_a_repair_meets_its_budget_on_fresh_input_and_a_looser_one_costs_less(blamed, tmp_path):
    session, blame = blamed
    tight, loose = blame.repair(max_kl=blame.kl / 10), blame.repair(max_kl=blame.kl / 2)
    assert tight.name == "quantize_weights"
    assert kl_of(session, tight, batch(6, 40, seed=5)["input_ids"]) <= blame.kl / 10
    assert blame.curve[0].nbytes < loose.nbytes < tight.nbytes < 0.5 * tight.nbytes_before
    assert "held-out positions" in str(tight)
    assert blame.repair(max_kl=1).parameters == {"bits": 4}
    repaired, replayed = exported("gpt2")[1], exported("gpt2")[1]
    repaired.apply(tight)
    replayed.replay(repaired.save(tmp_path))
    assert not nb.diff(repaired, replayed)


@pytest.mark.parametrize(("budget", "message"), [(0, "cannot be met"), (1e-12, "cannot be met"), (-1, "0 or more")])
def test_a_budget_that_cannot_be_met_says_so(blamed, budget, message):
    with pytest.raises(nb.Error, match=message):
        blamed[1].repair(max_kl=budget)


def test_the_held_out_inputs_have_the_last_word():
    """The step damages one embedding, which the ranking's tokens touch once and the held-out ones all the time."""

    @S.define(promise="lossy")
    def blur(draft, exclude: list[str] | None = None):
        for module in ("model.embed_tokens", "model.layers.1.mlp.up_proj"):
            if not any(is_inside(module, each) for each in exclude or ()):
                weight = draft.weight(f"{module}.weight").copy()
                weight[7] *= -1 if "embed" in module else 1.001
                draft.set_weight(f"{module}.weight", weight)

    blame = exported("llama")[1].preview(blur()).blame([[*range(10, 50), 7]])
    assert blame.ranking[0].module == "model.embed_tokens"
    assert blame.repair(max_kl=2 * blame.kl, held_out=[[*range(60, 90)]]).parameters == {}
    assert blame.repair(max_kl=2 * blame.kl, held_out=[[7] * 30]).parameters["exclude"][0] == "model.embed_tokens"


def test_a_repair_keeps_the_exclusions_that_were_there():
    blame = exported("gpt2")[1].preview(S.quantize_dynamic(exclude="*.h.0")).blame(IDS)
    assert not [share for share in blame.ranking if ".h.0." in share.module]
    assert blame.repair(max_kl=blame.kl / 20).parameters["exclude"][0] == "*.h.0"


@pytest.mark.parametrize(
    ("name", "options", "measure"),
    [("t5", {"layout": "merged"}, "KL"), ("whisper", {}, "KL"), ("clip", {}, "1 - cosine")],
)
def test_other_kinds_of_model_are_blamed_by_their_own_measure(name, options, measure):
    model, session = exported(name, **options)
    blame = session.preview(S.quantize_weights(bits=4)).blame()
    assert blame.measure == measure
    assert {share.module for share in blame.ranking} <= {path for path, _ in model.named_modules()}
    assert 0 < blame.repair(max_kl=blame.kl / 3).kl <= blame.kl / 3


@pytest.mark.parametrize("definition", [S.quantize_dynamic, S.to_float16], ids=lambda each: each.name)
@pytest.mark.parametrize("last_token", [False, True])
def test_it_works_after_fusions_and_a_fast_cache(definition, last_token):
    _, session = exported("llama")
    if last_token:
        session.apply(S.last_token_logits())
    session.optimize()
    blame = session.preview(definition()).blame(IDS[:, :12])
    assert blame.ranking[0].kl > 0 == blame.curve[-1].kl


def test_a_plain_file_with_no_modules_is_ranked_by_node(tmp_path):
    text = """<ir_version: 10, opset_import: ["": 18]> g (float[N, 64] x) => (float[N, 64] y) {
        [mild] a = MatMul(x, even)
        [spiky] y = MatMul(a, uneven)
    }"""
    even, uneven = np.random.default_rng(0).normal(size=(2, 64, 64)).astype(np.float32)
    even[:, 0], uneven[0] = 0, 500
    weights = [ir.tensor(even, name="even"), ir.tensor(uneven, name="uneven")]
    ir.save(ir.from_onnx_text(text, weights), tmp_path / "model.onnx")
    step = nb.load(tmp_path / "model.onnx").preview(S.quantize_dynamic(exclude=[]))
    blame = step.blame()
    assert [share.module for share in blame.ranking] == ["spiky", "mild"]
    assert blame.repair(max_kl=1e-3).parameters == {"exclude": ["spiky"]}
    assert blame.view().spot
    assert step.parity().locate().op_type == "MatMulInteger"


def test_a_file_that_draws_random_numbers_is_refused(tmp_path):
    text = """<ir_version: 10, opset_import: ["": 18]> g (float[N, 64] x) => (float[N, 64] y) {
        noise = RandomNormalLike(x)
        y = MatMul(noise, weight)
    }"""
    ir.save(ir.from_onnx_text(text, [ir.tensor(np.eye(64, dtype=np.float32), name="weight")]), tmp_path / "model.onnx")
    with pytest.raises(nb.Error, match="random numbers"):
        nb.load(tmp_path / "model.onnx").preview(S.quantize_dynamic()).blame()


@pytest.mark.parametrize(
    ("surgery", "texts", "message"),
    [
        (S.quantize_dynamic(), [], "empty"),
        (S.quantize_dynamic(), ["word " * 5000], "the limit is 4,096"),
        (S.quantize_dynamic(exclude="*"), None, "nothing to blame"),
        (S.last_token_logits(), None, "inputs or outputs"),
    ],
)
def test_what_cannot_be_blamed_is_refused(surgery, texts, message):
    with pytest.raises(nb.Error, match=message):
        exported("gpt2")[1].preview(surgery).blame(texts)


def test_the_pareto_front_finds_the_cheapest_mixture_where_the_best_ratio_would_not():
    options = {"large": (100, 10.0), "small": (20, 1.0)}
    choices = [[Mixture(0, error), Mixture(cost, 0, ((name, 0),))] for name, (cost, error) in options.items()]
    assert next(each for each in find_pareto_front(choices) if each.error <= 10).named(0) == ["small"]


@pytest.mark.hub
def test_distilgpt2_s_logits_are_the_most_sensitive_and_a_repair_is_small():
    session = real_session("distilbert/distilgpt2")
    step = session.preview(S.quantize_dynamic(exclude=[]))
    assert step.parity().finding == "damaged"
    blame = step.blame(RANKING_TEXTS[:1])
    assert blame.ranking[0].module == "lm_head"
    repair = blame.repair(max_kl=0.02, held_out=HELD_OUT_TEXTS[0])
    assert repair.nbytes < 0.4 * repair.nbytes_before
    assert kl_of(session, repair, session.processor(HELD_OUT_TEXTS[1], return_tensors="np").input_ids) < 0.02
