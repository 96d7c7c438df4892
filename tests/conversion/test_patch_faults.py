"""An export that fails because of a patch, or for the lack of one, names it; any other failure does not."""

import pytest
import torch

import nbtools as nb


class Branching(torch.nn.Module):
    def forward(self, x):
        return x.clamp(max=1e9) if x.max() > 1e9 else x


class AlsoBranching(torch.nn.Module):
    def forward(self, x):
        return x.clamp(min=-1e9) if x.min() < -1e9 else x


def patch(name, kind, replacement):
    return nb.Patch((kind, "forward"), replacement, f"The reason for {name}.", name=name)


def untraceable(self, x):
    return x.relu() if x.sum() < 1e9 else x


def has_no_kernel(self, x):
    return x.relu() + (x.bfloat16() * x.bfloat16()).float().clamp(max=0)


FIRST = patch("first", Branching, lambda self, x: x.clamp(max=1e9))
SECOND = patch("second", AlsoBranching, lambda self, x: x.clamp(min=-1e9))
IDLE = patch("idle", torch.nn.Tanh, lambda self, x: x.tanh())


def fail(layers, on=(), off=()):
    export = nb.stepwise(torch.nn.Sequential(torch.nn.Linear(4, 4), *layers), sample=torch.ones(2, 4))
    for each in (*off, *on):
        export.patches.add(each)
    for each in off:
        export.patches.disable(each.name)
    with pytest.raises(nb.Error) as caught:
        export.finish()
    assert [stage.error for stage in export.stages if stage.status == "failed"] == [caught.value]
    assert export.patches.enabled == list(on)
    return export, str(caught.value)


def test_the_patches_that_are_off_and_needed_are_named_and_no_other():
    export, message = fail([Branching(), AlsoBranching()], off=[IDLE, FIRST, SECOND])
    assert "The patch 'first' is off, and this model needs it. The reason for first. The patch 'second'" in message
    assert "idle" not in message
    export.patches.enable("first")
    export.patches.enable("second")
    assert export.finish().parity().ok


def test_patches_that_have_no_part_in_a_failure_are_not_named():
    _, message = fail([Branching()], on=[SECOND], off=[IDLE])
    assert "Tracing failed in 1" in message
    assert "The patch" not in message
    assert "The cause" not in message


@pytest.mark.parametrize("replacement", [lambda self, x: 1 / 0, untraceable, has_no_kernel, lambda self, x: x])
def test_a_wrong_patch_is_named_at_whichever_stage_it_fails(replacement):
    _, message = fail([torch.nn.ReLU()], on=[IDLE, patch("wrong", torch.nn.ReLU, replacement)])
    assert message.startswith("The cause is the patch 'wrong'")
    assert "device" not in message


def test_a_wrong_patch_is_named_where_the_model_fails_without_it_too():
    _, message = fail([Branching()], on=[patch("wrong", Branching, untraceable)])
    assert message.startswith("The cause is the patch 'wrong': the line that fails is its own.")
