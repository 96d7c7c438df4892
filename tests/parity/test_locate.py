import copy

import numpy as np
import onnx_ir as ir
import pytest
import torch

import nbtools as nb
from nbtools import surgery as S
from nbtools.graph.provenance import is_inside, module_of
from tests.models import ONE_PASS, TINY, altered, batch, exported

SHORT = {"max_new_tokens": 2}


def scaling(name, factor=1.05):
    @S.define
    def scale_weight(draft):
        if name in draft.graph.initializers:
            draft.set_weight(name, draft.weight(name) * factor)

    return scale_weight()


def matrices(model, block=None):
    """With `block`, of the repeated blocks only that one."""
    names = [name for name, weight in model.named_parameters() if weight.ndim >= 2 and name.endswith(".weight")]
    indices = {name: [part for part in name.split(".") if part.isdecimal()][:1] for name in names}
    return [name for name in names if block is None or indices[name] in ([], [str(block)])]


def owners(model, name):
    weight = model.get_parameter(name)
    named = model.named_parameters(remove_duplicate=False)
    return {path.rpartition(".")[0] for path, each in named if each is weight}


def located(session, model, name, **settings):
    return session.parity(reference=altered(model, name, lambda weight: weight * 1.05), **settings).locate()


def fused(session):
    for surgery in (S.pack_qkv, S.fuse_activations, S.fuse_norms, S.fuse_linear, S.pad_vocab):
        session.apply(surgery())
    return session


@pytest.mark.parametrize("name", ["gpt2", "llama", "t5"])
def test_a_fault_in_any_matrix_of_a_copied_block_is_named(name):
    model, session = exported(name)
    for weight in matrices(model, block=2):
        assert located(session, model, weight, **SHORT).module in owners(model, weight)


