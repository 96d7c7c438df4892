"""Default parity catches every planted fault on every kind of model, names it, and passes every right graph."""

import json

import numpy as np
import onnx_ir as ir
import pytest
import torch

import nbtools as nb
from nbtools import surgery as S
from nbtools.graph.snapshot import snapshot
from tests.models import FORWARD, TINY, altered, assert_close, exported
from tests.parity.faults import change_weight, negate_if, rename, zero_rows

BATCHES = ["batch 1", "batch 3", "large batch"]
PADDINGS = ["no padding", "left padding", "right padding"]
TEXT = [*BATCHES, *PADDINGS, "one token", "long text"]
DECODER = [*TEXT, "filled cache"]
SHAPE_FAULTS = {
    ("gpt2", None): DECODER,
    ("optimized llama", None): DECODER,
    ("t5", "encoder"): TEXT,
    ("t5", "decoder"): [*BATCHES, "filled cache", "long text", "left padding"],
    ("whisper", "encoder"): BATCHES,
    ("whisper", "decoder"): [*BATCHES, "filled cache"],
    ("bert", None): TEXT,
    ("sentence-transformers", None): TEXT,
    ("clip", None): [*BATCHES, *PADDINGS],
    ("vit", None): BATCHES,
    ("wav2vec2", None): [*BATCHES, "no padding"],
    ("speecht5", "decoder"): [*BATCHES, "filled cache"],
    ("speecht5", "vocoder"): ["batch 1"],
    ("musicgen", "decoder"): [*BATCHES, "filled cache"],
    ("bert file", None): TEXT,
    ("gpt2 file", None): DECODER,
}
NAMED_AS = {
    "batch 1": "batch size 1",
    "batch 3": "batch size 3",
    "filled cache": "KV cache of",
    "left padding": "left padding",
    "right padding": "right padding",
}


@pytest.fixture
def open_model(tmp_path):
    def session_on(kind):
        words = kind.split()
        _, session = exported(words[words[0] == "optimized"])
        if "optimized" in words:
            session.optimize()
        if "file" in words:
            (model,) = session.bundle.values()
            ir.save(snapshot(model), tmp_path / "model.onnx")
            return nb.load(tmp_path / "model.onnx")
        return session

    return session_on


def assert_blames(parity, step, finding="broken"):
    assert (parity.finding, parity.ok) == (finding, False), parity.verdict
    assert f"step {step.number}, {step.surgery.name}" in parity.verdict
    assert "generation settings" not in parity.verdict


@pytest.mark.parametrize(
    ("kind", "part", "condition"), [(*place, each) for place, faults in SHAPE_FAULTS.items() for each in faults]
)
def test_a_fault_that_shows_only_at_some_shape_is_caught_and_named(open_model, kind, part, condition):
    step = open_model(kind).preview(negate_if(condition, part))
    parity = step.parity()
    assert_blames(parity, step)
    if "test case" in parity.verdict and condition in NAMED_AS:
        assert NAMED_AS[condition] in parity.verdict


@pytest.mark.parametrize("name", [*TINY, *FORWARD])
def test_no_right_graph_fails(name):
    _, session = exported(name)
    session.optimize()
    parity = session.parity()
    assert parity.finding == "rounding", parity.verdict
    assert len(parity.cases) > 4
    assert [case for case in parity.cases if case.fault] == []


@pytest.mark.parametrize(
    ("kind", "ending", "rows"),
    [
        ("gpt2", "wpe.weight", slice(250, None)),
        ("bert", "position_embeddings.weight", slice(255, None)),
        ("bert", "token_type_embeddings.weight", 1),
        ("bert file", "token_type_embeddings.weight", 1),
        ("bert file", "position_embeddings.weight", slice(200, None)),
        ("whisper", "decoder.embed_positions.weight", slice(-2, None)),
        ("t5", "relative_attention_bias.weight", 3),
    ],
)
def test_rows_of_a_table_that_the_samples_do_not_reach(open_model, kind, ending, rows):
    step = open_model(kind).preview(zero_rows(ending, rows))
    assert step.matched
    assert_blames(step.parity(), step)


@pytest.fixture(scope="module")
def large_tables():
    """Far more tokens and positions than the test cases hold, and logits that do not read the embedding."""
    model = nb.tiny("gpt2", vocab_size=20_000, n_positions=1500, tie_word_embeddings=False, n_layer=1)
    return model, nb.stepwise(model)


@pytest.mark.parametrize("seed", range(3))
def test_one_wrong_token_in_a_large_vocabulary(large_tables, seed, tmp_path):
    model, export = large_tables
    token, session = int(np.random.default_rng(seed).integers(300, 20_000)), export.finish()
    step = session.apply(zero_rows("wte.weight", token))
    parity = session.parity()
    assert_blames(parity, step)
    assert parity.locate().module == "transformer.wte"
    loaded = nb.load(session.save(tmp_path)).parity(reference=model)
    assert (loaded.finding, "planted" in loaded.verdict) == ("broken", True)
    session.apply(S.quantize_weights(bits=8))
    assert_blames(session.parity(), step)


