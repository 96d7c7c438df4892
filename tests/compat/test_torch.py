"""Each private name of torch that `nbtools.compat` wraps still exists, and still means the same."""

import copy

import pytest
import torch
from accelerate import Accelerator

from nbtools.compat import torch_compile, torch_export, torch_modules, torch_onnx
from nbtools.patching import Patch, apply_patches

aten = torch.ops.aten


class Scale(torch.nn.Module):
    def forward(self, x):
        return (x.to(torch.float32) * 2).view(-1).relu()


@pytest.fixture(scope="module")
def program():
    return torch.export.export(Scale(), (torch.ones(2, 3, dtype=torch.int64),), strict=False)


def find_node(graph, target):
    (node,) = graph.find_nodes(op="call_function", target=target)
    return node


def test_the_tables_of_a_module_are_its_own():
    norm = torch.nn.BatchNorm1d(2)
    model = torch.nn.Sequential(norm, norm)
    assert torch_modules.get_parameter_table(norm)["weight"] is norm.weight
    assert torch_modules.get_buffer_table(norm)["running_mean"] is norm.running_mean
    assert torch_modules.get_child_table(model) == {"0": norm, "1": norm}
    model.register_forward_pre_hook(print)
    handle = model.register_forward_hook(repr)
    assert torch_modules.list_forward_hooks(model) == [print, repr]
    del torch_modules.get_forward_hook_table(model)[handle.id]
    assert torch_modules.list_forward_hooks(model) == [print]


def test_a_shallow_copy_gets_children_of_its_own():
    model = torch.nn.Sequential(torch.nn.ReLU())
    other = copy.copy(model)
    torch_modules.detach_child_table(other)
    other.extra = torch.nn.Tanh()
    assert (len(model), len(other)) == (1, 2)


def test_a_compiled_module_is_recognized():
    module = torch.nn.ReLU()
    assert torch_compile.get_uncompiled_module(torch.compile(module, backend="eager")) is module
    assert torch_compile.get_uncompiled_module(module) is None
    assert not torch_compile.is_compiled_in_place(module)
    module.compile(backend="eager")
    assert torch_compile.is_compiled_in_place(module)


def test_a_compiled_forward_is_restored():
    module = Scale()
    assert not torch_compile.has_wrapped_forward(module)
    module.forward = torch.compile(module.forward, backend="eager")
    assert torch_compile.has_wrapped_forward(module)
    torch_compile.restore_forward(module)
    assert "forward" not in vars(module)


def test_the_forward_of_mixed_precision_is_restored():
    accelerator = Accelerator(mixed_precision="bf16", cpu=True)
    try:
        module = accelerator.prepare(torch.nn.Linear(1, 1))
    finally:
        accelerator.state._reset_state(reset_partial_state=True)
    assert torch_compile.has_wrapped_forward(module)
    torch_compile.restore_forward(module)
    assert "forward" not in vars(module)


def test_the_fake_tensor_cache_can_be_disabled():
    assert torch._subclasses.FakeTensorMode().cache_enabled
    with torch_export.disable_fake_tensor_cache():
        assert not torch._subclasses.FakeTensorMode().cache_enabled


def test_a_trace_with_less_metadata_has_the_same_stack_traces_and_no_memory_formats(monkeypatch):
    def trace():
        graph = torch.export.export(torch.nn.Sequential(Scale()), (torch.ones(2, 3),), strict=False).graph
        return find_node(graph, aten.relu.default).meta

    usual, summaries, summarize = trace(), [], torch_export._summarize_forward_frames
    monkeypatch.setattr(torch_export, "_summarize_forward_frames", lambda: summaries.append(1) or summarize())
    with torch_export.record_less_metadata():
        less = trace()
    assert summaries
    assert less["stack_trace"] == usual["stack_trace"]
    assert ".view(-1).relu()" in less["stack_trace"]
    assert (usual["tensor_meta"].memory_format, less["tensor_meta"].memory_format) == (torch.contiguous_format, None)


def test_an_item_is_set_past_a_patch():
    tensor = torch.zeros(2)
    with apply_patches([Patch("torch.Tensor.__setitem__", lambda *_: None, "It ignores every write.")]):
        tensor[0] = 1
        torch_export.set_tensor_item(tensor, 1, 2)
    assert tensor.tolist() == [0, 2]


def test_the_exporter_calls_every_patch_target(program):
    replacements = {
        torch_onnx.LIST_TRANSLATIONS: torch_onnx.list_translations,
        # Not `get_registry`, whose cache would hide the call of `LIST_TRANSLATIONS`.
        torch_onnx.BUILD_REGISTRY: lambda cls, **given: torch_onnx.get_registry.__wrapped__(**given),
        torch_onnx.DECOMPOSE_PROGRAM: lambda *given: torch_onnx.decompose_by_retracing(*given),
        torch_onnx.PROMOTE_NODE: torch_onnx.promote_node,
    }
    patches = [Patch(target, replacement, "It is counted.") for target, replacement in replacements.items()]
    with apply_patches(patches) as hits:
        torch.onnx.export(program, optimize=False, verbose=False)
    assert all(hits[patch.name] for patch in patches)


def test_only_operators_without_a_translation_are_decomposed():
    registry = torch_onnx.get_registry()
    decompositions = torch_onnx.get_decompositions(registry)
    assert registry.is_registered(aten.add.Tensor)
    assert decompositions
    assert aten.add.Tensor not in decompositions


def test_a_programs_graph_is_replaced_in_a_copy(program):
    assert "_assert" in str(program.graph)
    module = torch_onnx.copy_without_assertions(program)
    result = module.graph.output_node().args[0][0]
    result.name = "renamed"
    replaced = torch_onnx.replace_graph(program, module)
    assert "_assert" not in str(replaced.graph)
    assert replaced.graph_signature.user_outputs == ("renamed",)
    assert program.graph_signature.user_outputs != ("renamed",)


def test_new_tensors_are_fake_like_the_traced_ones(program):
    with torch_onnx.use_fake_tensors(program.graph_module):
        assert torch.ones(1).fake_mode is find_node(program.graph, aten.mul.Tensor).meta["val"].fake_mode


def test_a_view_has_the_storage_of_its_base(program):
    product, view, result = (
        torch_onnx.list_storage_ids(find_node(program.graph, target))
        for target in (aten.mul.Tensor, aten.view.default, aten.relu.default)
    )
    assert product == view != result


def test_in_place_and_aliasing_operators_are_told_apart():
    operators = aten.add_.Tensor, aten.reshape.default, aten.add.Tensor, len
    assert [torch_onnx.is_in_place(each) for each in operators] == [True, False, False, False]
    assert [torch_onnx.may_alias(each) for each in operators] == [True, True, False, False]
    assert torch_onnx.find_out_of_place_operator(aten.add_.Tensor) is aten.add.Tensor
    assert torch_onnx.find_out_of_place_operator(aten.add.out) is None


def test_with_real_tensors_a_trace_branches_on_a_value_and_keeps_a_size_dynamic():
    class Count(torch.nn.Module):
        def forward(self, size):
            count = size.item()
            return torch.arange(count) if count > 1 else -size

    with torch_export.propagate_real_tensors():
        program = torch.export.export(Count(), (torch.tensor(3),), strict=False)
    shape_env = next(iter(program.graph.nodes)).meta["val"].fake_mode.shape_env
    assert {"1 < u0", "u0 > 1"} & set(map(str, torch_export.list_conditions_on_values(shape_env)))
    assert program.module()(torch.tensor(5)).tolist() == [0, 1, 2, 3, 4]
