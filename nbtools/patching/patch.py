"""A monkey patch with a stated reason, and how it is applied and undone."""

from __future__ import annotations

import functools
import inspect
import operator
import pkgutil
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from itertools import repeat
from types import MethodType, ModuleType
from typing import Any

from nbtools.base.display import Displayable
from nbtools.base.errors import Error, explain_errors, unknown_name_error

Undo = Callable[[], None]


@dataclass(frozen=True, eq=False, repr=False)
class Patch(Displayable):
    """Replace a function, method or attribute while a model is traced, and restore it afterwards.

    Args:
        target: What to replace: a dotted name (`"package.module.Class.method"`) or a pair (`(obj, "attribute")`).
        replacement: The new function or value. A method's replacement takes `self`, whether it goes on a class or on
            one object. A module's function is replaced in every module that imported it, and calling it from inside the
            replacement runs the original.
        reason: A sentence on why the patch is needed, which the export's record shows.
        name: The name by which to enable or disable it. By default, the target's owner and attribute.

    Raises:
        Error: If `target` has neither form, or `reason` is empty.
    """

    target: str | tuple[object, str]
    replacement: Any
    reason: str
    name: str = ""

    def __post_init__(self) -> None:
        match self.target:
            case str(dotted) if "." in dotted:
                default_name = ".".join(dotted.split(".")[-2:])
            case (owner, str(attribute)):
                kind = owner if isinstance(owner, type | ModuleType) else type(owner)
                default_name = f"{kind.__name__.rpartition('.')[2]}.{attribute}"
            case _:
                raise Error(f"A patch's target is 'package.module.name' or (object, 'name'), not {self.target!r}.")
        if not isinstance(self.reason, str) or not self.reason.strip():
            raise Error(f"The patch of {default_name} has no reason. Say in a sentence why it is needed.")
        object.__setattr__(self, "name", self.name or default_name)

    @property
    def is_called(self) -> bool:
        """Whether the replacement is a function, whose calls can be counted, and not a plain value."""
        if inspect.isroutine(self.replacement):
            return True
        return callable(self.replacement) and inspect.isroutine(getattr(*self.locate()))

    def locate(self) -> tuple[Any, str]:
        """Return the object and the name of the attribute to replace. Raise an `Error` if either is missing."""
        if isinstance(self.target, str):
            path, _, attribute = self.target.rpartition(".")
            with explain_errors(
                f"The patch {self.name!r} cannot find {path}", "Check it against the installed version."
            ):
                owner = pkgutil.resolve_name(path)
        else:
            owner, attribute = self.target
        if not hasattr(owner, attribute):
            raise Error(
                f"The patch {self.name!r} has no target. {unknown_name_error('attribute', attribute, dir(owner))}"
            )
        return owner, attribute

    def apply(self, undos: list[Undo], on_hit: Callable[[], None]) -> None:
        """Apply the patch, and call `on_hit` whenever the replacement is called.

        The undo is appended to `undos` before anything changes, so that an interrupt cannot leave the patch in place.
        """
        owner, attribute = self.locate()
        original = getattr(owner, attribute)
        new = _count_calls(self.replacement, on_hit) if self.is_called else self.replacement
        if isinstance(owner, ModuleType) and inspect.isroutine(original) and callable(self.replacement):
            new = _guard_against_recursion(new, original)
            # A fresh search also finds the modules that imported the replacement in the meantime.
            undos.append(lambda: _rebind_everywhere(new, original))
            _rebind_everywhere(original, new)
            return
        if self.is_called:
            new = _bind_like_original(owner, attribute, new, self.replacement)
        undos.append(_build_undo(owner, attribute))
        with explain_errors(f"The patch {self.name!r} cannot be set", "Patch the class, or the code that reads it."):
            setattr(owner, attribute, new)


def _count_calls(function: Callable[..., Any], on_hit: Callable[[], None]) -> Callable[..., Any]:
    @functools.wraps(function, updated=())
    def counted(*args: Any, **kwargs: Any) -> Any:
        on_hit()
        return function(*args, **kwargs)

    return counted


def _guard_against_recursion(replacement: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `replacement` so that nested calls run `original`, since every name for that is rebound."""
    state = threading.local()

    @functools.wraps(replacement)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        if getattr(state, "inside", False):
            return original(*args, **kwargs)
        state.inside = True
        try:
            return replacement(*args, **kwargs)
        finally:
            state.inside = False

    return dispatch


def _rebind_everywhere(old: object, new: object) -> None:
    """Point every global that is `old`, in every loaded module, at `new`."""
    for module in list(sys.modules.values()):
        if isinstance(module, ModuleType):
            # Read past `__getattribute__`, which would make a lazy module load.
            names = object.__getattribute__(module, "__dict__")
            # Thousands of modules are loaded, and this rules one out without a loop in Python.
            if any(map(operator.is_, names.values(), repeat(old))):
                names.update({name: new for name, value in list(names.items()) if value is old})


def _bind_like_original(owner: object, attribute: str, function: Callable[..., Any], declared: object) -> object:
    """Make `function` the same kind of method as the one that it replaces: static, class, bound or plain."""
    found = inspect.getattr_static(owner, attribute, None)
    if not inspect.isfunction(declared):
        return staticmethod(function) if isinstance(owner, type) else function
    if isinstance(owner, type):
        return type(found)(function) if isinstance(found, staticmethod | classmethod) else function
    current = getattr(owner, attribute)
    return MethodType(function, current.__self__) if inspect.ismethod(current) else function


def _build_undo(owner: object, attribute: str) -> Undo:
    """Build the function that restores the attribute to its present state, also if it is inherited."""
    was_own = attribute in getattr(owner, "__dict__", {})
    found = vars(owner)[attribute] if was_own else getattr(owner, attribute)

    def restore() -> None:
        own = getattr(owner, "__dict__", {})
        if attribute in own:
            if not was_own:
                delattr(owner, attribute)
            elif own[attribute] is not found:
                setattr(owner, attribute, found)
        # What is left lives behind a property, a slot or `__setattr__`, as a torch module's children do.
        elif was_own or not _is_same(getattr(owner, attribute, None), found):
            setattr(owner, attribute, found)

    return restore


def _is_same(now: object, found: object) -> bool:
    # Each look-up of a method makes a new object.
    return now is found or (inspect.ismethod(found) and now == found)