def test_a_condition_on_one_token_or_one_length(large_tables):
    def has_token(n):
        return n.above(n("ReduceMax", n.number(n("Equal", n.main, np.int64(12_345))), keepdims=0), 0.5)

    def has_length(n):
        return n("Equal", n("Gather", n("Shape", n.main), np.int64(1)), np.int64(37))

    for condition, name in ((has_token, "token id 12345"), (has_length, "37 tokens")):
        parity = large_tables[1].finish().preview(negate_if(condition)).parity()
        assert (parity.finding, name in parity.verdict) == ("broken", True), parity.verdict


@pytest.mark.parametrize(("first", "length"), [(1020, "1,024"), (1400, "1,408")])
def test_positions_up_to_1024_and_beyond(large_tables, first, length):
    parity = large_tables[1].finish().preview(zero_rows("wpe.weight", slice(first, None))).parity()
    assert (parity.finding, f"a long text of {length} tokens" in parity.verdict) == ("broken", True), parity.verdict


def test_a_table_that_is_rescaled_and_made_up_for_passes(large_tables):
    @S.define
    def halve_and_double(draft):
        draft.set_weight("transformer.wte.weight", draft.weight("transformer.wte.weight") / 2)
        (lookup,) = draft.graph.initializers["transformer.wte.weight"].consumers()
        doubled = draft.add("Add", [lookup.outputs[0]] * 2, beside=lookup)
        for reader, index in list(lookup.outputs[0].uses()):
            if reader is not doubled:
                reader.replace_input_with(index, doubled.outputs[0])

    assert large_tables[1].finish().preview(halve_and_double()).parity().ok


NORMS = {"gpt2": "h.1.ln_2.weight", "t5": "final_layer_norm.weight", "bert": "1.output.LayerNorm.weight"}
LOSSY = [S.to_float16(), S.quantize_dynamic(), S.quantize_weights(bits=8)]


@pytest.mark.parametrize(
    ("kind", "lossy"),
    [*((kind, each) for kind in ("gpt2", "bert", "bert file") for each in LOSSY), ("t5", LOSSY[0])],
    ids=lambda each: getattr(each, "name", each),
)
def test_an_exact_step_after_a_lossy_one_gets_the_exact_tolerance(open_model, kind, lossy):
    session = open_model(kind)
    session.apply(lossy)
    assert session.optimize() or kind == "bert file"
    assert session.parity().finding == "within budget"
    step = session.apply(change_weight(NORMS[kind.split()[0]], lambda weight: weight * 1.02))
    for parity in (step.parity(), session.parity()):
        assert_blames(parity, step)


def test_the_first_broken_step_may_be_an_exact_one_after_a_lossy_one():
    _, session = exported("gpt2")
    session.apply(S.to_float16())
    step = session.apply(change_weight(NORMS["gpt2"], lambda weight: weight * 1.02))
    assert session.first_broken_step().step is step


@pytest.mark.parametrize("kind", ["gpt2", "bert", "bert file"])
def test_a_lossy_step_that_is_wrong_at_one_shape_is_damaged(open_model, kind):
    step = open_model(kind).preview(S.define(promise="lossy")(negate_if("batch 3").definition.edit)())
    parity = step.parity()
    assert_blames(parity, step, "damaged")
    assert "batch size 3" in parity.verdict


@pytest.mark.parametrize(
    "setting",
    [
        {"suppress_tokens": list(range(3, 258))},
        {"repetition_penalty": 3.0},
        {"num_beams": 2, "num_return_sequences": 2},
    ],
    ids=lambda setting: next(iter(setting)),
)
@pytest.mark.parametrize("is_lossy", [False, True])
def test_no_budget_excuses_another_search(setting, is_lossy, tmp_path):
    model, session = exported("gpt2")
    if is_lossy:
        session.apply(S.to_float16())
    config = session.save(tmp_path) / "generation_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | setting))
    parity = nb.load(tmp_path).parity(reference=model)
    assert parity.finding == "different search"
    assert "generation settings" in parity.verdict
    assert next(iter(setting)) in parity.verdict


@pytest.mark.parametrize(
    ("kind", "output"),
    [("gpt2", "logits"), ("bert", "last_hidden_state"), ("bert file", "last_hidden_state"), ("musicgen", "logits")],
)
def test_parity_follows_renames_also_after_a_save(open_model, kind, output, tmp_path):
    session, names = open_model(kind), {"input_ids": "tokens", "attention_mask": "is_real", output: "result"}
    wrong = session.preview(rename(names, negate=True))
    assert_blames(wrong.parity(), wrong)
    session.apply(rename(names))
    session.apply(rename({"result": "answer", "tokens": "ids"}))
    assert session.parity().finding == "rounding"
    reference = tmp_path / "model.onnx" if "file" in kind else exported(kind)[0]
    assert nb.load(session.save(tmp_path / "saved")).parity(reference=reference).finding == "rounding"


