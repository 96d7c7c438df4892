"""Shared parts of the tiny models: their sizes, their tokenizer, and weights large enough to expose a wrong graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tokenizers
import torch
import transformers

from nbtools.base.errors import unknown_name_error
from nbtools.conversion.loading.assets import OWN_PROCESSOR
from nbtools.conversion.loading.memory import build_on_meta_device, check_memory_for_model

_SPECIAL = ("<pad>", "<s>", "</s>")
_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_PER_SIDE = {"layers": 3, "attention_heads": 4, "ffn_dim": 48}
_ANY_CONFIG = ("decoder_start_token_id", "is_decoder", "add_cross_attention")

BYTES = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
TOKENS = {"vocab_size": len(_SPECIAL) + len(BYTES), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
    "ffn_dim": 48,
    **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in _PER_SIDE.items()},
}


def build_tiny_config(model_type: str, **settings: Any) -> transformers.PreTrainedConfig:
    """Build a config with the tiny sizes that apply to `model_type`, overridden by `settings`."""
    defaults = transformers.AutoConfig.for_model(model_type)
    if stray := [name for name in settings if not hasattr(defaults, name) and name not in _ANY_CONFIG]:
        raise unknown_name_error(f"{model_type} setting", stray[0], defaults.to_dict())
    own_name = defaults.attribute_map
    sizes = {name: size for name, size in {**SIZES, **TOKENS}.items() if hasattr(defaults, name)}
    chosen = {own_name.get(name, name): value for name, value in (*sizes.items(), *settings.items())}
    return transformers.AutoConfig.for_model(model_type, **chosen)


def build_tiny_decoder(model_type: str, **settings: Any) -> transformers.PreTrainedModel:
    config = build_tiny_config(model_type, **settings)
    return build_seeded(lambda: transformers.AutoModelForCausalLM.from_config(config), build_byte_tokenizer())


def build_tiny_seq2seq(model_type: str, **settings: Any) -> transformers.PreTrainedModel:
    config = build_tiny_config(model_type, **settings)
    return build_seeded(lambda: transformers.AutoModelForSeq2SeqLM.from_config(config), build_byte_tokenizer())


def build_seeded(build: Callable[[], Any], processor: Any) -> Any:
    """Build a model with the same weights on every call. They are larger than usual, so that faults show."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        check_memory_for_model(build_on_meta_device(build), "Building")
        torch.manual_seed(0)
        model = build()
        for name, weight in model.named_parameters():
            is_scale = weight.ndim == 1 and name.endswith("weight")
            weight.normal_(*((1, 0.1) if is_scale else (0, 0.2)))
    setattr(model, OWN_PROCESSOR, processor)
    return model.eval()


def build_byte_tokenizer() -> Any:
    """Build a tokenizer with one token for each byte, so that it takes any text."""
    symbols = [*_SPECIAL, *BYTES]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    pad, start, end = _SPECIAL
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token=pad, bos_token=start, eos_token=end, chat_template=_CHAT_TEMPLATE
    )
