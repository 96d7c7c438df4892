import pytest

import nbtools as nb
from nbtools import surgery as S
from nbtools.base import progress
from tests.models import exported
from tests.parity.test_locate import scaling


@pytest.mark.quick
def test_locate_names_the_step_and_the_module_and_a_bar_opens_another(mouse_on):
    _, session = exported("gpt2")
    mouse = mouse_on(nb.workbench(session))
    mouse.click("tab Diagnose", "Locate")
    assert "No module differs" in mouse.text
    assert not mouse.can_click("Blame")

    session.apply(scaling("transformer.h.2.mlp.c_fc.weight"))
    assert "No module differs" not in mouse.text
    mouse.click("First broken step")
    assert "Step 1 broke parity" in mouse.text
    mouse.click("Locate")
    assert "transformer.h.2.mlp.c_fc is the first module" in mouse.text
    assert "h / 2 / mlp / c_fc" in str(mouse.control.widget.panes.viewer)
    mouse.click("bar 0")
    assert "wte" in str(mouse.control.widget.panes.viewer)


def test_blame_repair_and_the_python_that_repeats_them(mouse_on):
    _, session = exported("gpt2")
    session.apply(S.quantize_weights(bits=4))
    mouse = mouse_on(nb.workbench(session))
    mouse.click("tab Diagnose")
    mouse.type("test_inputs", "Tea is made from leaves.")
    mouse.click("Blame step 1", "bar transformer.h.1.mlp.c_proj")
    session.apply(S.fuse_norms())
    mouse.click("First broken step", "Back to the blame")
    assert "Over 24 positions" in mouse.text
    assert "h / 1 / mlp / c_proj" in str(mouse.control.widget.panes.viewer)
    for budget, complaint in (("much", "has to be a number"), ("0", "cannot be met"), ("0.004", "")):
        mouse.type("max_kl", budget)
        mouse.click("Repair")
        assert complaint in mouse.error
        assert mouse.can_click("Replace the step") == (not complaint)
    mouse.type("max_kl", "0.001")
    assert not mouse.can_click("Replace the step")
    assert "within the budget of 0.004" not in mouse.text
    mouse.type("max_kl", "0.004")
    mouse.click("Replace the step")
    assert session.history[0].surgery.parameters["eight_bits"]
    assert [step.surgery.name for step in session.history] == ["quantize_weights", "fuse_norms"]
    assert session.parity(["Tea is made from leaves."], max_kl=0.004).verdict in mouse.text
    assert "this blame is of the step before its repair" in mouse.text
    assert (mouse.can_click("Replace the step"), mouse.can_click("Repair")) == (False, True)

    _, again = exported("gpt2")
    again.apply(S.quantize_weights(bits=4))
    exec(mouse.control.code, {"s": again})
    assert again.recipe == session.recipe


@pytest.mark.parametrize(("ending", "during"), [("cancel", "Revision.parity"), ("error", "_replay")])
def test_a_replacement_that_does_not_finish_leaves_everything_as_it_was(mouse_on, monkeypatch, ending, during):
    _, session = exported("gpt2")
    session.apply(S.quantize_weights(bits=4))
    session.apply(S.fuse_norms())
    session.undo()
    mouse = mouse_on(nb.workbench(session))
    mouse.click("tab Diagnose")
    mouse.type("test_inputs", "Tea is made from leaves.")
    mouse.click("Blame step 1")
    mouse.type("max_kl", "0.004")
    mouse.click("Repair")
    before = session.history, session.undone, mouse.control.code

    def stop(*_, **__):
        if ending == "error":
            raise nb.Error("There is no room.")
        mouse.control._state.job.cancel()
        progress.report("working")

    with monkeypatch.context() as patch:
        patch.setattr(f"nbtools.session.revision.{during}", stop)
        patch.setattr("nbtools.parity.sensitivity.blame.Blame.repair", stop)
        for action in ("Replace the step", "Repair"):
            mouse.click(action)
            assert ("no room" in mouse.error) if ending == "error" else ("Cancelled" in mouse.status)
            assert (session.history, session.undone, mouse.control.code) == before
            assert "Over 24 positions" in mouse.text
    mouse.click("Replace the step")
    assert session.history[0].surgery.parameters["eight_bits"]