@pytest.mark.parametrize("kind", ["bert", "bert file"])
def test_an_output_that_could_not_be_compared_is_no_pass(open_model, kind):
    @S.define(promise="interface")
    def drop_the_last(draft):
        draft.graph.outputs.pop()

    parity = open_model(kind).preview(drop_the_last()).parity()
    assert (parity.finding, parity.ok) == ("incomplete", False)
    assert "pooler_output" in parity.verdict


@pytest.mark.parametrize("kind", ["gpt2", "bert"])
def test_an_exposed_value_is_held_to_what_it_was(open_model, kind):
    session = open_model(kind)
    session.apply(S.expose({"gpt2": "transformer.h.0.mlp", "bert": "encoder.layer.0"}[kind]))
    assert session.parity().ok
    step = session.preview(negate_if("batch 1", output=-1))
    assert_blames(step.parity(), step)


def test_the_step_at_fault_is_found_in_the_middle_of_a_history():
    _, session = exported("llama")
    session.apply(S.fuse_activations())
    step = session.apply(negate_if("batch 1"))
    later = session.optimize()
    assert_blames(session.parity(), step)
    assert_blames(later[-1].parity(), step)
    assert session.first_broken_step().step is step


def test_a_changed_reference_is_not_blamed_on_a_step():
    model, session = exported("gpt2")
    session.apply(S.fuse_norms())
    verdict = session.parity(reference=altered(model, "transformer.ln_f.bias", lambda bias: -bias)).verdict
    assert "No step of this session is the cause" in verdict
    assert "transformer.ln_f.bias differs" in verdict


def test_run_follows_renames_also_with_fixed_shapes():
    model, session = exported("bert")
    session.apply(rename({"input_ids": "tokens", "last_hidden_state": "states"}))
    session.apply(S.fix_shapes(batch_size=2, max_length=8))
    ids = torch.tensor([[5, 6, 7]])
    expected = model(ids).last_hidden_state.detach().numpy()
    for name in ("tokens", "input_ids"):
        assert_close(session.run(**{name: ids})["states"], expected)
    assert session.parity().ok


def test_music_is_generated_after_a_rename():
    _, session = exported("musicgen")
    settings = {"max_new_tokens": 8, "do_sample": False}
    expected = session.generate("drums", **settings).audio
    session.apply(rename({"input_ids": "tokens", "logits": "result", "input_codes": "codes"}))
    np.testing.assert_array_equal(session.generate("drums", **settings).audio, expected)


class Experts(torch.nn.Module):
    """About one row in six goes to expert 0."""

    def __init__(self):
        super().__init__()
        self.experts = torch.nn.ModuleList(torch.nn.Linear(4, 3) for _ in range(3))

    def weigh(self, x):
        return torch.stack([x[:, 0] > 1.5, (x[:, 0] <= 1.5) & (x[:, 1] > 0.5), (x[:, 0] <= 1.5) & (x[:, 1] <= 0.5)], 1)

    def forward(self, x):
        return sum(self.weigh(x)[:, [index]] * expert(x) for index, expert in enumerate(self.experts))


def test_a_patch_that_skips_a_rare_expert_is_named():
    weigh = Experts.weigh

    def skip_the_first(self, x):
        return weigh(self, x) & torch.tensor([False, True, True])

    torch.manual_seed(0)
    patch = nb.Patch((Experts, "weigh"), skip_the_first, "a test", name="skip_the_first")
    with pytest.raises(nb.Error, match="The cause is the patch 'skip_the_first'"):
        nb.export(Experts(), sample={"x": torch.randn(2, 4)}, patches=[patch])


def test_a_patch_that_is_wrong_only_on_the_users_inputs_is_blamed():
    weigh = Experts.weigh

    def clip(self, x):
        return weigh(self, x) & (x[:, :1] < 100)

    patch = nb.Patch((Experts, "weigh"), clip, "a test", name="clip")
    session = nb.export(Experts(), sample={"x": torch.randn(2, 4)}, patches=[patch])
    parity = session.parity(x=np.full((2, 4), 200, np.float32))
    assert (parity.finding, "The cause is the patch 'clip'" in parity.verdict) == ("broken", True), parity.verdict


def test_a_users_step_on_an_extracted_module_is_checked():
    _, session = exported("gpt2")
    session.apply(S.extract("transformer.h.0.mlp"))
    assert session.parity().ok
    assert session.preview(negate_if("batch 3")).parity().finding == "broken"
