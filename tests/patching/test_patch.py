import math
import sys
from types import ModuleType

import pytest
import torch

import nbtools as nb
from nbtools.patching import Patch, PatchSet, apply_patches

pytestmark = pytest.mark.quick


class Base:
    shared = 1

    def inherited(self):
        return "base"


class Thing(Base):
    def __init__(self):
        self.own = 2
        self._hidden = 3

    def method(self):
        return "method"

    @staticmethod
    def static(x):
        return x

    @classmethod
    def of_class(cls):
        return cls

    @property
    def managed(self):
        return self._hidden

    @managed.setter
    def managed(self, value):
        self._hidden = value


def patch(target, replacement, **more):
    return Patch(target, replacement, "a reason", **more)


@pytest.fixture
def modules(monkeypatch):
    home, importer = ModuleType("home"), ModuleType("importer")
    monkeypatch.setitem(sys.modules, "home", home)
    monkeypatch.setitem(sys.modules, "importer", importer)
    exec("def double(x): return 2 * x", vars(home))
    exec("from home import double, double as alias", vars(importer))
    return home, importer


@pytest.mark.parametrize("failure", [None, ValueError, KeyboardInterrupt])
def test_every_kind_of_attribute_is_swapped_and_restored_exactly(failure):
    thing = Thing()
    before = dict(vars(thing)), dict(vars(Thing))
    patches = [
        patch((thing, "own"), 20),
        patch((thing, "shared"), 10),
        patch((thing, "managed"), 30),
        patch((thing, "method"), lambda self: self),
        patch((Thing, "inherited"), lambda self: "new"),
        patch((Thing, "static"), lambda x: -x),
        patch((Thing, "of_class"), lambda cls: cls.__name__),
    ]
    with pytest.raises(failure or StopIteration), apply_patches(patches):
        assert (thing.own, thing.shared, thing.managed, thing.method()) == (20, 10, 30, thing)
        assert (thing.inherited(), thing.static(1), thing.of_class()) == ("new", -1, "Thing")
        raise failure or StopIteration
    assert (vars(thing), dict(vars(Thing))) == before


def test_a_function_is_replaced_wherever_it_was_imported(modules):
    home, importer = modules
    original = home.double
    with apply_patches([patch("home.double", lambda x: importer.double(x) + 1)]) as hits:
        assert (home.double(1), importer.double(1), importer.alias(1)) == (3, 3, 3)
        exec("from home import double as late", vars(importer))
    assert hits == {"home.double": 3}
    assert home.double is importer.double is importer.alias is importer.late is original


def test_a_callable_object_replaces_a_function_like_any_other(modules):
    with apply_patches([patch("home.double", torch.nn.Identity())]) as hits:
        assert modules[1].alias(5) == 5
    assert hits == {"home.double": 1}


def test_a_built_in_function_can_be_replaced():
    original = math.cbrt
    with apply_patches([patch("math.cbrt", lambda x: "patched")]):
        assert math.cbrt(8) == "patched"
    assert math.cbrt is original


def test_a_torch_modules_children_keep_their_order():
    model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.ReLU())
    children, weight = list(model), model[0].weight
    with apply_patches(
        [patch((model[0], "weight"), torch.nn.Parameter(torch.ones(1, 1))), patch((model, "0"), model[1])]
    ):
        assert model[0] is model[1]
    assert list(model) == children
    assert model[0].weight is weight


def test_two_patches_of_one_target_unwind_in_order():
    thing = Thing()
    with apply_patches([patch((thing, "own"), 3), patch((thing, "own"), 4)]):
        assert thing.own == 4
    assert thing.own == 2


def test_an_interrupt_during_the_restore_waits_until_it_is_done():
    class Interrupting:
        interrupts = 0

        def __setattr__(self, name, value):
            if value == "old" and Interrupting.interrupts:
                Interrupting.interrupts -= 1
                raise KeyboardInterrupt
            super().__setattr__(name, value)

    first, second = Thing(), Interrupting()
    second.value = "old"
    with pytest.raises(KeyboardInterrupt), apply_patches([patch((first, "own"), 0), patch((second, "value"), "new")]):
        Interrupting.interrupts = 2
    assert (first.own, second.value) == (2, "old")


def test_a_missing_target_is_an_error_and_undoes_the_patches_before_it():
    thing = Thing()
    with (
        pytest.raises(nb.Error, match="Did you mean 'method'"),
        apply_patches([patch((thing, "own"), 0), patch((thing, "methd"), 0)]),
    ):
        pass
    assert thing.own == 2


@pytest.mark.parametrize(
    ("target", "reason", "message"),
    [
        ("nodots", "why", "target is"),
        (len, "why", "target is"),
        ("math.pi", " ", "no reason"),
        ("no_such.x", "why", "cannot find"),
    ],
)
def test_a_badly_declared_patch_is_refused(target, reason, message):
    with pytest.raises(nb.Error, match=message):
        PatchSet().add(Patch(target, 0, reason))


def test_adding_a_patch_again_replaces_it_and_another_object_gets_its_own_name():
    one, other, patches = Thing(), Thing(), PatchSet()
    for target, value in ((one, 1), (other, 2), (one, 3)):
        patches.add(patch((target, "own"), value))
    assert [(each.name, each.replacement) for each in patches] == [("Thing.own", 3), ("Thing.own (2)", 2)]
    patches.disable("Thing.own")
    assert patches.enabled == [patches[1]]
    with pytest.raises(nb.Error, match="Unknown patch"):
        patches.enable("Thing.onw")