@pytest.mark.parametrize("name", TINY + ONE_PASS)
def test_every_family_is_quiet_when_right_and_names_a_fault(name):
    model, session = exported(name)
    settings = SHORT if name in TINY else {}
    assert session.parity(**settings).locate() is None
    stored = {weight for graph in session.bundle.values() for weight in graph.graph.initializers}
    called = {module_of(node) for graph in session.bundle.values() for node in graph.graph}
    candidates = [weight for weight in matrices(model) if weight in stored and weight.rpartition(".")[0] in called]
    weight = candidates[len(candidates) // 2]
    session.apply(scaling(weight))
    assert session.parity(**settings).locate().module in owners(model, weight)


@pytest.mark.parametrize("name", ["gpt2", "llama", "opt", "bart"])
def test_after_fusions_and_a_save_it_names_the_module_or_the_one_around_it(name, tmp_path):
    model, session = exported(name)
    fused(session).optimize()
    session = nb.load(session.save(tmp_path))
    assert session.parity(reference=model, **SHORT).locate() is None
    for weight in matrices(model, block=2):
        modules = owners(model, weight)
        around = {module.rpartition(".")[0] for module in modules if ".2." in module}
        assert located(session, model, weight, **SHORT).module in modules | around


@pytest.mark.quick
def test_a_transposed_weight_fails_and_is_named_with_its_line_its_plot_and_its_view():
    @S.define
    def transpose(draft):
        name = "model.layers.2.self_attn.o_proj.weight"
        draft.set_weight(name, draft.weight(name).T)

    _, session = exported("llama")
    parity = session.preview(transpose()).parity(**SHORT)
    location = parity.locate()
    assert not parity.ok
    assert location.module == "model.layers.2.self_attn.o_proj"
    assert "modeling_llama.py" in location.source
    assert "self.o_proj(" in location.source
    assert location.module in str(location)
    assert "data:image/png" in location._repr_html_()
    assert "layers / 2 / self_attn / o_proj" in str(location.view())
    before = location.depths[: location.depths.index(location.first)]
    assert max(depth.error for depth in before) < 1e-5 < 0.3 < location.first.error
    assert len(location.plot().axes[0].patches) == len(location.depths)


def test_a_fault_between_layers_is_laid_to_the_module_around_them():
    @S.define
    def wrong_scale(draft):
        node = next(node for node in draft.nodes("Attention") if ".1." in module_of(node))
        node.attributes["scale"] = ir.AttrFloat32("scale", 1.0)

    _, session = exported("llama")
    location = session.preview(wrong_scale()).parity(**SHORT).locate()
    assert (location.module, location.first.module) == ("model.layers.1.self_attn", "model.layers.1.self_attn.o_proj")


def test_a_fault_that_shows_only_through_the_cache_is_found():
    @S.define
    def stale_cache(draft):
        (past,) = (value for value in draft.graph.inputs if value.name == "past_key_values.1.value")
        (reader,) = (node for node in past.consumers() if node.op_type == "Concat")
        reader.replace_input_with(0, draft.add("Neg", [past], beside=reader).outputs[0])

    _, session = exported("gpt2")
    parity = session.preview(stale_cache()).parity(**SHORT)
    assert "only once the cache is in use" in parity.verdict
    assert parity.locate().module == "transformer.h.1.attn"


def test_a_layer_that_the_graph_lacks_is_not_laid_to_the_next_one():
    @S.define
    def no_activation(draft):
        node = next(node for node in draft.nodes("Relu") if ".1." in module_of(node))
        draft.replace(node.outputs[0], node.inputs[0])

    _, session = exported("opt")
    assert session.preview(no_activation()).parity(**SHORT).locate().module == "model.decoder.layers.1"


def test_slight_noise_before_a_fault_does_not_take_the_blame():
    model, session = exported("gpt2")
    session.apply(scaling("transformer.h.0.mlp.c_fc.weight", 1.0004))
    module = "transformer.h.2.mlp.c_fc"
    assert located(session, model, f"{module}.weight", **SHORT).module == module


def test_a_weight_that_another_module_reads_is_named():
    model, session = exported("sam")
    assert located(session, model, "mask_decoder.iou_token.weight").module == "mask_decoder.iou_token"


def test_a_cache_with_no_role_is_not_taken_for_its_block_s_output():
    model, session = exported("musicgen")
    session.optimize()
    assert located(session, model, "decoder.lm_heads.3.weight", max_new_tokens=8).module == "decoder.lm_heads.3"


def test_not_a_number_is_located():
    _, session = exported("gpt2")
    location = session.preview(scaling("transformer.h.1.mlp.c_fc.weight", np.nan)).parity(**SHORT).locate()
    assert location.module == "transformer.h.1.mlp.c_fc"
    assert "not finite" in str(location)


def test_what_the_top_module_does_to_the_logits_is_laid_to_it():
    model, session = exported("gpt2")
    other = copy.deepcopy(model)
    other.register_forward_hook(lambda _, __, output: output.__setitem__("logits", output.logits * 2))
    assert session.parity(reference=other, **SHORT).locate().module == ""


def test_padding_beams_and_last_token_logits_raise_no_false_alarm_and_leave_no_hook():
    model, session = exported("llama")
    session.apply(S.last_token_logits())
    inputs = batch(3, 6, padded=True)
    assert session.parity(**inputs, num_beams=2, **SHORT).locate() is None
    assert located(session, model, "model.layers.1.mlp.up_proj.weight", **inputs, **SHORT).module.endswith("up_proj")
    assert not torch.nn.modules.module._global_forward_hooks


def test_the_merged_layout_names_the_attention_around_a_hidden_projection():
    model, session = exported("t5", layout="merged")
    module = "decoder.block.1.layer.1.EncDecAttention"
    assert is_inside(located(session, model, f"{module}.k.weight", **SHORT).module, module)


@pytest.mark.quick
def test_the_first_step_that_broke_parity_is_named():
    model, session = exported("gpt2")
    session.apply(S.fuse_activations())
    assert session.first_broken_step(**SHORT) is None
    culprit = session.apply(scaling("transformer.h.1.mlp.c_fc.weight"))
    session.apply(S.fuse_norms())
    session.apply(S.quantize_weights(bits=8))
    found = session.first_broken_step(max_kl=0.5, **SHORT)
    assert (found.step, found.number) == (culprit, 2)
    assert "Step 2 broke parity: scale_weight()" in str(found)
    assert found.parity.locate().module == "transformer.h.1.mlp.c_fc"
    other = altered(model, "transformer.wpe.weight", lambda weight: weight * 1.05)
    assert session.first_broken_step(reference=other, **SHORT).step is None
