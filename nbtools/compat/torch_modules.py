"""The private tables of a `torch.nn.Module`. Changing a returned table changes the module, without any of its checks.

This file does not import torch, because packages that must load without torch use it.
"""

from __future__ import annotations

from typing import Any

Table = dict[Any, Any]


def get_parameter_table(module: Any) -> Table:
    """Return the module's own parameters by name. An entry may be `None`."""
    table: Table = module._parameters
    return table


def get_buffer_table(module: Any) -> Table:
    """Return the module's own buffers by name. An entry may be `None`."""
    table: Table = module._buffers
    return table


def get_child_table(module: Any) -> Table:
    """Return the module's children by name. Unlike `named_children`, this lists a shared child under every name."""
    table: Table = module._modules
    return table


def detach_child_table(module: Any) -> None:
    """Give a shallow copy of a module its own table of children, so that adding one leaves the original unchanged."""
    vars(module)["_modules"] = dict(module._modules)


def get_forward_hook_table(module: Any) -> Table:
    """Return the hooks that run after `forward`, by the id of their handle."""
    table: Table = module._forward_hooks
    return table


def list_forward_hooks(module: Any) -> list[Any]:
    """List the hooks that run before and after `forward`."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
