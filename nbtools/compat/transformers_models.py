"""The private names of transformers' models, configs and loading code, and of peft.

transformers is imported only inside functions, because packages that must load without it use the constants.
"""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import Any

PROGRESS_BARS_FLAG = "transformers.utils.logging._tqdm_active"
"""The patch target that switches transformers' progress bars, and not those of the hub's downloads."""

LOAD_REPORT_LOGGER = "transformers.modeling_utils.log_state_dict_report"
"""The patch target that `from_pretrained` calls with the keywords `model` and `loading_info`."""

READ_WEIGHT = "transformers.core_model_loading._materialize_copy"
"""The patch target that reads one tensor of a checkpoint, on any thread: `(tensor, device=None, dtype=None)`."""

SET_WEIGHT = "transformers.core_model_loading.set_param_for_module"
"""The patch target that gives a model one finished weight: `(model, name, weight, ...)`."""

CHOOSE_EXPERTS = "transformers.integrations.moe.ExpertsInterface.get_interface"
"""The patch target that returns the function with which a module of experts is computed."""

RG_LRU_SCAN = "transformers.models.recurrent_gemma.modeling_recurrent_gemma.RecurrentGemmaRglru._rnn_scan"
"""The patch target that runs RecurrentGemma's recurrence over the tokens."""

CHECKPOINT_NAME_FIELD = "_name_or_path"
"""The field of a config that records where it was loaded from."""

POOL_BY_POSITIONS = "_avg_pool_by_positions"
"""The method with which Gemma 4's vision encoder pools its patches."""
OUTPUT_HOOKS_FLAG = "_output_capturing_hooks_installed"
"""The attribute that marks a model on which transformers has installed hooks to collect hidden states."""

PEFT_ATTRIBUTES = ("peft_config", "_hf_peft_config_loaded")
"""The attributes that mark a model as one with adapters."""


def is_output_hook(hook: object) -> bool:
    """Check whether a forward hook is one with which transformers collects hidden states or attentions."""
    return getattr(hook, "__module__", "") == "transformers.utils.output_capturing"


def is_experts(module: Any) -> bool:
    """Check whether a module holds stacked experts, and is computed by the function that `CHOOSE_EXPERTS` returns."""
    return hasattr(module, "_apply_gate") and hasattr(module, "is_transposed")


def activate_experts(experts: Any, inner: Any) -> Any:
    """Apply what lies between the two products of each expert: its gate, or else its activation."""
    return experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner)


def normalize_experts(experts: Any, results: Any, expert_ids: Any) -> Any:
    """Apply the norm that a few models have after each expert."""
    has_norm = getattr(experts, "has_post_expert_norm", False)
    return experts._apply_post_expert_norm(results, expert_ids) if has_norm else results


def get_attention_implementation(config: Any) -> str | None:
    """Return what `attn_implementation=` has selected, such as `"eager"` or `"sdpa"`."""
    name: str | None = config._attn_implementation
    return name


def list_model_classes(auto_class: str, config: Any) -> list[type]:
    """List the classes that an auto class, such as `"AutoModelForCausalLM"`, can build for `config`."""
    found = getattr(importlib.import_module("transformers"), auto_class)._model_mapping.get(type(config), ())
    return list(found) if isinstance(found, list | tuple) else [found]


def find_checkpoint_file(checkpoint: str, file: str, **hub_options: Any) -> Path | None:
    """Find a file of a hub repository or folder, downloading it if need be. Return `None` if it is not to be had."""
    found = importlib.import_module("transformers.utils").cached_file(
        checkpoint,
        file,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
        **hub_options,
    )
    return None if found is None else Path(found)


def has_adapters_disabled(peft_model: Any) -> bool:
    """Check whether a `PeftModel` is inside its `disable_adapter()` block."""
    return bool(getattr(peft_model, "_adapters_disabled", False))
